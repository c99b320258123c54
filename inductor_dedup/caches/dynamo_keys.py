"""Extends the key of Dynamo's own cache (``caching_precompile``), which does not see Inductor's.

An entry there holds a function's compiled graphs, under no more than its name and line.

Why it is safe: it only adds. The key is made before tracing, so it cannot depend on whether the
function launches user kernels.
"""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..support.inductor_config import FLAG
from ..support.patching import Patches, Stock, find
from ..support.scoping import scoped
from ..values.identities import digest

if TYPE_CHECKING:
    from torch._dynamo.eval_frame import OptimizeContext


_PACKAGE = "torch._dynamo.package:CompilePackage"
# The flag in a `torch.compile`'s `options=`, for when Dynamo makes that function's key.
_flag: contextvars.ContextVar[bool | None] = contextvars.ContextVar("flag", default=None)


def extend_keys(patches: Patches, enabled: Callable[[], bool], ours: Callable[[], str]) -> None:
    """Mix ``ours()`` into the key of each function that is compiled with the flag on."""
    settings = find("torch._dynamo:config")
    find(f"{_PACKAGE}.source_id")

    def source_id(original: Stock, *args: Any, **kwargs: Any) -> str:
        key: str = original(*args, **kwargs)
        flag = _flag.get()
        return digest((key, ours())) if (enabled() if flag is None else flag) else key

    def decorate(original: Stock, optimizer: OptimizeContext, /, *args: Any, **kwargs: Any) -> Any:
        """``torch.compile`` looks the function up. Only here is its ``options=`` in sight."""
        if not settings.caching_precompile or optimizer._package is None:
            return original(optimizer, *args, **kwargs)
        with scoped(_flag, (optimizer.compiler_config or {}).get(FLAG)):
            compiled = original(optimizer, *args, **kwargs)
            if optimizer._package.is_initialized():
                _ = optimizer._package.source_id  # which it keeps, and later saves under
        return compiled

    patches.wrap(f"{_PACKAGE}.source_id_from_fn", source_id)
    patches.wrap_untraced("torch._dynamo.eval_frame:OptimizeContext.__call__", decorate)
