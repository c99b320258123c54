"""``traces="reuse"``: a frame that an earlier process has traced is not traced again.

Why it is safe. Dynamo is a function of what it reads. Its guards cover only what may change within
one process, so we record every read instead, in order, with a hash of its answer. A later process
makes the same reads on its live frame. While the answers are equal, Dynamo would have gone on to
the same read. If all are, it would have made the same trace.

- ``recording`` watches Dynamo read. ``reads`` repeats each read, and ``portraits`` describes what
  it finds in terms that hold in any process.
- ``folding`` watches what Dynamo computes for real, from live objects.
- ``fence`` covers what Dynamo takes from torch's own state, and from the machine.
- ``real_code`` covers the user's code that runs for real during a compile.
- ``guards`` has torch build all of its guards again, on the live frame.
- ``bytecode`` and ``graphs`` bring back what the frame runs.
- ``keeping`` makes a trace that can be stored, or says why there is none. ``reusing`` tries one.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..context import Context
from ..support.patching import Patches

if TYPE_CHECKING:
    from .stage import Traces


def attach(context: Context, patches: Patches) -> Traces | bool:
    """Under the default setting, nothing more of this folder is imported."""
    if context.settings.traces == "fresh":
        return False
    from .stage import Traces

    return Traces(context, patches)
