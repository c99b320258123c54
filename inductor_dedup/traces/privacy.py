"""Keeps the user's strings out of a stored trace. The program's own text is not private."""

from __future__ import annotations

import os
from types import CodeType
from typing import Any

from .questioning import Questioning
from .reasons import CannotKeepError

_SHORTEST_SECRET = 6  # characters. A shorter string is inside too many others


class Privacy:
    """Knows the strings of one trace."""

    def __init__(self, asked: Questioning) -> None:
        self._asked = asked
        read = map(os.fsdecode, asked.strings_read | asked.keys)
        self._private = [text for text in read if not self._is_public(text)]

    def _is_public(self, text: str) -> bool:
        asked = self._asked
        if len(text) < _SHORTEST_SECRET:
            return True
        if text in asked.literals or text in asked.reader.portraits.members:
            return True
        if text in asked.keys and text.isidentifier():  # as those of `**kwargs`
            return True
        return any(text in asked.reader.codes.file_of(module).text for module in asked.modules)

    def vet(self, string: str | bytes) -> None:
        """Refuse one that holds a value which the frame has read, as a key of a dict may."""
        if self._private and any(each in os.fsdecode(string) for each in self._private):
            raise CannotKeepError("it would hold a string that the frame has read")

    def vet_bytecode(self, code: CodeType) -> None:
        """Refuse a string that the frame has computed, and that Dynamo has made a constant."""
        constants: list[Any] = list(code.co_consts)
        for each in constants:  # which grows
            if isinstance(each, (tuple, frozenset)):
                constants += each
            elif type(each) in (str, bytes) and each in self._asked.strings:
                self._vet_constant(os.fsdecode(each))

    def _vet_constant(self, text: str) -> None:
        is_a_name = text in self._asked.reader.portraits.keys and text.isidentifier()
        if not (is_a_name or self._is_public(text)):
            raise CannotKeepError("its bytecode would hold a string that it has computed")
