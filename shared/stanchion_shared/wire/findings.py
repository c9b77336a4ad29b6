"""A line of `stanchion doctor`'s report."""

import msgspec


class Finding(msgspec.Struct, frozen=True):
    subject: str
    text: str  # of a problem: its cause and its remedy
    is_problem: bool = False
