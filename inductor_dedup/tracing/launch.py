"""One ``kernel[grid](...)`` as tracing meets it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..support.patching import find
from .declarations import jit_function

if TYPE_CHECKING:
    from torch._dynamo.variables import VariableTracker


_tracing = find("torch._dynamo.symbolic_convert:tls")


def translator_at_work() -> Any:
    """Dynamo's innermost one, for a launch in the body of an op. None once the frame is traced."""
    root = getattr(_tracing, "current_tx", None)
    return None if root is None or root.output.should_exit else root.output.current_tx


def fake_value(variable: VariableTracker) -> Any:
    """The fake tensor or number that Dynamo holds for one of its graph's variables."""
    return variable.as_proxy().node.meta.get("example_value")


@dataclass(frozen=True)
class TracedLaunch:
    """Under Dynamo the arguments are its variables. In the body of an op they are values."""

    tracer: Any  # torch's TritonHOPifier
    variable: Any  # the kernel with its grid
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tx: Any  # Dynamo's translator, or None in the body of an op

    @property
    def kernel(self) -> Any:
        return self.variable.kernel

    def constant(self, argument: VariableTracker, otherwise: object = None) -> Any:
        """The Python value of one of the arguments, if it has one while tracing."""
        if self.tx is None:
            return argument
        return argument.as_python_constant() if argument.is_python_constant() else otherwise

    def constants(self, *, of_constexprs: bool) -> dict[str, Any]:
        """What the launch gives its constexpr parameters, or its others. None if no constant."""
        function = jit_function(self.kernel)
        names = {p.name for p in function.params if p.is_constexpr == of_constexprs}
        given = {**dict(zip(function.arg_names, self.args, strict=False)), **self.kwargs}
        return {name: self.constant(value) for name, value in given.items() if name in names}

    def constexpr_values(self) -> Iterator[Any]:
        """What the launch and the kernel's configs give its constexpr parameters."""
        yield from self.constants(of_constexprs=True).values()
        for config in getattr(self.kernel, "configs", ()):
            yield from config.kwargs.values()
