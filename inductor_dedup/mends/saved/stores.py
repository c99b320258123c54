"""Asks torch's mutation analysis which pointers a kernel writes, once Triton has built it.

It is given the IR that Triton has kept with the binary. That is quick, and holds for every launch.
"""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from ...support.patching import exists, find, find_function

if TYPE_CHECKING:
    from triton.compiler import CompiledKernel

log = logging.getLogger(__name__)

_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_LISTS_READS = exists(f"{_HOPS}:analyze_kernel_access")  # from torch 2.12
_analyse = find(f"{_HOPS}:analyze_kernel_{'access' if _LISTS_READS else 'mutations'}")
_descriptor_stores = find(f"{_HOPS}:get_tma_stores")
_functions_of = find_function(f"{_HOPS}:ttir_to_functions")
_ir = find("triton._C.libtriton:ir")


def _written(binary: CompiledKernel) -> list[bool]:
    context = _ir.context()
    _ir.load_dialects(context)
    (path,) = (path for name, path in binary.metadata_group.items() if name.endswith(".ttir"))
    module = _ir.parse_mlir_module(path, context)
    name = module.get_entry_func_name()
    kinds = module.get_function_signature(module.get_function(name))
    pointers = [i for i, kind in enumerate(kinds) if kind[0] == "*" or "tensordesc<" in kind]
    functions = _functions_of(module)
    for memo in (_analyse, _descriptor_stores):
        memo.reset()  # it knows a kernel only by its name
    if not _LISTS_READS:
        written = _analyse(functions, name, len(kinds))
        return [written[i] for i in pointers]
    names = tuple(map(str, range(len(kinds))))
    accesses = _analyse(functions, name, len(kinds), names, frozenset(pointers))
    stores = {each.name for each in accesses.read_writes.writes}
    return [names[i] in stores for i in pointers]


def written_pointers(binary: CompiledKernel, count: int) -> list[bool]:
    """For each of a launch's ``count`` tensors, whether the kernel may write through it."""
    try:
        if binary.src.fn.__module__.startswith("torch._inductor."):
            return []  # its graph has told what it writes
        if len(written := _written(binary)) == count:
            return written
    except Exception:  # as torch does with inline assembly, or any op that it does not know
        log.debug("every tensor of %s counts as written", binary.name, exc_info=True)
    return [True] * count
