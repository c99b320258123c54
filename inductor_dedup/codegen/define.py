"""The ``define`` stage: a module has each distinct kernel once, and all of its sites use that."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from ..context import Context
from ..errors import UnsupportedTorchError
from ..fingerprint import IndescribableError
from ..support import machine
from ..support.memo import Memo
from ..tracing.sites import Site
from ..values import text_edits
from ..values.identities import Binary, Definition, TuningKey, digest
from ..values.kernel_text import BuildTarget, KernelText
from .wrapper_calls import DefineCall, Draft

log = logging.getLogger(__name__)

Emitting = Callable[[KernelText | None], AbstractContextManager[None]]
"""Is given a new kernel, or None for one that a fault has left to stock."""


class Definer:
    """The define step of the pipeline."""

    def __init__(
        self,
        context: Context,
        usable_name: Callable[[str], str],
        note_stocks_text: Callable[[str, str], None],
    ) -> None:
        """``note_stocks_text`` is given a tuned kernel's digest and source, before we edit it."""
        self._context = context
        self._usable_name = usable_name
        self._note_stocks_text = note_stocks_text
        self._catch_faults = context.fault_catcher("define")
        self._rule = context.settings.tuning
        self._defined: Memo[KernelText] = context.memo()  # by whole text, so it mixes none up

    def define(self, call: DefineCall, emitting: Emitting) -> Any:
        """Point a call site at an equal definition in its module, or else emit a new one.

        Each new definition is emitted inside the ``with`` block that ``emitting`` gives for it.
        """
        # After a fault we merge only what stock would, but still keep the names apart.
        our_key = None
        with self._catch_faults():
            site = call.site
            our_key = (site.source, site.configs, site.epilogue, site.tuned_for(self._rule))
            self._count_site(call)
        try:
            draft = call.write(our_key)
        except UnsupportedTorchError as error:
            self._context.faults.fall_back(["define"], error)
            return call.stock()
        if draft is None:
            return call.use(None)
        if (name := self._usable_name(draft.name)) != draft.name:
            draft.rename(name)

        identity: Hashable = object()
        kernel = None
        if our_key is not None:
            with self._catch_faults():
                definition = self._identify(call.site, draft)
                if definition in call.module.definitions:
                    self._context.ledger.avoid("definitions")
                    return call.use(call.module.definitions[definition])
                kernel = self._prepare(call, draft, definition)
                identity = definition
        with emitting(kernel):
            call.emit(draft, identity)
        return call.use(draft)

    def _count_site(self, call: DefineCall) -> None:
        ledger = self._context.ledger
        source = call.site.source
        seen = call.module.sources
        if not seen:
            ledger.graph(from_cache=False)
        if source not in seen:
            seen.add(source)
            ledger.count(source, "graphs")
        ledger.count(source, "call_sites")

    def _identify(self, site: Site, draft: Draft) -> Definition:
        text_edits.check(draft.text, draft.name)
        return Definition(
            source=site.source,
            signature=site.signature(draft.triton_meta),
            configs=site.configs,
            options=site.options(draft.triton_meta),
            launch=site.launch(draft.triton_meta),
            tuned_for=site.tuned_for(self._rule),
            text=digest(text_edits.renamed(draft.text, draft.name, "")),
        )

    def _tuning_key(self, site: Site, definition: Definition, device: str) -> TuningKey | None:
        if len(definition.configs) < 2 or definition.source.unique_because:
            return None
        rule = "size" if site.declaration.key is None else self._rule
        # Torch releases differ in how wide they pass a Python float.
        arguments = ((n, "float" if t in ("fp32", "fp64") else t) for n, t in definition.signature)
        signature = (*(arguments if rule == "size" else ()), *definition.options)
        with contextlib.suppress(IndescribableError):
            problem = site.problem(rule)
            return TuningKey(
                rule, definition.source, definition.configs, device, signature, problem
            )
        return None

    def _prepare(self, call: DefineCall, draft: Draft, definition: Definition) -> KernelText:
        """Finish the text of a new definition, and describe it for the later steps."""
        site = call.site
        device = machine.gpu_kind(draft.triton_meta["device"].index)
        if len(definition.configs) > 1:
            text = definition.text[:32]
            self._note_stocks_text(text, draft.entry_and_source()[1])
            draft.text = text_edits.with_effects(draft.text, text, site.written_positions())
        if tuning := self._tuning_key(site, definition, device):
            draft.text = text_edits.with_tuning(draft.text, tuning.to_dict())
        entry, source = draft.entry_and_source()
        binary = Binary(site.source, entry, definition.signature, (), definition.options, device)
        target = BuildTarget(
            binary, draft.triton_meta["device"].index, draft.triton_meta["signature"]
        )
        kernel = KernelText.parse(entry, source, target)
        assert kernel is not None
        self._defined.put(source.strip(), kernel)
        self._context.ledger.defined(definition, site.declaration.key)
        log.debug("defined %s: %s", draft.name, definition.named_fields())
        return kernel

    def recognise(self, entry: str, source: str) -> KernelText | None:
        """The user kernel that a text being loaded stands for, or None to leave it to stock."""
        if kernel := self._defined.get(source.strip()):
            return replace(kernel, source=source)
        with self._catch_faults():
            if "custom_kernel=True" in source and (kernel := KernelText.parse(entry, source)):
                # Its graph came from a cache.
                return kernel if kernel.tuning_key or self._context.enabled() else None
        return None
