"""Thinking in the fields that clients hand back unread: `signature` and `encrypted_content`.

With it, the next prompt has the turn as the model wrote it. It is encoded, and no secret.
"""

import base64

_PREFIX = "stanchion-1:"


def encode_thinking(text: str) -> str:
    return _PREFIX + base64.b64encode(text.encode()).decode()


def decode_thinking(opaque: str) -> str:
    """Empty for another provider's."""
    if not opaque.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(opaque.removeprefix(_PREFIX)).decode()
    except ValueError:
        return ""
