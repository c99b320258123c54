"""The stages that are on, as the code that calls them in order sees them.

Only ``installation``, ``hooks`` and ``pipeline`` know this. Every feature gets a plain ``Context``.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .context import Context
from .support.garbage import FewerCollections
from .support.patching import Patches, Wrapper, find_function

if TYPE_CHECKING:  # a stage is imported only when it is attached
    from .building.compile import CompiledBuilds
    from .caches.keys import Keys
    from .frames.breaks import Breaks
    from .frames.costs import Costs
    from .frames.loops import Loops
    from .mends.names import CompleteDefinitions
    from .mends.op_keys import OpLaunches
    from .traces.stage import Traces
    from .tracing.analyse import AnalysisMemo
    from .tracing.grids import Grids
    from .tracing.launch import TracedLaunch
    from .tracing.sites import Site
    from .tuning.eager import EagerTuner
    from .tuning.tune import Chooser


class Attached:
    """What each stage's ``attach`` returned, under the stage's name. None if it is not on."""

    keys: Keys | None = None
    costs: Costs | None = None
    grids: Grids | None = None
    shapes: Callable[[], None] | None = None
    stack: Wrapper | None = None
    analyse: AnalysisMemo | None = None
    tune: Chooser | None = None
    compile: CompiledBuilds | None = None
    eager: EagerTuner | None = None
    views: Callable[[], AbstractContextManager[None]] | None = None
    names: CompleteDefinitions | None = None
    scalars: Callable[[Site], AbstractContextManager[None]] | None = None
    op_keys: OpLaunches | None = None
    launches: Callable[[TracedLaunch], tuple[Any, Any]] | None = None
    hazards: Callable[[TracedLaunch], None] | None = None
    layers: Wrapper | None = None
    loops: Loops | None = None
    breaks: Breaks | None = None
    traces: Traces | None = None


@dataclass
class Wiring(Context):
    """A context that also holds the stages."""

    attached: Attached = field(default_factory=Attached)


def draw_spans(context: Context, patches: Patches) -> None:
    """Have our work show in torch's compile trace. That is Dynamo's, so it waits for Dynamo."""
    context.observer.make_span = find_function("torch._dynamo.utils:chromium_event_timed")


def collect_seldom(context: Context, patches: Patches) -> None:
    """The ``garbage`` stage. It acts in whatever the report counts as part of the cold start."""
    context.observer.around_parts = FewerCollections()
