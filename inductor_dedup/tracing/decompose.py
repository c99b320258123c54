"""Speeds up the post-grad pass that turns each functional launch back into a mutating one.

Stock traces a replacement twice for every call site. Where nothing has to be cloned first,
which is the usual case, the replacement is the launch itself.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..context import Context
from ..support.patching import Patches, Stock, find
from . import fake_clones

if TYPE_CHECKING:
    from torch._inductor.pattern_matcher import Match
    from torch.fx import Node


_HOPS = "torch._higher_order_ops.triton_kernel_wrap"
_MATCHER = "torch._inductor.pattern_matcher"
_ABOUT_CLONES = ("tensors_to_clone", "tensor_bases")


def _launch_only(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name not in _ABOUT_CLONES}


def attach(context: Context, patches: Patches) -> None:
    """The ``decompose`` stage: replace launches that clone nothing without tracing them."""
    enabled = context.enabled
    catch_faults = context.fault_catcher("decompose")
    fake_clones.allocate_directly(patches, enabled, catch_faults)
    functional = find(f"{_HOPS}:triton_kernel_wrapper_functional")
    mutation = find(f"{_HOPS}:triton_kernel_wrapper_mutation")
    transfer_meta = find(f"{_MATCHER}:_transfer_meta", "new_meta", "old_node", "pass_name")

    def is_simple(match: Match, replacement: object) -> bool:
        node = match.nodes[0]
        if len(match.nodes) != 1 or node.target is not functional or not enabled():
            return False
        if getattr(replacement, "__module__", None) != "torch._inductor.fx_passes.post_grad":
            return False  # someone else's pass
        # Stock keeps one eager layout per input node, so a tensor passed twice is left to it.
        inputs = [
            v
            for v in node.kwargs["kwargs"].values()
            if hasattr(getattr(v, "meta", {}).get("val"), "stride")
        ]
        return (
            not node.kwargs["tensors_to_clone"]
            and not node.users
            and "eager_input_vals" in node.meta
            and len(set(inputs)) == len(inputs)
        )

    def rewrite(node: Node) -> list[Any]:
        args, kwargs = node.meta["eager_input_vals"]
        meta = {"eager_input_vals": (args, _launch_only(kwargs)), "val": None}
        transfer_meta(meta, node, "replace_by_example")
        with node.graph.inserting_before(node):
            launch = node.graph.call_function(mutation, (), _launch_only(node.kwargs))
        launch.meta.update(meta)
        node.graph.erase_node(node)
        return [launch]

    def replace(
        original: Stock, match: Match, replacement_fn: object, *args: Any, **kwargs: Any
    ) -> Any:
        with catch_faults():
            if is_simple(match, replacement_fn):
                return rewrite(match.nodes[0])
        return original(match, replacement_fn, *args, **kwargs)

    patches.wrap(f"{_MATCHER}:Match.replace_by_example", replace, "self", "replacement_fn")
