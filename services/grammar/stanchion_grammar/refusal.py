"""How a grammar is turned down."""


class GrammarError(Exception):
    """The grammar is malformed or cannot be enforced. The message is for the client."""


def shorten(text: str, max_length: int = 80) -> str:
    """For quoting a client's input, which may be megabytes long, in a message."""
    return text if len(text) <= max_length else text[: max_length - 3] + "..."
