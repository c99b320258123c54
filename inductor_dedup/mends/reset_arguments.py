"""Points ``restore_value`` and ``reset_to_zero`` at the tensors that the author named.

Inductor passes a kernel no constexprs, but may add the sizes that its grid needs. Its autotuner
still pairs what is passed with *all* the kernel's parameters, so after a constexpr each name
lands on a later argument. It also fails on a name whose argument is None. No release up to
torch 2.16 makes this needless.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..support.patching import Patches, Stock, find
from ..tracing.sites import Site

if TYPE_CHECKING:
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner


_RESET = "torch._inductor.runtime.triton_heuristics:CachingAutotuner.reset_to_zero_args"


@functools.cache
def _stock_counts_constexprs() -> bool:
    """Whether stock takes the first argument passed for the first parameter, a constexpr."""
    parameters = [SimpleNamespace(name=n, is_constexpr=n == "C") for n in ("C", "p")]
    kernel = SimpleNamespace(arg_names=["C", "p"], params=parameters, constexprs=[0])
    autotuner = SimpleNamespace(fn=kernel, reset_to_zero_arg_names=["C"], custom_kernel=False)
    try:
        find(_RESET)(autotuner, None)
    except AssertionError:  # it wants a tensor there
        return True
    except AttributeError:  # it has learnt to look elsewhere
        pass
    return False


def restore_declaration(site: Site) -> None:
    """Give stock the author's ``restore_value`` and ``reset_to_zero``, as it will read them.

    The text is corrected, and not the autotuner, so that artifacts are right without us.
    """
    parameters = site.arguments["kernel"].arg_names
    for option in ("restore_value", "reset_to_zero"):
        names = site.pointers_among(getattr(site.declaration, option))
        if _stock_counts_constexprs():
            names = [parameters[site.passed.index(name)] for name in names]
        site.arguments[f"{option}_args"] = names


def ignore_grid_sizes(patches: Patches) -> None:
    """Hide the sizes that follow a kernel's own arguments: stock has no name for them."""

    _stock_counts_constexprs()  # asked now, so that no compile is the first to ask

    def reset(original: Stock, autotuner: CachingAutotuner, /, *args: Any, **kwargs: Any) -> Any:
        if autotuner.custom_kernel:
            args = args[: len(autotuner.fn.arg_names)]
        return original(autotuner, *args, **kwargs)

    patches.wrap(_RESET, reset, "self")
