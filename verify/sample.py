"""Compiles one case in one mode, and measures how far it is from eager float32.

Each sample needs a process of its own: Liger patches transformers for good, and cuDNN remembers
the layouts that it has seen.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import traceback
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import inductor_dedup
from inductor_dedup import testing

from . import models
from .calls import recording_calls
from .cases import Case
from .verdicts import AFTER, MODES, Sample


def measure(case: Case, mode: str, scratch: str) -> Sample:
    """Cold samples share only Triton's cache, whose keys are the binaries' source and options."""
    owner = "default" if mode in AFTER else mode
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(scratch, str(case), f"{owner}.cache")
    os.environ["TRITON_CACHE_DIR"] = os.path.join(scratch, "triton")
    os.environ["LIGER_FUSED_MOE_AUTOTUNE"] = "0"  # or one sample builds 200 binaries
    logging.disable(logging.WARNING)  # stock logs a traceback for each of some of Liger's launches
    warnings.simplefilter("ignore")
    try:
        return _measure(case, mode)
    except Exception:
        raise RuntimeError(traceback.format_exc()) from None  # torch's errors do not pickle


def _measure(case: Case, mode: str) -> Sample:
    device = testing.enable()
    model, batch = models.build(
        case, models.ON_A_GPU if device == "cuda" else models.ON_THE_STAND_IN
    )
    dtype = torch.float32 if case.task == "autocast" else torch.bfloat16
    model = model.to(device, dtype).train(case.task != "infer")
    batch = {name: _cast(tensor.to(device), dtype) for name, tensor in batch.items()}

    exact = copy.deepcopy(model).float()
    exact_batch = {name: _cast(tensor, torch.float32) for name, tensor in batch.items()}
    wanted = _steps(exact, exact, models.batches(case, exact_batch), autocast=False)

    # Inductor pads a matmul if that wins a benchmark, so two runs of stock would differ too.
    torch._inductor.config.force_shape_pad = True
    if (settings := MODES[mode]) is not None:
        inductor_dedup.install(strict=True, progress=False, **settings)
    if case.task == "dynamic":
        for tensor in batch.values():
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
    # Stock miscompiles Liger's loss, so a job is held to the uncompiled model's error.
    run = model if case.task == "job" and settings is None else torch.compile(model)
    with recording_calls() as calls:
        got = _steps(run, model, models.batches(case, batch), autocast=case.task == "autocast")
    # Where eager leaves an unused parameter's gradient at None, a compiled graph gives zeros.
    errors = {name: _distance(got[name], wanted.get(name, 0 * got[name])) for name in got}
    if case.task == "checkpoint":
        # Stock saves a tensor that it wrongly takes a kernel to write, where we recompute it.
        calls = Counter(set(calls))
    elif case.task == "job":
        calls = Counter()
    report = inductor_dedup.report().to_dict()
    frames = report.get("frames", ())
    return Sample(
        errors,
        calls,
        pieces=report["layers"].get("found", 0),
        uncompiled=sum(bool(frame["uncompiled_because"]) for frame in frames),
        hits=torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"],
        foreseen=report["avoided"].get("failing_traces", 0),
        reused=sum(frame.get("reused", 0) + frame.get("verified", 0) for frame in frames),
        uncacheable=torch._dynamo.utils.counters["inductor"]["fxgraph_cache_bypass"],
        stale=tuple(_why(frame) for frame in frames if frame.get("stale_because")),
        retraced=tuple(
            _why(frame)
            for frame in frames
            if mode in ("reuse", "verify") and frame["compiles"] > frame["verified"]
        ),
    )


def _why(frame: dict[str, Any]) -> str:
    """Names a frame, and what kept a stored trace from serving it rightly."""
    reasons = (frame[f"{each}_because"] for each in ("stale", "not_stored", "traced"))
    return f"{frame['name']} at {frame['location']}: {next(filter(None, reasons), 'traced')}"


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() else tensor


def _steps(
    run: Callable[..., Any], model: nn.Module, batches: list[models.Batch], *, autocast: bool
) -> dict[str, Tensor]:
    """What `_step` gives for each batch. The names of later ones say which."""
    found = {}
    for index, batch in enumerate(batches):
        model.zero_grad()
        tensors = _step(run, model, batch, autocast=autocast)
        found |= {f"{name}, step {index + 1}" if index else name: t for name, t in tensors.items()}
    return found


def _step(
    run: Callable[..., Any], model: nn.Module, batch: models.Batch, *, autocast: bool
) -> dict[str, Tensor]:
    """The output and, in training, the gradient of every parameter that gets one."""
    device = next(model.parameters()).device
    precision = (
        torch.autocast(device.type, torch.bfloat16) if autocast else contextlib.nullcontext()
    )
    with torch.set_grad_enabled(model.training), precision:
        output = run(**batch)
    output = (output if isinstance(output, Tensor) else output[0]).float()
    if model.training:
        # A loss such as the mean square would give almost no gradient behind a final norm.
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        (output * direction.to(device)).mean().backward()
    gradients = {name: each.grad for name, each in model.named_parameters()}
    given = {name: gradient.float() for name, gradient in gradients.items() if gradient is not None}
    return {"(output)" if output.dim() else "(loss)": output.detach(), **given}


def _distance(got: Tensor, wanted: Tensor) -> float:
    """The norm of the difference, as a share of the right value's."""
    return float((got - wanted).double().norm() / wanted.double().norm().clamp_min(1e-30))
