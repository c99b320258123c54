"""Intercepts the call by which Inductor's wrapper code generator defines a user kernel.

Stock writes the text. We run it against a stand-in for its cache and hold back what it
emits, so that a stage can look at the result before it reaches the module, or drop it.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from ..errors import UnsupportedTorchError
from ..reporting.faults import CatchFaults
from ..support.patching import Patches, Stock, find
from ..tracing.sites import Site
from ..values import text_edits

if TYPE_CHECKING:
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.ir import UserDefinedTritonKernel


_DEFINE = "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel"
_PARAMETERS = (
    "self",
    "kernel",
    "configs",
    "kwargs",
    "restore_value_args",
    "reset_to_zero_args",
    "grids",
)
_LATER_PARAMETERS = ("epilogue_fusion", "launch_kwargs")
_AS_CODE = "emit_triton_kernel_definition"
_AS_STRING = "define_kernel"
_ATTRIBUTE = "_inductor_dedup_module"

# What Inductor's node has just told it, and what it does not pass on to the definition.
_node: contextvars.ContextVar[Any] = contextvars.ContextVar(
    "node", default=(None, None, frozenset(), frozenset())
)


@dataclass
class Draft:
    """A definition as stock wrote it. It is in the module only once it has been emitted."""

    wrapper: Any
    cache_entry: tuple[Any, ...]  # the name, triton_meta and, from torch 2.11, inductor_meta
    method: str  # the wrapper's method that stock called, and its arguments
    args: list[Any]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return str(self.cache_entry[0])

    @property
    def triton_meta(self) -> dict[str, Any]:
        return dict(self.cache_entry[1])

    @property
    def text(self) -> str:
        return str(self.args[2 if self.method == _AS_CODE else 1])

    @text.setter
    def text(self, text: str) -> None:
        self.args[2 if self.method == _AS_CODE else 1] = text

    def rename(self, new: str) -> None:
        """Bind the definition to another name in the module."""
        old, triton_meta, *inductor_meta = self.cache_entry
        self.text = text_edits.renamed(self.text, old, new)
        self.args = [new if argument == old else argument for argument in self.args]
        renamed = ({**meta, "kernel_name": new} for meta in inductor_meta)
        self.cache_entry = (new, triton_meta, *renamed)

    def entry_and_source(self) -> tuple[str, str]:
        """What ``AsyncCompile.triton`` will be called with."""
        if self.method == _AS_CODE:
            return self.args[1], text_edits.from_literal(self.text)
        return text_edits.from_call(self.text)


@dataclass
class Module:
    """The user kernels of one generated module, over all its partitions and subgraphs.

    Why it is safe: sites share a definition only if the whole text that stock wrote for them is
    equal. A site skips that comparison only if stock's own key and ours both match an earlier one.
    """

    definitions: dict[Hashable, Draft] = field(default_factory=dict)  # by identity
    repeats: dict[Hashable, Draft] = field(default_factory=dict)  # by stock's key and ours
    numbered: set[tuple[str, int]] = field(default_factory=set)
    sources: set[Hashable] = field(default_factory=set)


class _Cache:
    """Stands in for ``user_defined_kernel_cache``: a hit needs stock's key and ours to agree."""

    def __init__(self, module: Module, our_key: Hashable, number: int) -> None:
        self._module = module
        self._our_key = our_key
        self._number = number
        self.key: Hashable = None
        self.written: tuple[Any, ...] = ()

    def __contains__(self, stock_key: Hashable) -> bool:
        self.key = (stock_key, self._our_key)
        return self.key in self._module.repeats

    def __getitem__(self, stock_key: Hashable) -> tuple[Any, ...]:
        return self._module.repeats[self.key].cache_entry

    def __setitem__(self, stock_key: Hashable, entry: tuple[Any, ...]) -> None:
        self.written = entry

    def __len__(self) -> int:
        return self._number  # stock numbers a new kernel by it


@contextlib.contextmanager
def _replacing(owner: object, **attributes: object) -> Iterator[None]:
    """Give one object these attributes for the length of a block."""
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class DefineCall:
    """One call site's request for a definition."""

    def __init__(
        self, original: Callable[..., Any], wrapper: PythonWrapperCodegen, site: Site
    ) -> None:
        self._original = original
        self._wrapper = wrapper
        self.site = site
        for name in ("user_defined_kernel_cache", "kernel_autotune_defs", "kernel_autotune_names"):
            if not hasattr(wrapper, name):
                raise UnsupportedTorchError(f"{type(wrapper).__name__} has no {name}")
        root = wrapper
        while getattr(root, "parent_wrapper", None) is not None:
            root = root.parent_wrapper
        self.module: Module = vars(root).setdefault(_ATTRIBUTE, Module())

    def write(self, our_key: Hashable) -> Draft | None:
        """Run stock. Returns its draft, or None if this very launch has been seen before."""
        wrapper = self._wrapper
        calls = []
        # On torch 2.9 each partition counts from zero, and two kernels can get one name.
        self._numbered = (
            self.site.arguments["kernel"].__name__,
            len(wrapper.user_defined_kernel_cache),
        )
        while self._numbered in self.module.numbered:
            self._numbered = (self._numbered[0], self._numbered[1] + 1)
        self._cache = _Cache(self.module, our_key, self._numbered[1])

        def held_back(method: str) -> Callable[..., None]:
            return lambda *args, **kwargs: calls.append((method, list(args), kwargs))

        emitters: dict[str, Any] = {
            name: held_back(name) for name in (_AS_CODE, _AS_STRING) if hasattr(wrapper, name)
        }
        with _replacing(wrapper, user_defined_kernel_cache=self._cache, **emitters):
            self._launch_arguments = self._original(wrapper, *self.site.arguments.values())[-1]
        if not calls and self._cache.key in self.module.repeats:
            return None
        if len(calls) != 1 or not self._cache.written:
            raise UnsupportedTorchError("a user kernel was defined in an unknown way")
        return Draft(wrapper, self._cache.written, *calls[0])

    def emit(self, draft: Draft, identity: Hashable) -> None:
        """Put ``draft`` into the module. Every wrapper's definitions land at module scope."""
        getattr(self._wrapper, draft.method)(*draft.args, **draft.kwargs)
        # AOTInductor declares kernels from stock's cache.
        self._wrapper.user_defined_kernel_cache[identity,] = draft.cache_entry
        self.module.definitions[identity] = draft
        self.module.numbered.add(self._numbered)

    def use(self, draft: Draft | None) -> tuple[Any, ...]:
        """The answer that points this site at ``draft``, or at what its repeat used."""
        draft = self.module.repeats.setdefault(self._cache.key, draft)  # type: ignore[arg-type]
        if draft.wrapper.kernel_autotune_defs is not self._wrapper.kernel_autotune_defs:
            # On torch 2.9 each partition runs its own tuning block, where the name is unknown.
            self._wrapper.kernel_autotune_names.add(draft.name)
        return (*draft.cache_entry, self._launch_arguments)

    def stock(self) -> Any:
        """Leave this site to stock altogether."""
        return self._original(self._wrapper, *self.site.arguments.values())


def _binder() -> Callable[..., dict[str, Any]]:
    """Names the arguments of a call of stock's function, in their order."""
    signature = inspect.signature(find(_DEFINE, *_PARAMETERS))
    known = (*_PARAMETERS, *_LATER_PARAMETERS)
    hidden = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    if hidden:  # by another library's wrapper, so each call is checked instead
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature([inspect.Parameter(n, kind, default=None) for n in known])
    elif unknown := set(signature.parameters) - set(known):
        raise UnsupportedTorchError(f"{_DEFINE} takes unknown arguments {sorted(unknown)}")

    def bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
        bound = signature.bind(*args, **kwargs)
        if not hidden:
            bound.apply_defaults()
        elif tuple(bound.arguments) != known[: max(len(bound.arguments), len(_PARAMETERS))]:
            raise UnsupportedTorchError(f"{_DEFINE} was called with {list(bound.arguments)}")
        return dict(bound.arguments)

    return bind


def _symbolic_floats(node: UserDefinedTritonKernel) -> frozenset[str]:
    """The parameters that were traced with a ``SymFloat``. Its expression does not always tell."""
    arguments = node.fx_node.kwargs.get("kwargs", {}).items()
    values = ((name, getattr(given, "meta", {}).get("val")) for name, given in arguments)
    return frozenset(name for name, value in values if isinstance(value, torch.SymFloat))


def intercept(
    patches: Patches,
    define: Callable[[DefineCall], Any],
    enabled: Callable[[], bool],
    catch_faults: CatchFaults,
) -> None:
    """Have ``define`` serve every request for a definition while ``enabled()``."""
    bind = _binder()
    side_table = find("torch._higher_order_ops.triton_kernel_wrap:kernel_side_table")

    def metadata(original: Stock, node: UserDefinedTritonKernel) -> Any:
        # Stock asks its node for these just before it defines; the autotuner is not passed on.
        answer = original(node)
        with catch_faults():
            outputs = getattr(node, "mutation_outputs", ())  # none yet, while it is being made
            mutated = frozenset(name for out in outputs for name in out.get_mutation_names())
            _node.set((node.kernel_idx, id(answer[1]), mutated, _symbolic_floats(node)))
        return answer

    def call_for(original: Stock, *args: Any, **kwargs: Any) -> DefineCall:
        arguments = bind(*args, **kwargs)
        wrapper = arguments.pop("self")
        index, configs, mutated, floats = _node.get()
        traced = side_table.get_kernel(index) if configs == id(arguments["configs"]) else None
        return DefineCall(original, wrapper, Site(arguments, traced, mutated, floats))

    def defining(original: Stock, *args: Any, **kwargs: Any) -> Any:
        call = None
        if enabled():
            with catch_faults():
                call = call_for(original, *args, **kwargs)
        return define(call) if call else original(*args, **kwargs)

    patches.wrap(
        "torch._inductor.ir:UserDefinedTritonKernel.get_kernel_and_metadata", metadata, "self"
    )
    patches.wrap(_DEFINE, defining)
