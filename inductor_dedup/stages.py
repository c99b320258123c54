"""The table of stages: the parts of the plug-in that can be switched off, or fail, one by one."""

from __future__ import annotations

import enum
from typing import NamedTuple


class Moment(enum.Enum):
    """When something is attached under ``run``. ``install()`` waits only for the last."""

    TORCH = "torch is imported"
    DYNAMO = "Dynamo is imported, and with it Inductor's config"
    TRITON = "torch and Triton are imported"
    COMPILER = "the program sets out to trace, to compile or to load a compiled graph"
    VLLM = "vLLM is imported"


class Stage(NamedTuple):
    """One row of the table.

    ``attach(context, patches)`` returns the object that the hooks and the pipeline call, if there
    is one, or False if this torch does the same itself. It is imported only when it is attached,
    so a torch that breaks an import costs one stage.
    """

    name: str
    attach: str
    needs: tuple[str, ...] = ()  # every row that it cannot work without
    changes_output: bool = False  # of Inductor; if so, it is part of torch's cache keys
    public: bool = True  # whether `disable` and the report know it
    moment: Moment = Moment.COMPILER  # before which it is not imported


_TRACED = ("launch_hook",)
_FRAMED = ("frame_hook", "graph_hook")
_DEFINED = ("launch_hook", "define")
TABLE = (  # in the order of attaching
    Stage("own_frames", "tracing.skipping:skip_our_frames", public=False),
    Stage("launch_hook", "hooks:wrap_launches", public=False),
    Stage("frame_hook", "hooks:wrap_frames", public=False),
    Stage("graph_hook", "hooks:wrap_graphs", public=False),
    Stage("costs", "frames.costs:Costs", _FRAMED, public=False),
    Stage("phases", "hooks:time_phases", public=False),
    Stage("spans", "wiring:draw_spans", public=False, moment=Moment.DYNAMO),
    Stage("text_hook", "hooks:wrap_kernel_texts", public=False),
    Stage("analysis_hook", "hooks:wrap_analyses", public=False),
    Stage("donation_hook", "hooks:wrap_donations", public=False),
    Stage("subgraph_hook", "hooks:wrap_subgraphs", public=False),
    Stage("cdiv", "tracing.cdiv:attach"),
    Stage("grids", "tracing.grids:Grids", _TRACED),
    Stage("shapes", "backports.shapes:attach", _TRACED),
    Stage("diagnostics", "backports.diagnostics:attach"),
    Stage("stack", "support.stack:attach", ("frame_hook",)),
    Stage("garbage", "wiring:collect_seldom", moment=Moment.TRITON),
    Stage("aot_key", "caches.aot_key:attach"),
    Stage("decompose", "tracing.decompose:attach"),
    Stage("analyse", "tracing.analyse:AnalysisMemo", ("text_hook", "analysis_hook")),
    Stage("define", "pipeline:Pipeline", _TRACED, changes_output=True),
    Stage("tune", "tuning.tune:Chooser", _DEFINED),
    Stage("compile", "building.compile:CompiledBuilds", _DEFINED),
    Stage("timing", "tuning.timing:attach", moment=Moment.TRITON),
    Stage("eager", "tuning.eager:EagerTuner", moment=Moment.TRITON),
    Stage("views", "mends.views:attach", ("donation_hook", "subgraph_hook"), changes_output=True),
    Stage("names", "mends.names:CompleteDefinitions", (*_DEFINED, "text_hook"), True),
    Stage("scalars", "mends.scalars:attach", (*_DEFINED, "analysis_hook"), True),
    Stage("saved", "mends.saved:attach", ("donation_hook",)),
    Stage("op_keys", "mends.op_keys:OpLaunches"),
    Stage("launches", "mends.launches:attach", _TRACED),
    Stage("hazards", "mends.hazards:attach", _TRACED),
    Stage("layers", "layers:attach", (*_DEFINED, "subgraph_hook"), changes_output=True),
    Stage("loops", "frames.loops:Loops", (*_TRACED, *_FRAMED)),
    Stage("breaks", "frames.breaks:Breaks", (*_TRACED, "frame_hook")),
    Stage("traces", "traces:attach", _FRAMED, public=False),  # it has a setting of its own
)
STAGES = tuple(stage.name for stage in TABLE if stage.public)
TRACE_STAGES = ("cdiv", "grids", "shapes", "aot_key", "decompose")  # `trace`, in `disable`
