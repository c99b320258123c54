"""Every reason for which a step, a piece or a whole graph is not shared, and what a user can do.

This is the only list of them. Where one is found, ``Reason.X.error()`` is raised.
"""

from __future__ import annotations

import enum
from typing import NamedTuple


class Reason(enum.Enum):
    """Each is a message for the report, and a remedy.

    One without a remedy costs little, or is beyond the user. Only its own step stays unshared.
    """

    # A step stays between the pieces.
    ADDRESSES = "it depends on where a tensor lies in memory", None
    ANNOTATED = "it is annotated, or runs on a stream of its own", None
    CHECKPOINT_POLICY = (
        "its checkpoint has a policy, which is the user's code",
        "Layers under a checkpoint without `context_fn` are shared.",
    )
    COLLECTIVE = "it is a collective", None
    CONTROL_FLOW = "it has a subgraph of its own", None
    DATA_DEPENDENT = (
        "a size depends on the data",
        "Layers are shared if their tensors are padded to a size that the inputs' shapes give.",
    )
    DIFFERS = "its {} differs", None
    FOREIGN_FUNCTION = "it is not one of torch's functions", None
    FUSES_FAR_AWAY = "it may fuse with a node far away", None
    MODE_CHANGE = "the grad mode or autocast changes there", None
    NO_CUDA_GRAPH = "it cannot be captured in a CUDA graph", None
    NOT_PLAIN = (
        "it works on a tensor subclass, or on no plain tensor",
        "Layers are shared where their tensors are plain: strided, real and no subclass.",
    )
    OPAQUE_VALUE = "it works on a {}", None
    RANDOM = "it draws random numbers", None
    SIDE_EFFECTS = "it has side effects", None
    WRITES_OUTSIDE = "it writes a tensor from outside", None

    # A piece is compiled where it stands.
    ALIASED_RESULT = (
        "a result shares memory with an input or with another result",
        "A layer is shared if each of its results is a new tensor; `clone()` makes one.",
    )
    CONSTANT = (
        "it holds a constant tensor",
        "A layer is shared if it takes its constants from buffers, not from `torch.tensor(...)`.",
    )
    GAPS = (
        "a result has gaps in its memory",
        "A layer is shared if its results are dense; `contiguous()` makes them so.",
    )
    OTHER_LAYOUT = (
        "a cut would change the strides that a library is given",
        "Layers are shared if the tensors between them are contiguous, and rows of more than "
        "1,024 elements fill a multiple of 128 bytes.",
    )
    OTHER_MATMUL = "a cut would change whether a matmul does the addition after it", None
    SAVED_TENSOR_HOOKS = (
        "it runs under hooks for saved tensors",
        "Layers are shared outside `saved_tensors_hooks`.",
    )
    TRANSFORMED = "it runs under a torch.func transform", None
    TWO_DEVICES = (
        "it works on more than one device",
        "A layer is shared if all of its tensors are on one device, its scalars too.",
    )
    UNALIGNED = (
        "an input is not aligned",
        "A layer is shared if its tensors and gradients start at a multiple of 16 bytes.",
    )
    WRITES_INPUT = (
        "it writes one of its inputs",
        "A layer is shared if neither of its passes writes a tensor that it was given.",
    )

    # The whole graph is compiled as stock compiles it.
    CHANGES_IN_PLACE = (
        "{} changes what a tensor is, in place",
        "Layers are shared if the graph uses that method's form without the underscore.",
    )
    CONVOLUTION = (
        "it has a convolution, whose layout Inductor chooses by the size of the graph",
        "Layers are shared if convolutions are compiled apart from them, or not at all.",
    )
    CUSTOM_PASS = (
        "a custom pass might match nodes on both sides of a cut",
        "Layers are shared if the pass is a `pre_grad_custom_pass`, which sees the whole graph.",
    )
    FUSES_ACROSS = (
        "Inductor could fuse across each edge of its layers",
        "These layers are shared with layers='all', which may cost a store at each edge.",
    )
    NO_CUT = "no kernel or attention stands at the edges of its layers, as in a checkpoint", None
    NO_GRADIENT = (
        "a result of a layer needs a gradient, and is given none",
        "Layers are shared if results that get no gradient are made under `torch.no_grad()`.",
    )
    SAVES_OTHERS = "a layer saves other tensors for its gradient's layout", None
    SETTING = (
        "{} is set, which acts on the whole graph",
        "Layers are shared while that setting of torch's has its default.",
    )
    TUNES_EARLY = (
        "this torch cannot tune a subgraph's kernels at compile time",
        "Layers are shared from torch 2.10, or without `autotune_at_compile_time`.",
    )
    WATCHES_GRADIENTS = (
        "{} looks at gradients inside the graph",
        "Layers are shared if hooks and backward passes are outside the compiled function.",
    )
    WRITTEN_BEFORE_BACKWARD = (
        "a tensor of a layer is written before its backward pass",
        "Layers are shared if later code writes a copy of their tensors instead.",
    )

    def __init__(self, message: str, remedy: str | None) -> None:
        self.message = message
        self.remedy = remedy

    def refusal(self, detail: object = None) -> Refusal:
        """This reason in one case. ``detail`` fills the gap in its message, if it has one."""
        return Refusal(self, self.message.format(detail))

    def error(self, detail: object = None) -> UnshareableError:
        return UnshareableError(self.refusal(detail))


class Refusal(NamedTuple):
    """A reason, with its message filled in."""

    reason: Reason
    message: str


class UnshareableError(Exception):
    """Part of a graph has to be compiled where it stands."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(refusal.message)
        self.refusal = refusal
