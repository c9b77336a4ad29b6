"""The characters that a model can write. Some tokenizers have no token for some bytes."""

from collections.abc import Iterable

from stanchion_grammar.regular.charset import ANY, CharSet


def writable_chars(token_bytes: Iterable[bytes]) -> CharSet:
    tokens = {token for token in token_bytes if 0 < len(token) <= 4}
    texts = (token.decode(errors="ignore") for token in tokens)
    chars = CharSet.of("".join(t for t in texts if len(t) == 1 and t.encode() in tokens))
    # Any other character has to be put together from its bytes.
    if all(bytes([byte]) in tokens for byte in range(0x80, 0xC0)):
        leads = (byte for byte in range(0xC2, 0xF5) if bytes([byte]) in tokens)
        chars |= CharSet.from_ranges(map(_code_points_led_by, leads)) & ANY
    return chars


def _code_points_led_by(byte: int) -> tuple[int, int]:
    """The first and the last whose UTF-8 form starts with `byte`."""
    num_following, floor = (1, 0x80) if byte < 0xE0 else (2, 0x800) if byte < 0xF0 else (3, 0x10000)
    first = (byte & (0x3F >> num_following)) << (6 * num_following)
    return max(first, floor), first + (1 << (6 * num_following)) - 1
