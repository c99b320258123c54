"""Makes a trace that can be stored, from what Dynamo has just done with a frame."""

from __future__ import annotations

import builtins
import pickle
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from . import bytecode, guards
from .calls import Call
from .codes import Codes, hashed
from .graphs import Graph, TableSize, attention_order
from .pickling import Writer
from .portraits import Portraits
from .privacy import Privacy
from .questioning import Questioning
from .reasons import CannotKeepError
from .recording import Recording
from .stored import Actions, Compiled, Envelope, Learner, Outcome, Skipped


@dataclass
class Kept:
    """A trace that lacks only its graph's place in the cache."""

    name: str  # equal for traces that would serve the same frames
    summary: dict[str, str | None]
    surroundings: dict[str, str]
    made_up: list[str]
    content: bytes
    graph: Graph | None

    def as_bytes(self) -> bytes:
        condition = self.graph.condition if self.graph else None
        return pickle.dumps(Envelope(self.surroundings, self.made_up, self.content, condition))


class Before(NamedTuple):
    """How things were when the frame's compile began."""

    surroundings: dict[str, str]
    history: str
    table: TableSize
    attention_order: list[int]


def history(call: Call, learner: Learner | None) -> str:
    """What came before this call, and may be why it is left uncompiled."""
    return hashed((call.count_of_graphs, learner and learner.knowledge()))


def _actions(strategy: Any) -> Actions:
    return int(strategy.cur_action), int(strategy.recursive_action)


def _marked(recording: Recording, portraits: Portraits) -> list[tuple[CodeType, Actions]]:
    """The program's frames that tracing has told Dynamo to skip, and those that it has written."""
    stand_ins = (bytecode.stand_in_for(*each) for each in recording.installed.items())
    written = {id(each.code if isinstance(each, bytecode.Resume) else each) for each in stand_ins}
    return [
        (code, _actions(strategy))
        for code, strategy in recording.strategies
        if id(code) in written or portraits.number_of(code) is not None
    ]


def _compiled(result: Any, recording: Recording, asked: Questioning, loaded: set[str]) -> Compiled:
    code = result.guarded_code.code
    if recording.guards is None:
        raise CannotKeepError("its guards were not seen")
    needed = {*code.co_names, *recording.guards.globals}
    installed = {
        name: bytecode.stand_in_for(name, value)
        for name, value in recording.installed.items()
        if name in needed
    }
    known = (installed, recording.guards.imports, asked.code_names, vars(builtins))
    for name in sorted(loaded.difference(*known) | (loaded & asked.assumed)):
        raise CannotKeepError(f"its bytecode needs the global {name}, which Dynamo has added")
    bytecode.check_constants(code, asked.reader.portraits)
    if bytecode.CompiledGraph() not in installed.values():
        return Compiled(code, installed, recording.guards, None)
    if obstacle := recording.graphs[-1].obstacle:
        raise CannotKeepError(obstacle)
    return Compiled(code, installed, recording.guards, recording.graphs[-1].keys[0])


def keep(
    call: Call,
    codes: Codes,
    recording: Recording,
    result: Any,
    before: Before,
    lesson: Any,
) -> Kept:
    """Raises ``CannotKeepError``."""
    for reason in recording.refusals:
        raise CannotKeepError(reason)
    asked = Questioning(call, codes, recording)
    loaded = bytecode.globals_loaded_by(result.guarded_code.code) if result.guarded_code else []
    theirs = (name for name in loaded if not name.startswith("__"))
    modules = [name for name in theirs if isinstance(call.globals.get(name), ModuleType)]
    questions = asked.questions(modules)
    graph = None
    made: Skipped | Compiled
    summary: dict[str, str | None] = dict.fromkeys(("graph", "bytecode", "guards", "skipping"))
    if result.guarded_code is None:
        made = Skipped(_actions(result.frame_exec_strategy), result.apply_to_code, before.history)
        summary["skipping"] = hashed(made)
        shapes = None
    else:
        made = _compiled(result, recording, asked, set(loaded) - set(modules))
        graph = recording.graphs[-1] if made.key else None
        manager = result.guarded_code.guard_manager
        summary["graph"] = graph.digest if graph else None
        summary["bytecode"] = bytecode.digest(made.code, made.installed, codes)
        summary["guards"] = guards.text_of(manager, bytecode.neutraliser(made.installed))
        shapes = made.guards.shapes.python_code_parts.exprs
        made.installed = {k: v for k, v in made.installed.items() if k not in questions.added}
    table = recording.graphs[-1].table if recording.graphs else TableSize()
    portraits = asked.reader.portraits
    kernels = [
        None if portraits.number_of(each) is None else each
        for each in before.table.kernels_until(table)
    ]
    writer = Writer(codes, list(recording.installed), Privacy(asked, recording.addresses).vet)
    writer.write(questions)
    writer.portraits = portraits
    launches = table.launches - before.table.launches
    marked = _marked(recording, portraits)
    picks_attention = attention_order() != before.attention_order
    writer.write(Outcome(made, summary, lesson, marked, kernels, launches, picks_attention))
    name = hashed((questions.answers, summary, shapes))
    return Kept(
        name, summary, before.surroundings, list(recording.installed), writer.file.getvalue(), graph
    )
