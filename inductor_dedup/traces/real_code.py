"""Describes the user's code that runs for real during a compile, as that of a custom op does.

Nothing sees what such code reads. So all that it could reach is described, and code that could
reach more than its text shows is refused, with ``CannotKeepError``.
"""

from __future__ import annotations

import enum
import types
from collections.abc import Iterator
from typing import Any

from ..caches.aot_key import refusals
from ..support.dispatch import DEFINITIONS, TORCHS_OPS
from ..support.inspecting import PLAIN, home_of
from ..support.origins import is_users
from ..tracing.graphs import schema_and_tags, triton_op_name
from ..tracing.members import METHODS
from ..tracing.reach import Reach, TooLargeError
from ..tracing.unseen_reads import unseen_reads
from .portraits import Look, Portraits
from .reasons import CannotKeepError

_CALLED_ON_A_CLASS = ("__class_getitem__", "__subclasshook__")
_MAKING_A_CLASS = ("__new__", "__init__", "__prepare__", "__call__")  # Dynamo traces the last


def _definition_of(name: str) -> Any:
    if (definition := DEFINITIONS.get(name)) is None:
        raise CannotKeepError(f"the op {name} was not made by torch.library.custom_op")
    own_rules = 1 if triton_op_name(definition._opoverload) else 0
    if refusals.has_traced_kernels(definition) or len(definition._torch_dispatch_fns) > own_rules:
        raise CannotKeepError(f"the op {name} has a rule that runs while it is traced")
    return definition


def _describe(title: str, roots: list[Any], portraits: Portraits) -> object:
    reach = Reach()
    try:
        reach.add(*roots)
    except TooLargeError:
        raise CannotKeepError(f"{title} reaches too much code") from None
    ops = [_definition_of(op)._opoverload for op in reach.ops if not op.startswith(TORCHS_OPS)]
    for reason in unseen_reads(reach):
        raise CannotKeepError(f"the code of {title} {reason}")
    schemas = list(map(schema_and_tags, ops))
    values = [
        portraits.of(value, Look.SURFACE if isinstance(value, types.ModuleType) else Look.WHOLE)
        for value in reach.values
    ]
    return schemas, reach.facts, values


def describe_op(name: str, portraits: Portraits) -> object:
    """Its fake function or a ``triton_op``'s body, and its backward formula."""
    return _describe(f"the op {name}", [_definition_of(name)], portraits)


def makes_constants(kind: type) -> bool:
    """Whether Dynamo may compute with its instances for real, as with an enum's members."""
    return issubclass(kind, enum.Enum) or not PLAIN.isdisjoint(kind.__mro__[1:])


def describe_class(kind: type, portraits: Portraits) -> object:
    """What runs when a class is subscripted, tested against or shown, and a constant's methods."""
    if vars(kind).get("_is_protocol") and getattr(kind, "_is_runtime_protocol", False):
        raise CannotKeepError(f"a test against the protocol {kind.__name__} looks into its object")

    def members_of(owner: type) -> Iterator[tuple[str, Any]]:
        theirs = (base for base in owner.__mro__ if is_users(home_of(base)))
        found = (item for base in theirs for item in vars(base).items())
        return ((name, each) for name, each in found if isinstance(each, METHODS))

    is_constant = makes_constants(kind)
    methods = [
        *(each for name, each in members_of(kind) if is_constant or name in _CALLED_ON_A_CLASS),
        *(each for name, each in members_of(type(kind)) if name not in _MAKING_A_CLASS),
    ]
    theirs = [method for method in methods if is_users(home_of(method))]
    return theirs and _describe(f"the class {kind.__name__}", [kind, *theirs], portraits)
