"""Attaches the stages to torch, and takes them off again."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable

from .caches import vllm_keys
from .context import Context
from .errors import SettingsError, UnsupportedTorchError
from .reporting.ledger import Ledger
from .reporting.reports import Report
from .settings import Settings
from .stages import STAGES, TABLE
from .support import inductor_config
from .support.faults import Faults
from .support.patching import Patches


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
        self.context: Context | None = None  # None if no stage could attach
        try:
            self._attach()
        except BaseException:
            self.remove()
            raise

    def reconfigure(self, settings: Settings) -> None:
        """Attach the stages afresh. If that raises, the old settings are back in force."""
        before, self.settings = self.settings, settings
        self._patches.close()
        try:
            self._attach()
        except BaseException:
            self._patches.close()
            self.settings = before
            self._attach(quietly=True)
            raise

    @property
    def is_stale(self) -> bool:
        """Whether there is now more to attach to."""
        return self._saw_vllm != vllm_keys.is_imported()

    def remove(self) -> None:
        self._patches.close()
        self._flag.close()

    def report(self, *, clear: bool = False) -> Report:
        flag = self._enabled is not None and self._enabled()
        states = {n: s if flag or s == "stock" else "off" for n, s in self._states.items()}
        return self._ledger.report(states, clear=clear)

    def _attach(self, *, quietly: bool = False) -> None:
        self._saw_vllm = vllm_keys.is_imported()
        wanted = [s for s in TABLE if not {s.name, *s.needs} & self.settings.disable]
        public = [stage for stage in wanted if stage.public]
        self._states = {**dict.fromkeys(STAGES, "off"), **{s.name: "stock" for s in public}}
        warned = STAGES if quietly else ()
        faults = Faults(self._ledger, strict=self.settings.strict, already_warned=warned)
        with inductor_config.leaving_cuda_alone():
            try:
                self.context = context = self._attach_basics(faults)
            except SettingsError:
                raise
            except Exception as error:
                self._patches.close()
                faults.fall_back([stage.name for stage in public], _unsupported(error))
                return
            for stage in (stage for stage in wanted if set(stage.needs) <= context.active):
                try:
                    state = self._attach_stage(stage.name, stage.attach, context)
                except Exception as error:
                    lost = [s.name for s in public if stage.name in (s.name, *s.needs)]
                    faults.fall_back(lost or [stage.name], _unsupported(error))
                else:
                    self._states.update({stage.name: state} if stage.public else {})

    def _attach_stage(self, name: str, path: str, context: Context) -> str:
        with Patches() as patches:  # which an error undoes
            made = pkgutil.resolve_name(f"{__package__}.{path}")(context, patches)
            if made is False:
                return "needless"
            self._patches.push(patches.pop_all())
        setattr(context.attached, name, made)
        context.active.add(name)
        return "on"

    def _attach_basics(self, faults: Faults) -> Context:
        """What no stage is safe without: the flag, the cache keys and the clearing of memos."""
        # The flag comes first, so that programs which set it also run where there is no Triton.
        self._enabled = self._enabled or inductor_config.add_flag(self._flag, self.settings.enabled)
        from . import hooks
        from .caches import directories, keys
        from .reporting.observer import Observer

        context = Context(self.settings, self._ledger, faults, self._enabled)
        context.attached.report = Observer(context, self.report)
        inductor_config.on_reset(self._patches, context.clear_memos)
        keys.attach(context, self._patches)
        hooks.wrap_compiles(context, self._patches, directories.attach(context, self._patches))
        return context
