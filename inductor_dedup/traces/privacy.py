"""Keeps the user's strings out of a stored trace. The program's own text is not private."""

from __future__ import annotations

import functools
import os
import re

from .questioning import Questioning
from .reasons import CannotKeepError

_SHORTEST_SECRET = 6  # characters. A shorter string is inside too many others
_PLAIN_NAME = re.compile(r"[a-z_]+(\d{1,3}(_[a-z_]+)?)?")  # as `input_ids` and `norm1_weight`


class Privacy:
    """Knows the strings that one trace has read or computed, and the addresses it took."""

    def __init__(self, asked: Questioning, addresses: set[int]) -> None:
        self._addresses = addresses
        self._asked = asked
        self._is_public = functools.cache(self._is_in_the_program)
        read = map(os.fsdecode, asked.strings_read)
        self._private = [text for text in read if not self._is_public(text)]

    def _is_in_the_program(self, text: str) -> bool:
        asked = self._asked
        portraits = asked.reader.portraits
        if len(text) < _SHORTEST_SECRET or text in asked.literals or text in portraits.members:
            return True
        if text in asked.code_names or (text in portraits.keys and _PLAIN_NAME.fullmatch(text)):
            return True
        files = [asked.reader.codes.file_of(module).text for module in asked.modules]
        words = text.split("_") if _PLAIN_NAME.fullmatch(text) else [text]  # as f"output_{name}"
        return all(any(word in file for file in files) for word in words)

    def vet(self, value: str | bytes | int) -> None:
        """Refuse one of those, or what holds one. It may be a dict's key, or a constant."""
        if not isinstance(value, int):
            self._vet_string(value)
        elif value in self._addresses:
            raise CannotKeepError("it would hold an object's address")

    def _vet_string(self, string: str | bytes) -> None:
        text = os.fsdecode(string)
        is_private = string in self._asked.strings and not self._is_public(text)
        if is_private or any(each in text for each in self._private):
            raise CannotKeepError("it would hold a string that it has read or computed")
