"""Finds the values in a file of JSON: one on each line, spread over lines, or in an array.

It follows only strings and brackets, and leaves the rest to whoever parses each value, so that a
broken value spares its neighbours.
"""

import codecs
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

UNCLOSED_ARRAY = b"["  # the last value of a file that was cut short

_ARCHIVES = {
    b"\x1f\x8b": "compressed with gzip",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\x04\x22\x4d\x18": "compressed with lz4",
    b"PK\x03\x04": "a compressed zip archive",
    b"7z\xbc\xaf": "a compressed 7z archive",
}
_HEAD_BYTES = max(map(len, _ARCHIVES))
_PADDING = b" \t\r\n\0\x1a"  # with what old editors leave at the end of a file
# Files that were joined end to end have a byte-order mark at each seam.
_GAP = re.compile(rb"(?:[%s,]++|%s)*+" % (_PADDING, codecs.BOM_UTF8))
_STRING = rb'"(?:[^"\\]++|\\.?)*+"?'
_NEXT_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%s)*+([\[\]{}])' % _STRING)
_SCALAR = re.compile(rb'(?:[^",\]]++|%s)*+' % _STRING)

# What cannot be decoded becomes a byte that is not UTF-8, so that the value which has it is blamed.
_MARK_FAULT = "stanchion.mark_fault"
codecs.register_error(_MARK_FAULT, lambda error: ("\udcff", getattr(error, "end", 0)))


class UnreadableFileError(Exception):
    """The message goes after the file's name."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Value(NamedTuple):
    line: int  # on which it starts, as an editor numbers them
    place: int  # among the values that start on that line
    text: bytes  # in UTF-8


@dataclass(slots=True)
class _OpenObject:
    line: int
    column: int
    text: bytearray = field(default_factory=bytearray)
    brackets: bytearray = field(default_factory=bytearray)
    last_byte: bytes = b""

    def is_cut_off_by(self, line: bytes) -> bool:
        """Whether a line begins the next value, which means that this one is never closed."""
        if not line.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
            return False
        is_expected = self.last_byte in (b":", b"[") or self.brackets[-1:] + self.last_byte == b"[,"
        is_outdented = len(line) - len(line.lstrip()) <= self.column
        # No sign is enough alone: a line may be cut anywhere, and a file may have no indents.
        return sum([not is_expected, is_outdented, b'"custom_id"' in line]) >= 2


class ValueFinder:
    """Takes a file in pieces of any size. Each iterator must be read to its end."""

    def __init__(self) -> None:
        self._head = b""
        self._decoder: codecs.IncrementalDecoder | None = None
        self._parts: list[bytes] = []
        self._follows_return = False
        self._line = 0
        self._num_arrays = 0
        self._open: _OpenObject | None = None
        self._last = Value(0, 0, b"")
        self._has_objects = False

    def feed(self, data: bytes, *, is_last: bool = False) -> Iterator[Value]:
        for line in self._lines(self._as_utf8(data, is_last) + b"\n" * is_last):
            self._line += 1
            yield from self._values(line)
        if not is_last:
            return
        if self._open:
            yield self._close(self._open)
        elif self._num_arrays:
            yield self._value(self._last.line or 1, UNCLOSED_ARRAY)
        if self._last.line and not self._has_objects:
            message = "holds no JSON object; save it as JSON Lines, with one object on each line"
            raise UnreadableFileError("invalid_file_format", message)

    def _as_utf8(self, data: bytes, is_last: bool) -> bytes:
        if self._decoder is None:
            data = self._head = self._head + data
            if len(data) < _HEAD_BYTES and not is_last:
                return b""
            for magic, kind in _ARCHIVES.items():
                if data.startswith(magic):
                    raise UnreadableFileError("compressed_file", f"is {kind}; unpack it first")
            self._decoder = codecs.getincrementaldecoder(json.detect_encoding(data))(_MARK_FAULT)
        return self._decoder.decode(data, is_last).encode(errors="surrogateescape")

    def _lines(self, data: bytes) -> Iterator[bytes]:
        pieces = data.splitlines(keepends=True)
        if self._follows_return and pieces and pieces[0] == b"\n":  # a CRLF that was cut in two
            del pieces[0]
        self._follows_return = data.endswith(b"\r") if data else self._follows_return
        for piece in pieces:
            self._parts.append(piece)
            if piece.endswith((b"\n", b"\r")):
                line, self._parts = b"".join(self._parts), []
                yield line

    def _values(self, line: bytes) -> Iterator[Value]:
        if self._open and self._open.is_cut_off_by(line):
            yield self._close(self._open)
        if not self._open and line.startswith(b"{") and _is_json(line):  # as most lines are
            yield self._value(self._line, line)
            return
        position = 0
        while position < len(line):
            if self._open:
                position = self._follow(self._open, line, position)
                if not self._open.brackets:
                    yield self._close(self._open)
                continue
            position = _skip(_GAP, line, position)
            match line[position : position + 1]:
                case b"":
                    pass
                case b"{":
                    self._open = _OpenObject(self._line, position)
                case b"[":
                    self._num_arrays, position = self._num_arrays + 1, position + 1
                case b"]" if self._num_arrays:
                    self._num_arrays, position = self._num_arrays - 1, position + 1
                case _:
                    end = _skip(_SCALAR, line, position) if self._num_arrays else len(line)
                    yield self._value(self._line, line[position:end])
                    position = end

    def _follow(self, value: _OpenObject, line: bytes, start: int) -> int:
        """Adds to `value` what belongs to it of this line, and returns where that ends."""
        position, end = start, len(line)
        while found := _NEXT_BRACKET.match(line, position):
            position = found.end()
            if found[1] in b"[{":
                value.brackets += found[1]
                continue
            value.brackets.pop()
            if not value.brackets:
                after = _skip(_GAP, line, position)
                # Other text is a sign of a bracket too many, and so is part of the fault.
                if self._num_arrays or line[after : after + 1] in (b"", b"{"):
                    end = position
                break
        value.text += (text := line[start:end])
        value.last_byte = text.rstrip()[-1:] or value.last_byte
        return end

    def _close(self, value: _OpenObject) -> Value:
        self._open = None
        return self._value(value.line, bytes(value.text))

    def _value(self, line: int, text: bytes) -> Value:
        self._has_objects |= text.startswith(b"{")
        place = self._last.place + 1 if line == self._last.line else 0
        self._last = Value(line, place, text.strip(_PADDING))
        return self._last


def _skip(pattern: re.Pattern[bytes], line: bytes, position: int) -> int:
    return found.end() if (found := pattern.match(line, position)) else position


def _is_json(line: bytes) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        return bool(msgspec.json.decode(line, type=msgspec.Raw))
    return False
