"""Describes live objects in terms that hold in any process. It runs none of the user's code.

Each object gets a number when it is first met, and is that number from then on. So equal
descriptions also mean that the same things are one object, and a number finds its object again.
"""

from __future__ import annotations

import collections
import enum
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from triton.runtime.autotuner import Config
from triton.runtime.jit import JITCallable, KernelInterface

from ..fingerprint import IndescribableError, describe
from ..support.dispatch import CustomOp
from ..support.inspecting import PLAIN, attributes_of, home_of
from ..support.origins import closure_of, in_triton, is_users, package_of
from ..support.patching import find
from ..support.tensors import storage_of
from .codes import Codes, without_addresses
from .reasons import CannotKeepError

MOST_VALUES = 1_000_000  # for one frame


class Look(enum.IntEnum):
    """How closely a value is described. Each look takes in those before it."""

    KIND = 0  # its class. For a number that the graph takes as an input
    SURFACE = 1  # all but the parts that Dynamo reads one by one, such as a list's items
    DEEP = 2  # those too, up to the objects and modules among them
    WHOLE = 3  # an object's or a module's attributes too. For one that Dynamo takes as a constant


# Python may make these anew at each access, or share them by chance.
_WITHOUT_IDENTITY = (tuple, frozenset, slice, types.MethodType, types.MappingProxyType)
_BUILT_IN = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.ClassMethodDescriptorType),
    *(types.WrapperDescriptorType, types.MethodWrapperType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType),
)
_OPS = (find("torch._ops:OperatorBase"), find("torch._ops:OpOverloadPacket"))
_ProcessGroup = getattr(torch.distributed, "ProcessGroup", ())
_ENVIRONMENT = vars(os.environ)["_data"]
_DeviceMesh = find("torch.distributed.device_mesh:DeviceMesh")
_is_opaque = find("torch._library.opaque_object:is_opaque_type")
_PYTREE_CONSTANTS = find("torch.utils._pytree:CONSTANT_NODES")
_PYTREE_NODES = find("torch.utils._pytree:SUPPORTED_NODES")
_all_rules = find("torch._dynamo.trace_rules:get_torch_obj_rule_map")
_rule_for_calling = find("torch._dynamo.trace_rules:lookup_callable")
_WRAPPERS = {  # the attributes that say what each does
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset", "fdel"),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    type(functools.cache(len)): ("__dict__",),
    slice: ("start", "stop", "step"),
    re.Pattern: ("pattern", "flags"),
    re.Match: ("re", "string", "regs", "pos", "endpos"),
}
_KERNEL_PARTS = (  # of a kernel, or of a decorator around one
    *("fn", "configs", "keys", "restore_value", "reset_to_zero", "values", "run", "pre_run_hooks"),
    *("user_defined_pre_hook", "user_defined_post_hook", "use_cuda_graph", "launch_metadata"),
    *("early_config_prune", "perf_model", "configs_top_k", "num_warmups", "num_reps"),
)
_TOLD_BY_REPR = (  # objects from these modules are small, and Dynamo reads them as it pleases
    *("typing", "typing_extensions", "inspect", "dataclasses", "logging", "decimal", "fractions"),
    *("datetime", "pathlib", "torch.distributed.tensor.placement_types"),
)
_OF_A_CLASS = ("__mro__", "__flags__", "__qualname__", "__name__")
_SMALL = (types.GenericAlias, types.UnionType, torch.finfo, torch.iinfo, torch._C.DispatchKeySet)
_IMMUTABLE_CLASS = 1 << 8
_CALLED_BY_DYNAMO = ("forward", "backward", "setup_context")
_BEHIND_A_VIEW = ("_base", "storage", "untyped_storage", "_typed_storage")
_DYNAMOS_MARKS = ("_dynamo", "_torchdynamo", "torchdynamo", "_ddp", "_is_fsdp", "_fsdp")
_NOISE = frozenset(  # Python or Dynamo writes these as it goes, or they hold an address
    {"__doc__", "__slotnames__", "__annotations__", "__annotations_cache__", "_abc_impl"}
    | {"___needs_generation_tag_patch", "___needs_mutation_patch", "_torchdynamo_wrapper_id"}
    | {"_dynamo_static_input_type", "__dynamo_disable"}
    | {"__firstlineno__", "__dict__", "__weakref__"}
)

Todo = list[tuple[Any, Look]]


def _wrapper_kind(kind: type) -> type:
    return next(each for each in kind.__mro__ if each in _WRAPPERS)


def _in_any_order(value: object) -> str:
    """What to sort a set by, whose own order differs between processes."""
    if type(value) in PLAIN or isinstance(value, (tuple, enum.Enum)):
        return without_addresses(repr(value))
    return f"{home_of(value)}.{getattr(value, '__qualname__', type(value).__qualname__)}"


def _in_full(mark: object) -> object:
    """What ``mark_dynamic`` and its kind have put on a tensor."""
    return sorted(map(repr, mark)) if isinstance(mark, set) else repr(mark)


def _is_a_registry(value: dict[Any, Any]) -> bool:
    """Whether its keys come and go, and Dynamo looks up only single ones."""
    is_a_namespace = not dict.keys(value).isdisjoint(("__builtins__", "__spec__"))
    return is_a_namespace or value is sys.modules or value is _ENVIRONMENT


class Portraits:
    """Describes the values that one trace has read, one after another."""

    def __init__(self, codes: Codes, names: frozenset[str]) -> None:
        """``names`` are those of the attributes that the trace may have asked for."""
        self.objects: list[Any] = []  # by number
        self.members: set[str] = set()  # the names of the classes, attributes and parameters
        self.keys: set[str] = set()  # and the keys of all dicts
        self._codes = codes
        self._names = names
        self._numbers: dict[int, int] = {}
        self._looks: dict[int, Look] = {}
        self._storages: dict[int, int] = {}
        self._openers: dict[type, Callable[[Any, Look, Todo], object]] = {}
        self._count = 0

    def number_of(self, value: object) -> int | None:
        return self._numbers.get(id(value))

    def number(self, value: object) -> int:
        if id(value) not in self._numbers:
            self._numbers[id(value)] = len(self.objects)
            self.objects.append(value)
        return self._numbers[id(value)]

    def has_seen(self, value: object, look: Look) -> bool:
        return self._looks.get(id(value), -1) >= look

    def of(self, value: object, look: Look) -> list[object]:
        """A description, made of plain values. Raises ``CannotKeepError``."""
        told: list[object] = []
        todo = [(value, look)]
        for value, look in todo:  # which grows
            if type(value) in PLAIN:
                told.append(value if look else type(value))
            else:
                told.append(self._open(value, look, todo))
                if self._count + len(todo) > MOST_VALUES:
                    raise CannotKeepError(f"it depends on more than {MOST_VALUES:,} values")
        self._count += len(todo)
        return told

    def _open(self, value: Any, look: Look, todo: Todo) -> object:
        kind = type(value)
        number = None
        if kind not in _WITHOUT_IDENTITY:
            number = self.number(value)
            if self.has_seen(value, look):
                return [number]
            self._looks[id(value)] = Look.WHOLE if issubclass(kind, type) else look
        if kind not in self._openers:
            self._openers[kind] = self._opener_for(kind)
        todo.append((kind, Look.KIND))
        if look is Look.KIND and not issubclass(kind, type):
            return [number]
        return number, self._openers[kind](value, look, todo)

    def _opener_for(self, kind: type) -> Callable[[Any, Look, Todo], object]:
        openers: list[tuple[Any, Callable[[Any, Look, Todo], object]]] = [
            (type, self._class),
            (types.FunctionType, self._function),
            (types.CodeType, lambda code, *_: self._codes.name_of(code)),
            (types.ModuleType, self._module),
            (torch.Tensor, self._tensor),
            (enum.Enum, self._enum_member),
            ((dict, types.MappingProxyType), self._mapping),
            ((list, tuple, set, frozenset, collections.deque), self._collection),
            (tuple(_WRAPPERS), self._wrapper),
            (_BUILT_IN, self._built_in),
            ((JITCallable, KernelInterface), self._kernel),
            (Config, lambda config, _, todo: _parts(vars(config), todo)),
            (_OPS, lambda op, *_: (str(op), _rule_for_calling(op))),
            (_DeviceMesh, lambda mesh, *_: _mesh(mesh)),
            (CustomOp, lambda op, *_: op._qualname),
            (_ProcessGroup, lambda group, *_: (group.group_name, group.rank(), group.size())),
        ]
        return next((each for kinds, each in openers if issubclass(kind, kinds)), self._object)

    def _class(self, kind: type, look: Look, todo: Todo) -> object:
        """Dynamo takes a class to be fixed, and reads many of its members without a guard."""
        order, flags, *name = (type.__getattribute__(kind, each) for each in _OF_A_CLASS)
        members = type.__getattribute__(kind, "__dict__")
        self.members.update(members, name, [type.__repr__(kind)])
        if flags & _IMMUTABLE_CLASS:
            return home_of(kind), name
        todo += ((base, Look.KIND) for base in order[1:])
        is_theirs = is_users(home_of(kind))
        if is_theirs and "__class__" in members:  # which `isinstance` runs for real
            raise CannotKeepError(f"an object of type {name[1]} may pose as another")
        told = {}
        for key, member in list(members.items()):
            if key in _NOISE and not (key == "__doc__" and key in self._names):
                continue
            is_special = key[:1] == "_" == key[-1:] or type(member) in PLAIN
            if self._is_asked_for(key) or (is_special if is_theirs else is_users(home_of(member))):
                told[key] = member
        others = [key for key in members if key not in _NOISE] if is_theirs else ()
        registers = _registers_with(kind, todo) if is_theirs else None
        return home_of(kind), name, len(order), _rules(kind), registers, others, _parts(told, todo)

    def _is_asked_for(self, name: str) -> bool:
        return name in self._names or name in _CALLED_BY_DYNAMO or name.startswith(_DYNAMOS_MARKS)

    def _function(self, function: types.FunctionType, look: Look, todo: Todo) -> object:
        attributes = {name: each for name, each in vars(function).items() if name not in _NOISE}
        wanted = (name for name in attributes if self._is_asked_for(name) or name.endswith("__"))
        parts = {
            "code": function.__code__,
            "defaults": function.__defaults__,
            "keyword defaults": function.__kwdefaults__,
            **{name: attributes[name] for name in wanted},
        }
        self.members.update(attributes, function.__code__.co_varnames)
        if "__annotations__" in self._names:
            parts["annotations"] = function.__annotations__
        closure = _parts(closure_of(function), todo) if look >= Look.DEEP else None
        home = home_of(function)
        is_at_home = attributes_of(sys.modules.get(str(home))) is function.__globals__
        names = function.__name__, function.__qualname__, function.__module__, list(attributes)
        return home, is_at_home, names, _rules(function), closure, _parts(parts, todo)

    def _module(self, module: types.ModuleType, look: Look, todo: Todo) -> object:
        if look < Look.WHOLE:
            return home_of(module)
        held = attributes_of(module)
        self.members.update(held)
        asked_for = {name: held[name] for name in sorted(self._names & held.keys())}
        return home_of(module), _parts(asked_for, todo)

    def _tensor(self, tensor: torch.Tensor, look: Look, todo: Todo) -> object:
        """What a compile assumes of it. Its sizes are for the guards, unless it is a constant."""
        marks = {key: mark for key, mark in vars(tensor).items() if key not in _NOISE}
        told = [
            (tensor.dtype, tensor.device, tensor.layout, tensor.requires_grad, tensor.is_leaf),
            (tensor.is_inference(), tensor._base is None, list(marks)),
            [_in_full(marks[key]) for key in marks if key.startswith(_DYNAMOS_MARKS)],
            tensor.grad_dtype if tensor.is_leaf else None,
        ]
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_nested
        if is_plain and torch._C._has_storage(tensor):
            storage = self._storages.setdefault(storage_of(tensor), len(self._storages))
            told += [storage, tensor.dim(), tensor.storage_offset(), tensor.data_ptr() % 16]
            told += [tensor.shape, tensor.stride()] if look is Look.WHOLE else []
            if not self._names.isdisjoint(_BEHIND_A_VIEW):
                told += [tensor.untyped_storage().nbytes(), getattr(tensor._base, "shape", None)]
        return told

    def _enum_member(self, member: enum.Enum, look: Look, todo: Todo) -> object:
        return _parts(attributes_of(member), todo)

    def _mapping(self, mapping: Any, look: Look, todo: Todo) -> object:
        is_dict = isinstance(mapping, dict)
        if mapping is _PYTREE_NODES:  # torch adds its own classes as it imports them
            return sorted(_in_any_order(kind) for kind in mapping if is_users(home_of(kind)))
        if is_dict and _is_a_registry(mapping):
            return None if mapping is _ENVIRONMENT else sorted(self._names & mapping.keys())
        kind: Any = (
            collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict
        )
        items = list(kind.items(mapping) if is_dict else mapping.items())
        if not is_dict:  # most are a class's members
            items = [(key, each) for key, each in items if key not in _NOISE]
        self.keys.update(key for key, _ in items if type(key) is str)
        todo += ((key, Look.DEEP) for key, _ in items)
        todo += ((each, Look.DEEP) for _, each in items if look >= Look.DEEP)
        if isinstance(mapping, collections.defaultdict):
            todo.append((mapping.default_factory, Look.DEEP))
        return len(items), self._own_attributes(mapping, look, todo)

    def _collection(self, collection: Any, look: Look, todo: Todo) -> object:
        base = next(kind for kind in type(collection).__mro__ if kind.__flags__ & _IMMUTABLE_CLASS)
        items = list(base.__iter__(collection))  # type: ignore[attr-defined]
        if is_a_set := issubclass(base, (set, frozenset)):
            items.sort(key=_in_any_order)
        if is_a_set or look >= Look.DEEP:
            todo += ((item, Look.DEEP) for item in items)
        most = collection.maxlen if base is collections.deque else None
        return len(items), most, self._own_attributes(collection, look, todo)

    def _wrapper(self, wrapper: Any, look: Look, todo: Todo) -> object:
        """Dynamo reads the parts of one that it can name by themselves. Their sizes may vary."""
        for name in _WRAPPERS[_wrapper_kind(type(wrapper))]:
            todo.append((getattr(wrapper, name), min(look, Look.DEEP)))
        return _rules(wrapper) if callable(wrapper) else None

    def _built_in(self, function: Any, look: Look, todo: Todo) -> object:
        todo.append((getattr(function, "__self__", None), Look.SURFACE))
        return getattr(function, "__module__", None), function.__qualname__, _rules(function)

    def _kernel(self, kernel: Any, look: Look, todo: Todo) -> object:
        """One that is only mentioned, as by a closure, is opened when Dynamo comes to it."""
        if look is Look.DEEP:
            self._looks[id(kernel)] = Look.KIND
            return None
        own = vars(kernel)
        parts = {name: own[name] for name in _KERNEL_PARTS if name in own and name != "fn"}
        if not isinstance(kernel, JITCallable):
            todo.append((own.get("fn"), Look.WHOLE))
            return _parts(parts, todo)
        try:
            return describe(kernel), _parts(parts, todo)
        except IndescribableError as error:
            raise CannotKeepError(f"the kernel {kernel.__name__} depends on {error}") from None

    def _object(self, value: object, look: Look, todo: Todo) -> object:
        kind = type(value)
        home = str(home_of(value))
        if in_triton(home):
            try:
                return describe(value)
            except IndescribableError:
                pass
        if home in _TOLD_BY_REPR or issubclass(kind, _SMALL) or _is_a_numpy_dtype(value):
            return without_addresses(repr(value))
        if base := next((each for each in kind.__mro__[1:-1] if each in PLAIN), None):
            return base.__repr__(value), self._own_attributes(value, look, todo)  # type: ignore[call-arg]
        return self._own_attributes(value, look, todo)

    def _own_attributes(self, value: object, look: Look, todo: Todo) -> object:
        own = (*attributes_of(value).items(), *_slots(value))
        attributes = {
            _in_any_order(name) if type(name) is not str else name: each
            for name, each in own
            if name not in _NOISE
        }
        self.members.update(attributes)
        return list(attributes) if look < Look.WHOLE else _parts(attributes, todo)


def _mesh(mesh: Any) -> object:
    groups = getattr(mesh, "_dim_group_names", None)
    return mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names, mesh.get_coordinate(), groups


def _is_a_numpy_dtype(value: object) -> bool:
    return package_of(home_of(value)) == "numpy" and type(value).__name__.endswith("DType")


def _slots(value: object) -> Iterable[tuple[str, Any]]:
    for kind in type(value).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if isinstance(slot, types.MemberDescriptorType):
                try:
                    yield name, slot.__get__(value)
                except AttributeError:
                    continue


def _parts(named: Mapping[str, Any], todo: Todo) -> list[str]:
    """Have these described too. Returns their names."""
    todo += ((part, Look.DEEP) for part in named.values())
    return list(named)


def _registers_with(kind: type, todo: Todo) -> object:
    """Whether torch takes it apart, or for a constant. Dynamo looks there without a guard."""
    if node := _PYTREE_NODES.get(kind):
        todo.append((tuple(node), Look.DEEP))
    in_optree = getattr(sys.modules.get("optree.registry"), "_NODETYPE_REGISTRY", {})
    in_a_namespace = (each for each in in_optree if type(each) is tuple and each[-1] is kind)
    is_constant = kind in _PYTREE_CONSTANTS or _is_opaque(kind)
    return bool(node), is_constant, kind in in_optree, [each[0] for each in in_a_namespace]


def _rules(value: object) -> object:
    """What Dynamo does with it, which ``allow_in_graph`` and its kind change from outside."""
    is_hashable = type(value).__hash__ in (object.__hash__, types.BuiltinFunctionType.__hash__)
    return (_rule_for_calling(value), _all_rules().get(value)) if is_hashable else None
