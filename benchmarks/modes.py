"""The ways in which a workload can be compiled, and what each is compared with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from inductor_dedup.stages import STAGES


@dataclass(frozen=True)
class Mode:
    install: dict[str, Any] | None = None  # arguments of install(); None is stock PyTorch
    baseline: str = "stock"  # the mode that its ratio is taken against
    opaque: bool = False  # user kernels are hidden in custom ops, so the output is not the model's
    regional: bool = False  # compiled layer by layer
    eager: bool = False  # not compiled at all
    cudagraphs: bool = True  # False leaves them out, for a workload that would have them
    caches_from: str | None = None  # starts with a copy of the caches that this mode left
    edited: bool = False  # the model has changed since, so its graphs miss the FX-graph cache
    records_only: bool = False  # of those caches, only the tuning results are kept
    ahead: bool = False  # `inductor-dedup warm` has run on them, before the clock starts
    threads: int = 0  # Triton's own AsyncCompileMode builds each eager tuning's configs in so many


MODES = {
    "stock": Mode(),
    "dedup": Mode({}),
    "floor": Mode(opaque=True),
    "key": Mode({"tuning": "key"}),
    "ungraphed": Mode(cudagraphs=False),
    "ungraphed+dedup": Mode({}, baseline="ungraphed", cudagraphs=False),
    "all-layers": Mode({"layers": "all"}),
    "regional": Mode(regional=True),
    "regional+dedup": Mode({}, baseline="regional", regional=True),
    "eager": Mode(eager=True),
    "eager+dedup": Mode({}, baseline="eager", eager=True),
    "eager+quick": Mode({"search": "quick"}, baseline="eager", eager=True),
    "eager+background": Mode({"search": "background"}, baseline="eager", eager=True),
    "eager+first": Mode({"search": "first"}, baseline="eager", eager=True),
    "eager+records": Mode({}, "eager", eager=True, caches_from="eager+dedup", records_only=True),
    "eager+ahead": Mode(
        {}, "eager", eager=True, caches_from="eager+dedup", records_only=True, ahead=True
    ),
    "eager+threads": Mode(baseline="eager", eager=True, threads=8),
    "warm": Mode(caches_from="stock"),
    "warm+dedup": Mode({}, baseline="warm", caches_from="dedup"),
    "warm+key": Mode({"tuning": "key"}, baseline="warm", caches_from="key"),
    "edited": Mode(caches_from="stock", edited=True),
    "edited+dedup": Mode({}, baseline="edited", caches_from="dedup", edited=True),
    "records": Mode(caches_from="stock", edited=True, records_only=True),
    "records+dedup": Mode({}, "records", caches_from="dedup", edited=True, records_only=True),
    **{f"no-{stage}": Mode({"disable": stage}, baseline="dedup") for stage in STAGES},
}
