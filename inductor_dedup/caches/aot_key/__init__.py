"""The ``aot_key`` stage: more graphs with user kernels hit AOTAutograd's cache.

- ``bypasses`` gives a key to a graph that stock would not look up, such as one with an
  ``autograd.Function``. ``refusals`` says when it must not, and ``unkeyed`` completes the key.
  ``entries`` makes a hit as good as a compile.
- ``fragments`` gives the identical fragments of one compile one key.
"""

from __future__ import annotations

from ...context import Context
from ...support.patching import Patches
from . import bypasses, fragments


def attach(context: Context, patches: Patches) -> None:
    fragments.attach(context, patches)
    bypasses.attach(context, patches)
