"""Attaches the stages to torch, all at once or as the program imports what they need."""

from __future__ import annotations

import contextlib
import functools
import pkgutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from .caches import directories, vllm_keys
from .errors import SettingsError, UnsupportedTorchError
from .reporting.faults import Faults
from .reporting.ledger import Ledger
from .reporting.observer import Observer
from .reporting.reports import Report
from .settings import Settings
from .stages import STAGES, TABLE, Moment, Stage
from .support import imports, inductor_config
from .support.patching import Patches, Stock
from .wiring import Wiring

_IMPORTS = {  # the import of any one of these modules is the moment
    Moment.DYNAMO: ("torch._dynamo",),
    Moment.TRITON: ("triton",),
    # Inductor compiles a graph with the first, and loads a compiled one with the second.
    Moment.COMPILER: ("torch._inductor.compile_fx", "torch._inductor.async_compile"),
    Moment.VLLM: (vllm_keys.MODULE,),
}
# A trace can come before those imports. One of these calls comes before it, whatever the backend.
_BEFORE_A_TRACE = (
    "torch._dynamo.eval_frame:OptimizeContext.__init__",  # torch.compile, and a strict export
    "torch._higher_order_ops.triton_kernel_wrap:TritonHOPifier.init_variable",  # any traced launch
)


def _unsupported(error: Exception) -> Exception:
    if isinstance(error, (UnsupportedTorchError, OSError)):
        return error
    unsupported = UnsupportedTorchError(f"{type(error).__name__}: {error}")
    unsupported.__cause__ = error
    return unsupported


class Installation:
    """The config flag, which outlives a change of settings, and the stages beneath it.

    A ``lazy`` one imports nothing of torch's until the program sets out to compile. Importing
    Inductor takes seconds, reads variables that the program has yet to set, and sets others.

    Make it, and call the methods that change it, under ``imports.paused()``.
    """

    def __init__(self, settings: Settings, ledger: Ledger, *, lazy: bool = False) -> None:
        self.settings = settings
        self._ledger = ledger
        self._lazy = lazy
        self._flag = inductor_config.Flag(settings.enabled)
        self._flag_patches = Patches()
        self._patches = Patches()
        self._trace_alarms = Patches()  # on `_BEFORE_A_TRACE`, until the compiler's moment
        self._states: dict[str, str] = {}
        self._reached: set[Moment] = set()
        self._using_tree: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext
        self.context: Wiring | None = None  # None if no stage could attach
        try:
            self._flag_patches.callback(
                imports.after_import(inductor_config.MODULE, self._add_flag)
            )
            self._start()
        except BaseException:
            self.remove()
            raise

    def reconfigure(self, settings: Settings) -> None:
        """Have every stage attached with these settings. If that raises, nothing has changed."""
        old_settings = self.settings
        was_lazy = self._lazy
        self.settings = settings
        self._lazy = False
        try:
            if settings != old_settings:
                self._start()
            elif was_lazy:
                self._reach_compiler()
        except BaseException:
            self.settings = old_settings
            self._lazy = was_lazy
            self._start(quietly=True)
            raise

    def remove(self) -> None:
        self._patches.close()
        self._flag_patches.close()

    def report(self, *, clear: bool = False) -> Report:
        flag = self._flag.is_on()
        states = {n: s if flag or s == "stock" else "off" for n, s in self._states.items()}
        return self._ledger.report(states, clear=clear)

    def _start(self, *, quietly: bool = False) -> None:
        """Take off what is attached, and begin afresh with the present settings."""
        self._patches.close()
        self._patches.callback(self._trace_alarms.close)
        self._wanted = [s for s in TABLE if not {s.name, *s.needs} & self.settings.disable]
        waiting = {stage.name: "waiting" for stage in self._wanted if stage.public}
        self._states = {**dict.fromkeys(STAGES, "off"), **waiting}
        self._reached = set()
        warned = STAGES if quietly else ()
        self._faults = Faults(self._ledger, strict=self.settings.strict, already_warned=warned)
        self.context = Wiring(self.settings, self._ledger, self._faults, self._flag.is_on)
        for moment, modules in _IMPORTS.items():
            for module in modules:
                hook = functools.partial(self._imported, moment)
                self._patches.callback(imports.after_import(module, hook))
        if self._lazy:
            self._reach(Moment.TORCH)
        else:
            self._reach_compiler()

    def _imported(self, moment: Moment) -> None:
        if moment in self._reached:
            return
        with self._ledger.part("install"):
            if moment is Moment.COMPILER:
                self._reach_compiler()
            else:
                self._reach(moment)

    def _about_to_compile(self) -> None:
        """Attach what is left: now, or at the end of the import of torch's that is calling."""
        with imports.paused():
            if Moment.COMPILER not in self._reached:
                hook = functools.partial(self._imported, Moment.COMPILER)
                self._patches.callback(imports.after_import("torch", hook))

    def _reach_compiler(self) -> None:
        """A compile needs every moment but vLLM's, whether or not the program has come to it."""
        with inductor_config.leaving_cuda_alone():
            self._add_flag()  # first, so that programs which set it also run without Triton
            has_vllm = imports.is_imported(vllm_keys.MODULE)
            self._reach(*(moment for moment in Moment if has_vllm or moment is not Moment.VLLM))
        self._trace_alarms.close()

    def _add_flag(self) -> None:
        try:
            self._flag.add(self._flag_patches)
        except Exception as error:
            self._give_up(error)

    def _reach(self, *moments: Moment) -> None:
        """Attach what has been waiting for these moments."""
        new = [moment for moment in moments if moment not in self._reached]
        self._reached.update(new)
        if (context := self.context) is None:
            return
        due = [stage for stage in self._wanted if stage.moment in new]
        self._states.update({stage.name: "stock" for stage in due if stage.public})
        try:
            for moment in new:
                self._attach_basics(moment, context)
        except SettingsError:
            raise
        except Exception as error:
            self._give_up(error)
            return
        for stage in due:
            if set(stage.needs) <= context.active:
                self._attach_stage(stage, context)

    def _give_up(self, error: Exception) -> None:
        """Leave everything to stock."""
        if self.context is None:
            return
        self.context = None
        self._patches.close()
        lost = [stage.name for stage in self._wanted if stage.public]
        self._states.update(dict.fromkeys(lost, "stock"))
        self._faults.fall_back(lost, _unsupported(error))

    def _attach_stage(self, stage: Stage, context: Wiring) -> None:
        try:
            with Patches() as patches:  # which an error undoes
                made = pkgutil.resolve_name(f"{__package__}.{stage.attach}")(context, patches)
                if made is not False:
                    self._patches.push(patches.pop_all())
        except Exception as error:
            context.active.discard(stage.name)
            lost = [s.name for s in self._wanted if s.public and stage.name in (s.name, *s.needs)]
            self._faults.fall_back(lost or [stage.name], _unsupported(error))
            return
        if stage.public:
            self._states[stage.name] = "needless" if made is False else "on"
        if made is not False:
            setattr(context.attached, stage.name, made)
            context.active.add(stage.name)

    def _attach_basics(self, moment: Moment, context: Wiring) -> None:
        """What no stage is safe without: the report, the cache keys and the clearing of memos."""
        patches = self._patches
        if moment is Moment.TORCH:
            inductor_config.check_compiler_config()
            context.observer = Observer(
                self.settings,
                self._ledger,
                self._faults,
                context.enabled,
                self.report,
                context.memo(),
            )
            self._using_tree = directories.move_to_tree(context, patches)
        elif moment is Moment.DYNAMO:
            inductor_config.on_reset(patches, context.clear_memos)
            if Moment.COMPILER not in self._reached:
                self._set_trace_alarms()
        elif moment is Moment.TRITON:
            directories.mend_redis(context, patches)
        elif moment is Moment.COMPILER:
            from . import hooks

            hooks.extend_cache_keys(context, patches)
            hooks.wrap_compiles(context, patches, self._using_tree)
        elif moment is Moment.VLLM:
            vllm_keys.extend_keys(patches, functools.partial(self._key_for_a_host, context))

    def _key_for_a_host(self, context: Wiring) -> str | None:
        self._about_to_compile()  # the key names the stages that are on, so they must be attached
        keys = context.attached.keys
        return keys.ours() if keys else None

    def _set_trace_alarms(self) -> None:
        def alarm(original: Stock, /, *args: Any, **kwargs: Any) -> Any:
            self._about_to_compile()
            return original(*args, **kwargs)

        try:
            for path in _BEFORE_A_TRACE:
                self._trace_alarms.wrap(path, alarm)
        except UnsupportedTorchError:  # a trace would come unannounced, so do not wait for one
            self._about_to_compile()
