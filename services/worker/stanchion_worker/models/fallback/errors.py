"""The refusal of a model, before its name is put to it."""


class UnsuitableError(Exception):
    """Says what the model does, as the end of a sentence that starts with "it"."""
