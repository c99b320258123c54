"""Define once: each distinct kernel is emitted once in a module, and all its sites use it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Hashable
from typing import Any

from ..errors import UnsupportedTorchError
from ..fingerprint import Binary, Definition, IndescribableError, Source, TuningKey, digest
from ..memo import Memo
from ..seams import autotuner, declarations, definitions, kernel_text, loading
from ..seams.definitions import Draft, Request
from ..seams.loading import Kernel, Loader
from ..seams.patching import Patches
from ..seams.sites import Site, hardware
from .context import Context

log = logging.getLogger(__name__)


class Define:
    """Also tells the later stages of each new kernel, and follows it until it is loaded."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._guard = context, context.guard("define")
        self._rule = context.settings.tuning
        self._unloaded: Memo[Kernel] = context.memo()  # by text
        self._sources: Memo[Source] = context.memo()  # by the path of the text
        declarations.capture(patches, self._guard)
        definitions.intercept(patches, self._define, context.enabled, self._guard)
        loading.intercept(patches, lambda source: self._unloaded.pop(source.strip()), self._load)
        autotuner.intercept_tuning(patches, self._count_tuning)

    def _define(self, request: Request) -> Any:
        # After a fault we merge only what stock would, but still keep the names apart.
        our_key = None
        with self._guard():
            request.restore_declaration()
            site = request.site
            our_key = (site.source, site.configs, site.epilogue, site.tuned_for(self._rule))
            self._count_site(request)
        try:
            draft = request.write(our_key)
        except UnsupportedTorchError as error:
            self._context.faults.fall_back(["define"], error)
            return request.stock()
        if draft is None:
            return request.use(None)

        identity: Hashable = object()
        kernel = None
        if our_key is not None:
            with self._guard():
                definition = self._identify(request.site, draft)
                if definition in request.module.definitions:
                    return request.use(request.module.definitions[definition])
                kernel = self._prepare(request, draft, definition)
                identity = definition
        for notify in self._context.on_defined if kernel else ():
            notify(kernel)  # type: ignore[arg-type]
        with loading.emitting(kernel):
            request.emit(draft, identity)
        return request.use(draft)

    def _count_site(self, request: Request) -> None:
        ledger, source, seen = self._context.ledger, request.site.source, request.module.sources
        if not seen:
            ledger.graph(from_cache=False)
        if source not in seen:
            seen.add(source)
            ledger.count(source, "graphs")
        ledger.count(source, "call_sites")

    def _identify(self, site: Site, draft: Draft) -> Definition:
        kernel_text.check(draft.text, draft.name)
        return Definition(
            source=site.source,
            signature=site.signature(draft.triton_meta),
            configs=site.configs,
            options=site.options(draft.triton_meta),
            launch=site.launch(draft.triton_meta),
            tuned_for=site.tuned_for(self._rule),
            text=digest(kernel_text.without_name(draft.text, draft.name)),
        )

    def _tuning_key(self, site: Site, definition: Definition, device: str) -> TuningKey | None:
        if len(definition.configs) < 2 or definition.source.unique_because:
            return None
        rule = "size" if site.declaration.key is None else self._rule
        signature = (*(definition.signature if rule == "size" else ()), *definition.options)
        with contextlib.suppress(IndescribableError):
            problem = site.problem(rule)
            return TuningKey(
                rule, definition.source, definition.configs, device, signature, problem
            )
        return None

    def _prepare(self, request: Request, draft: Draft, definition: Definition) -> Kernel:
        """Finish the text of a new definition, and describe it for the later stages."""
        site, device = request.site, hardware(draft.triton_meta)
        if tuning := self._tuning_key(site, definition, device):
            draft.text = kernel_text.with_tuning(draft.text, draft.name, digest(tuning))
        entry, source = draft.entry_and_source()
        configs = {
            Binary(
                site.source, entry, definition.signature, fields, definition.options, device
            ): config
            for fields, config in zip(site.configs or [()], site.config_dicts or [{}], strict=True)
        }
        record = autotuner.BestConfig(source, site.config_dicts) if len(configs) > 1 else None
        winner = record and record.winner
        kernel = Kernel(
            entry=entry,
            source=source,
            device=draft.triton_meta["device"].index,
            signature=draft.triton_meta["signature"],
            configs=configs,
            tuning=tuning,
            best_config=record,
            wanted=[binary for binary in configs if winner in (None, binary.config)],
            siblings=request.module.kernels,
        )
        kernel.siblings.append(kernel)
        self._unloaded.put(source.strip(), kernel)
        self._sources.put(loading.path_of(source), site.source)
        self._context.ledger.defined(definition)
        log.debug("defined %s: %s", draft.name, definition.named_fields())
        return kernel

    def _load(self, kernel: Kernel, stock: Loader) -> Any:
        load = stock
        for step in reversed(self._context.around_load):
            load = functools.partial(step, load=load)
        return load(kernel)

    def _count_tuning(self, tuning: autotuner.Tuning) -> dict[Any, float]:
        with self._guard():
            if source := self._sources.get(tuning.path):
                self._context.ledger.count(source, "tunings")
        return tuning.benchmark()
