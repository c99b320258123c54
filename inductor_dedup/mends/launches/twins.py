"""Keeps a Function's results apart where a graph would give one object, as for ``y, y.detach()``.

Autograd knows a Function's results by their objects. If it returns one twice, both gradients go to
the later place, and a mark on either acts on both. No release up to torch 2.16 makes this needless.

No guard says whether a graph runs inside a Function, so its bytecode asks at each call. That uses
only torch, so whatever stores the bytecode has the correction too. Outside a Function twins stay
one object, because a later graph that writes one of two aliases is more often wrong.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...support.patching import find, find_function
from ...support.tensors import certainly, storage_if_any

if TYPE_CHECKING:
    from torch._dynamo.output_graph import OutputGraph

_bytecode_of = find_function("torch._dynamo.bytecode_transformation:bytecode_from_template")
_Codegen = find("torch._dynamo.codegen:PyCodegen")

Twins = tuple[tuple[int, ...], ...]
"""For each result that needs an object of its own, the places that it is at."""


def elements_of(tensor: torch.Tensor) -> Hashable:
    """Equal for two fake tensors that Inductor may give as one object."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    strides = [stride for size, stride in steps if not certainly(size == 1)]
    return storage_if_any(tensor), str((tensor.shape, strides, tensor.storage_offset()))


def among(results: Mapping[int, torch.Tensor], of_inputs: Container[int | None]) -> Twins:
    """The results, given by place, that have the elements of an earlier, other object.

    AOTAutograd makes a new object for an alias of an input, and for a view that has a gradient.
    """
    objects: dict[Hashable, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place, result in results.items():
        if not result.requires_grad and storage_if_any(result) not in of_inputs:
            objects[elements_of(result)][id(result)].append(place)
    return tuple(tuple(at) for alike in objects.values() for at in [*alike.values()][1:])


def _renewed(results: Sequence[Any], twins: Twins, core: Any) -> Any:
    """Never called. Its bytecode goes into the user's frame, so it may name no global."""
    # Only a Function's `forward` and inference mode turn forward mode off.
    if not core._C._is_fwd_grad_enabled() and not core.is_inference_mode_enabled():
        results = [*results]
        for places in twins:
            alias = results[places[0]].detach()
            for place in places:
                results[place] = alias
            del alias
    return results


def renewing(twins: Twins, output: OutputGraph) -> list[Any]:
    """Bytecode that finds a graph's results on the stack, and leaves ``_renewed``'s there."""
    names = {name: output.new_var(name) for name in _renewed.__code__.co_varnames}
    code = _Codegen(output.root_tx)
    code.store(names["results"])
    code.append_output(code.create_load_const(twins))
    code.store(names["twins"])
    code(output.root_tx.import_source("torch"))
    code.store(names["core"])
    code.extend_output(_bytecode_of(_renewed, varname_map=names))
    return [*code.get_instructions(), code.create_delete(names["results"])]
