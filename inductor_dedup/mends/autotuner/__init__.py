"""Mends of Triton's own autotuner and of the cache beneath it, for the ``eager`` stage.

Those in ``trials.py``, and the two functions of ``stored_winners.py``, are called from the
wrappers in ``tuning/eager/calls.py``. None of them runs at a warm launch.
"""

from __future__ import annotations

from ...context import Context
from ...support.patching import Patches
from . import damaged_binaries, pruning, stored_winners


def attach(context: Context, patches: Patches) -> None:
    damaged_binaries.attach(context, patches)
    pruning.attach(context, patches)
    stored_winners.attach(context, patches)
