"""Brings a launch's compiler options, such as ``enable_fp_fusion`` or ``maxnreg``, to its binary.

Before torch 2.14 Inductor drops those that are given at the launch. It drops a ``Config``'s
``maxnreg`` before 2.16, its ``num_ctas`` and ``ir_override`` always, and fails on an option among
its values. No release up to 2.16 makes this needless.

Each such option becomes a value of the kernel's configs, under a marked name. Whatever tells
configs apart, in Inductor or here, then tells options apart too. A few lines at the end of the
kernel's text hand them to Triton, so workers and artifacts are right without this package.
"""

from __future__ import annotations

import contextvars
import copy
import functools
import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import triton
from triton.compiler import make_backend

from ..support import inductor_config
from ..support.patching import find
from ..support.scoping import scoped
from ..tracing.declarations import jit_function
from ..tracing.launch import TracedLaunch
from ..values.inductor_names import HEURISTICS, config_to_dict

if TYPE_CHECKING:
    from triton.backends.compiler import GPUTarget


_MARK = "option:"  # no parameter has such a name
_ALWAYS_PASSED = {"num_warps", "num_stages"}

# Inductor gives a config's values to `ASTSource` as constants, and Triton asks that object for
# further options. The wrapper changes nothing for a kernel that has no marked value.
_HANDOVER = f"""

def _source_with_options(fn, signature, constants, *more, stock=triton_heuristics.ASTSource):
    marked = [name for name in constants if str(name).startswith("{_MARK}")]
    source = stock(fn, signature, {{k: v for k, v in constants.items() if k not in marked}}, *more)
    if marked:
        source.parse_options = {{k.removeprefix("{_MARK}"): constants[k] for k in marked}}.copy
    return source

_source_with_options.takes_options = True
if not hasattr(triton_heuristics.ASTSource, "takes_options"):
    triton_heuristics.ASTSource = _source_with_options
"""

find(f"{HEURISTICS}:ASTSource")
_inductor_settings = find("torch._inductor.config:")
_LAUNCH = find("torch._higher_order_ops.triton_kernel_wrap:TritonKernelWrapperMutation.__call__")
_STOCK_PASSES_KEYWORDS = "launch_kwargs" in inspect.signature(_LAUNCH).parameters
# Whether the call site that Inductor is defining has options, for when it asks for its text.
_has_marked_values = contextvars.ContextVar("has_marked_values", default=False)


@functools.cache
def _defaults_for(target: GPUTarget) -> dict[str, Any]:
    """Triton's compiler options for a GPU, with their defaults.

    Safe to memoise: the names are fixed, and a default only decides what is left to eager.
    """
    # Inductor has a way of its own for the options of other backends.
    return vars(make_backend(target).parse_options({})) if target.backend == "cuda" else {}


def _defaults() -> dict[str, Any]:
    """The options that eager Triton takes."""
    return _defaults_for(triton.runtime.driver.active.get_current_target())


def _hashable(value: object) -> Any:
    """An option's value as Inductor can hash it. Triton takes ``extern_libs`` as pairs too."""
    if isinstance(value, Mapping):
        return tuple(value.items())
    return tuple(value) if isinstance(value, list) else value


def _dropped_from(config: triton.Config) -> dict[str, Any]:
    """The options of a config that stock would not bring to the compiler."""
    passed = _ALWAYS_PASSED | (config_to_dict(config).keys() - config.kwargs.keys())
    given = {name: value for name, value in config.all_kwargs().items() if name not in passed}
    # A C++ wrapper cannot launch clusters, and the results do not depend on them.
    if given.get("num_ctas") == 1 or inductor_config.wraps_in_cpp():
        given.pop("num_ctas", None)
    return {name: value for name, value in given.items() if name in _defaults()}


def move_into_configs(arguments: dict[str, Any]) -> bool:
    """Mark the options in a call site's ``kwargs`` and ``configs``. True if it has any."""
    if getattr(_inductor_settings, "fx_wrapper", False):
        return False  # it launches by a config's values, and would take ours for arguments
    parameters = arguments["kernel"].arg_names
    given = arguments["kwargs"]
    keywords = () if _STOCK_PASSES_KEYWORDS else given.keys() - parameters
    at_launch = {name: given[name] for name in keywords if name in _defaults()}
    configs = arguments["configs"] or [triton.Config({})]  # which is Inductor's default too
    options = [{**_dropped_from(config), **at_launch} for config in configs]
    if not any(options):
        return False

    def marked(config: triton.Config, own: dict[str, Any]) -> triton.Config:
        config = copy.copy(config)
        config.kwargs = {k: v for k, v in config.kwargs.items() if k in parameters or k not in own}
        for name in sorted(own):
            if own[name] is not None:
                config.kwargs[_MARK + name] = _hashable(own[name])
        return config

    arguments.update(
        configs=list(map(marked, configs, options)),
        kwargs={name: value for name, value in given.items() if name not in at_launch},
    )
    return True


def defining(has_marked_values: bool) -> AbstractContextManager[None]:
    """Around the definition for one call site."""
    return scoped(_has_marked_values, has_marked_values)


def with_handover(text: str) -> str:
    """A kernel's text, followed by the lines that its marked options need. No line moves."""
    return text + _HANDOVER if _has_marked_values.get() else text


def with_constant_options(launch: TracedLaunch) -> dict[str, Any]:
    """The launch's keywords, with each option fixed at its value if that was a symbolic one."""
    parameters = jit_function(launch.kernel).arg_names
    fixed = launch.variable.specialize_symbolic
    return {name: v if name in parameters else fixed(v) for name, v in launch.kwargs.items()}


def lost_option(launch: TracedLaunch) -> str | None:
    """Why a graph would lose one of this launch's options, or None.

    In eager Triton, a keyword that names both a parameter and an option sets both. Before torch
    2.14 a graph does not say which arguments were keywords.
    """
    if _STOCK_PASSES_KEYWORDS:
        return None
    parameters = jit_function(launch.kernel).arg_names
    # Inductor's `debug` is on anyway.
    names = [n for n in launch.kwargs if n in parameters and n not in {"debug", *_ALWAYS_PASSED}]
    for name in names:
        if name in _defaults() and launch.constant(launch.kwargs[name]) != _defaults()[name]:
            return f"`{name}` is both a parameter and a compiler option, and a graph keeps only one"
    return None
