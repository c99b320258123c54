"""Keeps the launch of a kernel whose mutation analysis fails.

Stock then means to count every tensor as written, but overlooks Inductor's own tensors. So the
launch seems to write nothing, and is removed as dead code. Needless from torch 2.11.
"""

from __future__ import annotations

import inspect
from typing import Any

from ..support.patching import find
from ..tracing.analysis_calls import ANALYSIS, SCALARS_ARE_FOLDED, AnalysisCall
from ..tracing.graphs import code_names

_TensorBox = find("torch._inductor.ir:TensorBox")
_NAMES_IN_STOCK = code_names(inspect.unwrap(find(ANALYSIS)).__code__)
_IS_NEEDED = SCALARS_ARE_FOLDED and "TensorBox" not in _NAMES_IN_STOCK


def completed(call: AnalysisCall, written: Any) -> Any:
    """Where Inductor is told that a launch writes nothing, have it write all of its tensors.

    A launch that really writes nothing has been removed from the graph before Inductor sees it.
    """
    if written or not _IS_NEEDED:
        return written
    return [name for name, value in call.arguments.items() if isinstance(value, _TensorBox)]
