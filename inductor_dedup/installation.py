"""The one place that attaches every stage to torch, and takes them off again."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from .errors import SettingsError, UnsupportedTorchError
from .faults import Faults
from .ledger import Ledger
from .reports import Report
from .seams import config, vllm
from .seams.imports import leaving_cuda_alone
from .seams.patching import Patches
from .settings import STAGES, Settings

if TYPE_CHECKING:
    from .stages.context import Context

# In the order of attaching: where each stage lives, and the stage it cannot work without.
# They are imported here, so that a torch or Triton that breaks an import is a fallback too.
_STAGES = {
    "cdiv": ("trace:cdiv", None),
    "grids": ("trace:grids", None),
    "shapes": ("trace:shapes", None),
    "gc": ("trace:gc", None),
    "aot_key": ("trace:aot_key", None),
    "decompose": ("trace:decompose", None),
    "analyse": ("analyse:Analyse", None),
    "define": ("define:Define", None),
    "tune": ("tune:Tune", "define"),
    "compile": ("compile:Compile", "define"),
}


def _load(path: str) -> Callable[..., object]:
    module, _, name = path.partition(":")
    attach: Callable[..., object] = getattr(
        importlib.import_module(f"{__package__}.stages.{module}"), name
    )
    return attach


def _unsupported(error: Exception) -> Exception:
    if isinstance(error, (UnsupportedTorchError, OSError)):
        return error
    unsupported = UnsupportedTorchError(f"{type(error).__name__}: {error}")
    unsupported.__cause__ = error
    return unsupported


class Installation:
    """The config flag, which outlives a change of settings, and the stages beneath it."""

    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.settings, self._ledger = settings, ledger
        self._flag, self._patches = Patches(), Patches()
        self._enabled: Callable[[], bool] | None = None
        self._states: dict[str, str] = {}
        try:
            self._attach()
        except BaseException:
            self.remove()
            raise

    def reconfigure(self, settings: Settings) -> None:
        """Attach the stages afresh. If that raises, the old settings are back in force."""
        before, self.settings = self.settings, settings
        self._patches.undo()
        try:
            self._attach()
        except BaseException:
            self._patches.undo()
            self.settings = before
            self._attach(quietly=True)
            raise

    @property
    def is_stale(self) -> bool:
        """Whether there is now more to attach to."""
        return self._saw_vllm != vllm.is_imported()

    def remove(self) -> None:
        self._patches.undo()
        self._flag.undo()

    def report(self, *, clear: bool = False) -> Report:
        return self._ledger.report(self._status(), clear=clear)

    def _status(self) -> dict[str, str]:
        """Each stage's state now.

        That is ``on``, ``off`` by a switch, left to ``stock`` by a fault, or ``needless`` because
        this torch does the same itself.
        """
        flag = self._enabled is not None and self._enabled()
        return {
            name: "off" if state != "stock" and not flag else state
            for name, state in self._states.items()
        }

    @leaving_cuda_alone()
    def _attach(self, *, quietly: bool = False) -> None:
        disabled, self._saw_vllm = self.settings.disable, vllm.is_imported()
        wanted = [name for name in STAGES if not {name, _STAGES[name][1]} & disabled]
        self._states = {name: "stock" if name in wanted else "off" for name in STAGES}
        faults = Faults(
            self._ledger, strict=self.settings.strict, already_warned=STAGES if quietly else ()
        )
        try:
            context = self._attach_basics(faults)
        except SettingsError:
            raise
        except Exception as error:
            self._patches.undo()
            faults.fall_back(wanted, _unsupported(error))
            return
        for name in wanted:
            path, needs = _STAGES[name]
            if needs and needs not in context.active:
                continue
            patches = Patches()
            self._patches.on_undo(patches.undo)
            try:
                _load(path)(context, patches)
            except Exception as error:
                patches.undo()
                lost = [other for other in wanted if name in (other, _STAGES[other][1])]
                faults.fall_back(lost, _unsupported(error))
            else:
                context.active.add(name)
                self._states[name] = "on" if len(patches) else "needless"

    def _attach_basics(self, faults: Faults) -> Context:
        """What no stage is safe without: the flag, the cache keys and the clearing of memos."""
        # The flag comes first, so that programs which set it also run where there is no Triton.
        self._enabled = self._enabled or config.add_flag(self._flag, self.settings.enabled)
        from .stages import cache, keys, observe
        from .stages.context import Context

        context = Context(self.settings, self._ledger, faults, self._enabled, self.report)
        config.on_reset(self._patches, context.clear_memos)
        keys.attach(context, self._patches)
        cache.attach(context, self._patches)
        patches = Patches()
        self._patches.on_undo(patches.undo)
        try:
            observe.Observe(context, patches)
        except Exception as error:
            patches.undo()
            faults.fall_back(["report"], _unsupported(error))
        return context
