"""Tries one stored trace on a live frame."""

from __future__ import annotations

import importlib
import pickle
from dataclasses import dataclass
from typing import Any

from ..support.patching import find
from . import bytecode, graphs, guards
from .calls import Call
from .codes import Codes
from .keeping import Before
from .pickling import Loader
from .reads import Reader
from .reasons import ChangedError
from .stored import Compiled, Envelope, Learner, Outcome, Questions, Skipped

_TYPES = "torch._dynamo.types"
_Result = find(f"{_TYPES}:ConvertFrameReturn")
_Strategy = find(f"{_TYPES}:FrameExecStrategy")
_Action = find(f"{_TYPES}:FrameAction")
_GuardedCode = find(f"{_TYPES}:GuardedCode")
_set_strategy = find("torch._dynamo.eval_frame:set_code_exec_strategy")
_as_result = find(f"{_TYPES}:wrap_guarded_code")


@dataclass
class Match:
    """A stored trace whose every question the frame has answered alike."""

    call: Call
    reader: Reader
    added: list[str]
    outcome: Outcome
    condition: str | None

    @classmethod
    def of(cls, content: bytes, call: Call, codes: Codes, before: Before) -> Match:
        """Raises ``ChangedError``."""
        envelope: Envelope = pickle.loads(content)
        for part in {**before.surroundings, **envelope.surroundings}:
            if before.surroundings.get(part) != envelope.surroundings.get(part):
                raise ChangedError(f"{part} has changed")
        made_up = list(map(bytecode.renamed, envelope.made_up))
        loader = Loader(envelope.content, made_up)
        questions: Questions = loader.load()
        reader = Reader(call, codes, questions.names, questions.added)
        for read, answer in zip(questions.reads, questions.answers, strict=True):
            if reader.answer(read) != answer:
                title = bytecode.neutraliser(made_up)(read.title(reader))
                raise ChangedError(f"{title} has changed")
        loader.objects = reader.portraits.objects
        outcome: Outcome = loader.load()
        if isinstance(outcome.result, Compiled):
            outcome.result.guards.check_sizes(reader.value_at)
        elif outcome.result.history != before.history:
            raise ChangedError("its earlier calls were different")
        added = [name for name in made_up if name in questions.added]
        return cls(call, reader, added, outcome, envelope.condition)

    def check(self) -> None:
        """Raise ``ChangedError`` unless its guards pass. It leaves nothing in place."""
        if isinstance(self.outcome.result, Compiled):
            with bytecode.installing(self.call.globals) as installer:
                self._guard(self.outcome.result, installer)

    def use(self, learner: Learner | None) -> Any:
        """What Dynamo's compile would have returned. Raises ``ChangedError``."""
        made = self.outcome.result
        result = _skipping(made) if isinstance(made, Skipped) else self._running(made)
        self.reader.note_sizes()
        for code, actions in self.outcome.others:
            _set_strategy(code, _Strategy(*map(_Action, actions)))
        graphs.fill_table(self.outcome.kernels, self.outcome.launches)
        if self.outcome.picks_attention:
            graphs.pick_an_attention_kernel()
        if learner and self.outcome.lesson:
            learner.learn(self.outcome.lesson)
        return result

    def _guard(self, made: Compiled, installer: bytecode.Installer) -> Any:
        for name in self.added:
            installer.install(name, self.reader.globals[name])
        for alias, module in made.guards.imports.items():
            if alias not in self.added:  # Dynamo shares these between frames, and leaves them
                self.call.globals[alias] = importlib.import_module(module)
        for name, value in made.installed.items():
            if not isinstance(value, bytecode.CompiledGraph):
                installer.install(name, value)
        manager = made.guards.build(self.call)
        neutral = bytecode.neutraliser([*self.added, *made.installed])
        if guards.text_of(manager, neutral) != self.outcome.summary["guards"]:
            raise ChangedError("a value that it guards has changed")
        if not manager.check(self.call.locals):
            raise ChangedError("its guards do not pass")
        return manager

    def _running(self, made: Compiled) -> Any:
        call = self.call
        code = made.code.replace(co_filename=call.code.co_filename)
        with bytecode.installing(call.globals) as installer:
            manager = self._guard(made, installer)
            for name, value in made.installed.items():
                if made.key and isinstance(value, bytecode.CompiledGraph):
                    installer.install(name, graphs.load(made.key, self.condition, call.backend))
            installer.hand_over(code, call.code)
        number = call.arguments["compile_id"]
        return _as_result(_GuardedCode(code, manager, number, f"Torch-Compiled Region: {number}"))


def _skipping(made: Skipped) -> Any:
    strategy = _Strategy(*map(_Action, made.actions))
    return _Result(frame_exec_strategy=strategy, apply_to_code=made.applies_to_code)


def result_behind(error: Any) -> Any:
    """What Dynamo makes of a failure that is no error."""
    strategy = getattr(error, "frame_exec_strategy", None)
    return _Result() if strategy is None else _Result(frame_exec_strategy=strategy)
