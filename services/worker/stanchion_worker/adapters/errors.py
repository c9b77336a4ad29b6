"""The error of this package, which becomes a 400 that names the adapter."""

MERGE = "merge it into its model with PEFT's merge_and_unload, and serve that"
SAVE_AGAIN = "save or download it again"


class UnusableError(Exception):
    """Its message continues "the adapter ..."."""
