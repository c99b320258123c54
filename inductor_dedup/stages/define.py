"""Define once: each distinct kernel is emitted once in a module, and all its sites use it."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Hashable
from typing import Any

from ..errors import UnsupportedTorchError
from ..fingerprint import Binary, Definition, IndescribableError, TuningKey, digest
from ..memo import Memo
from ..seams import (
    added_tunings,
    autotuner,
    declarations,
    definitions,
    fx_workers,
    kernel_text,
    loading,
    reset_arguments,
)
from ..seams.definitions import Draft, Request
from ..seams.loading import Kernel, Loader, Origin
from ..seams.patching import Patches
from ..seams.sites import Site, hardware
from .context import Context

log = logging.getLogger(__name__)


class Define:
    """Also tells the later stages of each new kernel, and follows it until it is loaded."""

    def __init__(self, context: Context, patches: Patches) -> None:
        self._context, self._guard = context, context.guard("define")
        self._rule = context.settings.tuning
        self._defined: Memo[Kernel] = context.memo()  # by whole text, so it cannot mix two up
        declarations.capture(patches, self._guard)
        definitions.intercept(patches, self._define, context.enabled, self._guard)
        reset_arguments.ignore_grid_sizes(patches)
        added_tunings.hide(patches, self._guard)
        fx_workers.keep_kernels_here(patches, context.enabled, self._guard)
        loading.intercept(patches, self._kernel_for, self._load)

    def _define(self, request: Request) -> Any:
        with self._context.ledger.timing("define"):
            return self._answer(request)

    def _answer(self, request: Request) -> Any:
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
        if kernel:
            for notify in self._context.on_defined:
                notify(kernel)
        with loading.emitting(kernel.origin if kernel else None):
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
        # Torch releases differ in how wide they pass a Python float.
        arguments = ((n, "float" if t in ("fp32", "fp64") else t) for n, t in definition.signature)
        signature = (*(arguments if rule == "size" else ()), *definition.options)
        with contextlib.suppress(IndescribableError):
            problem = site.problem(rule)
            return TuningKey(
                rule, definition.source, definition.configs, device, signature, problem
            )
        return None

    def _prepare(self, request: Request, draft: Draft, definition: Definition) -> Kernel:
        """Finish the text of a new definition, and describe it for the later stages."""
        site, device = request.site, hardware(draft.triton_meta)
        if len(definition.configs) > 1:
            text = definition.text[:32]
            if added_tunings.stock_has_tuned(draft.entry_and_source()[1]):
                added_tunings.note_tuned(text)
            draft.text = kernel_text.with_effects(draft.text, text, site.written_positions())
        if tuning := self._tuning_key(site, definition, device):
            draft.text = kernel_text.with_tuning(draft.text, tuning.to_dict())
        entry, source = draft.entry_and_source()
        kernel = Kernel.parse(entry, source)
        assert kernel is not None
        if len(kernel.configs) > 1:
            winner = autotuner.best_config(kernel).winner
            kernel.wanted = [winner] if winner in kernel.configs else kernel.wanted
        kernel.origin = Origin(
            binary=Binary(site.source, entry, definition.signature, (), definition.options, device),
            device=draft.triton_meta["device"].index,
            signature=draft.triton_meta["signature"],
            siblings=request.module.kernels,
        )
        kernel.origin.siblings.append(kernel)
        self._defined.put(source.strip(), kernel)
        self._context.ledger.defined(definition)
        log.debug("defined %s: %s", draft.name, definition.named_fields())
        return kernel

    def _kernel_for(self, entry: str, source: str) -> Kernel | None:
        if kernel := self._defined.get(source.strip()):
            kernel.source = source
            return kernel
        with self._guard():
            if "custom_kernel=True" in source and (kernel := Kernel.parse(entry, source)):
                # Its graph came from a cache.
                return kernel if kernel.tuning or self._context.enabled() else None
        return None

    def _load(self, kernel: Kernel, stock: Loader) -> Any:
        def last(kernel: Kernel, **how: Any) -> Any:
            for notify in self._context.before_stock_loads:
                notify(kernel)
            return stock(kernel, **how)

        load: Loader = last
        for step in reversed(self._context.around_load):
            load = functools.partial(step, load=load)
        return load(kernel)
