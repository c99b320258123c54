"""One call site at code generation, described for the fingerprints."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy

from ..fingerprint import IndescribableError, describe, source_of
from ..support.patching import find
from ..values.configs import Fields
from ..values.identities import Declaration, Source, digest
from ..values.inductor_names import config_identity
from .declarations import declaration_of

_VIRTUAL = find("torch._inductor.virtualized:V")
_IRNode = find("torch._inductor.ir:IRNode")
_TMADescriptor = find("torch._inductor.ir:TMADescriptor")


def _text(value: object) -> str:
    """A value that Inductor writes into the kernel's text, where its repr is all that counts."""
    try:
        return describe(value)
    except IndescribableError:
        return repr(value)


def _fields(items: Iterable[tuple[str, Any]]) -> Fields:
    return tuple((name, _text(value)) for name, value in items)


def _is_float(value: Any) -> bool:
    if isinstance(value, sympy.Expr):  # sympy leaves it undecided for many integer expressions
        return value.is_Float or (value.is_Symbol and not value.is_integer)
    return isinstance(value, float)


def _hinted(value: Any) -> str:
    """``value`` with each symbolic size replaced by the size it had when it was traced."""
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_hinted, value))})"
    if isinstance(value, sympy.Expr) and value.free_symbols:
        sizes = _VIRTUAL.graph.sizevars
        hint = getattr(sizes, "replace_backed_symbols_with_hints", None) or sizes.symbolic_hint
        value = hint(value)
        if getattr(value, "free_symbols", None):
            raise IndescribableError("a size that depends on data")
    return str(value) if isinstance(value, sympy.Expr) else _text(value)


@dataclass
class Site:
    """The arguments of one call of ``define_user_defined_triton_kernel``, by name."""

    arguments: dict[str, Any]
    traced: Any  # the side table's kernel for this site, which may be an autotuner; or None
    mutated: frozenset[str]  # the names of the buffers that this launch writes
    symbolic_floats: frozenset[str]  # the parameters that are given one
    # For a scalar whose annotation sets its type, the type of its value, as tuning keys have it.
    inferred_types: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def source(self) -> Source:
        return source_of(self.arguments["kernel"])

    @functools.cached_property
    def declaration(self) -> Declaration:
        if self.traced is not None:
            return declaration_of(self.traced)
        kept = (tuple(self.arguments[n]) for n in ("restore_value_args", "reset_to_zero_args"))
        return Declaration(None, *kept)

    @functools.cached_property
    def configs(self) -> tuple[Fields, ...]:
        """The configs as Inductor emits them."""
        return tuple(map(config_identity, self.arguments["configs"]))

    @functools.cached_property
    def epilogue(self) -> str:
        """The kernel's text with an epilogue fused into it, if it has one."""
        fusion = self.arguments.get("epilogue_fusion")
        return str(fusion[1]) if fusion else ""

    @functools.cached_property
    def _tensors(self) -> dict[str, Any]:
        return {
            name: value.tensor if isinstance(value, _TMADescriptor) else value
            for name, value in self.arguments["kwargs"].items()
            if isinstance(value, _IRNode)
        }

    @functools.cached_property
    def passed(self) -> list[str]:
        """The parameters that Inductor passes at launch, in order."""
        kwargs = self.arguments["kwargs"]
        parameters = self.arguments["kernel"].params
        return [p.name for p in parameters if p.name in kwargs and not p.is_constexpr]

    def pointers_among(self, names: Iterable[str]) -> list[str]:
        """Those of these parameters that are given a tensor, not None or a descriptor."""
        kwargs = self.arguments["kwargs"]
        tensors = self._tensors
        return [n for n in names if n in self.passed and n in tensors and tensors[n] is kwargs[n]]

    def written_positions(self) -> list[int]:
        """Where, among the arguments passed, are the tensors that a tuning changes."""
        names = {name for name, t in self._tensors.items() if t.get_name() in self.mutated}
        names.update(self.pointers_among(self.declaration.reset_to_zero))
        return [index for index, name in enumerate(self.passed) if name in names]

    def _scalars(self, *, sizes: bool) -> list[tuple[str, Any]]:
        key = self.declaration.key
        return sorted(
            (name, value)
            for name, value in self.arguments["kwargs"].items()
            if name not in self._tensors
            and (key is None or name in key or (sizes and not _is_float(value)))
        )

    def tuned_for(self, rule: str) -> Fields:
        """The arguments that must agree for two sites of one graph to share a tuning."""
        if len(self.configs) < 2:
            return ()
        return _fields(self._scalars(sizes=rule == "size"))

    def problem(self, rule: str) -> Fields:
        """The arguments that must agree for sites of two graphs to share a tuning.

        Raises ``IndescribableError`` for a size with no hint.
        """
        sizes = rule == "size" or self.declaration.key is None
        fields = [(name, _hinted(value)) for name, value in self._scalars(sizes=sizes)]
        for name, tensor in sorted(self._tensors.items()):
            text = str(tensor.get_dtype())
            if sizes or name in (self.declaration.key or ()):
                text += f" size {_hinted(tensor.get_size())} stride {_hinted(tensor.get_stride())}"
            fields.append((name, text))
        if sizes:
            fields.append(("(grids)", digest(_hinted(self.arguments["grids"]))[:16]))
        return tuple(fields)

    def signature(self, meta: dict[str, Any]) -> Fields:
        """Each argument as Inductor compiles it: a constant, or a type with its divisibility."""
        attributes = meta["configs"][0]
        fields = dict(_fields(meta["constants"].items()))
        for index, name in enumerate(self.arguments["kernel"].arg_names):
            if name not in fields and meta["signature"].get(name, "constexpr") != "constexpr":
                divisors = (f"/{value}" for _, value in attributes.get((index,), ()))
                kind = self.inferred_types.get(name, meta["signature"][name])
                fields[name] = str(kind) + "".join(divisors)
        return tuple(sorted(fields.items()))

    def options(self, meta: dict[str, Any]) -> Fields:
        """What reaches the compiler beside the source, the signature and a config."""
        listed = ("signature", "constants", "configs", "device", "restore_value", "reset_to_zero")
        fields = _fields(sorted(item for item in meta.items() if item[0] not in listed))
        return (*fields, ("epilogue", digest(self.epilogue)[:16])) if self.epilogue else fields

    def launch(self, meta: dict[str, Any]) -> Fields:
        """What makes a loaded kernel differ without changing its binaries."""
        declared = ((n, getattr(self.declaration, n)) for n in ("restore_value", "reset_to_zero"))
        kept = [(n, tuple(self.pointers_among(names))) for n, names in declared if n in meta]
        fields = [*kept, ("device", meta["device"].index)]
        grids = self.arguments["grids"]
        if len(grids) < 2:  # a lone grid is passed at each launch; several are baked in
            return _fields(fields)
        sizes = ("?" if getattr(size, "free_symbols", None) else str(size) for size in grids[0])
        return (*_fields(fields), ("grid", "x".join(sizes)))
