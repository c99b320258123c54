"""What each value of the ``records`` setting does. All code asks here, and none by the name."""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import MissingRecordError


@dataclass(frozen=True)
class RecordMode:
    """One value of ``records``."""

    name: str
    reads: bool  # takes a stored winner, ours or stock's; if not, kernels are tuned afresh
    writes: bool  # stores records and recipes
    tells_stock: bool = True  # writes our winner where Inductor looks for its own
    pins: bool = False  # a compiled kernel without a record is an error, an eager one a warning
    pins_eager: bool = False  # an eager one is an error too

    @property
    def adopts_stocks_winner(self) -> bool:
        """Whether a winner that only stock's own cache has becomes a record."""
        return self.reads and self.writes

    @property
    def replaces_records(self) -> bool:
        """Whether a new winner takes the place of one on record. Otherwise the first stays."""
        return self.writes and not self.reads

    def refusal(self, what: str) -> MissingRecordError:
        """The error for a kernel that cannot be pinned. ``what`` names it and says why."""
        return MissingRecordError(f"records={self.name!r} cannot pin {what}")


_MODES = (
    RecordMode("use", reads=True, writes=True),
    RecordMode("refresh", reads=False, writes=True),
    RecordMode("skip", reads=False, writes=False, tells_stock=False),
    RecordMode("pin", reads=True, writes=False, pins=True),
    RecordMode("pin-all", reads=True, writes=False, pins=True, pins_eager=True),
)


RECORD_MODES = {mode.name: mode for mode in _MODES}
