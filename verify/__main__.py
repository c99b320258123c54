"""Compiles models with stock and with the plug-in, and exits 1 unless they agree.

With no arguments it runs every case. Name others as MODEL/TASK or MODEL/TASK/KERNELS, such as
`qwen2/train/liger` or `timm.resnet18/infer`.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor

# Before torch is imported. Each sample has one core, and is forked from a process without CUDA.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

from .cases import EVERY_CASE, Case
from .sample import measure
from .verdicts import AFTER, MODES, Sample, faults, share_of_stocks_error

LINES_FOR_A_FAILURE = 12
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    ["verify.sample", "transformers.modeling_utils", "torch._inductor.compile_fx"]
)


def _in_new_process(case: Case, mode: str, scratch: str, after: Future[Sample] | None) -> Sample:
    if after:
        after.result()
    with ProcessPoolExecutor(1, _forks) as process:
        return process.submit(measure, case, mode, scratch).result()


def _passes(case: Case, mode: str, samples: dict[str, Future[Sample]]) -> bool:
    """Waits for one mode of a case, and prints its verdict."""
    for name in ("stock", mode):
        if error := samples[name].exception():
            print(f"FAILED  {case} {mode}: the sample for {name} ended in\n{error}", flush=True)
            return False
    stock = samples["stock"].result()
    ours = samples[mode].result()
    found = faults(stock, ours)
    worst = max(ours.errors, key=lambda name: share_of_stocks_error(stock, ours, name))
    print(
        f"{'FAILED' if found else 'ok':8}{case!s:36}{mode:8}{ours.pieces:3} pieces"
        f"{ours.uncompiled:2} uncompiled{ours.foreseen:3} foreseen{ours.hits:3} hits"
        f"{ours.reused:3} reused"
        f"{ours.calls.total():5} calls{len(ours.errors):4} tensors, at worst"
        f" {share_of_stocks_error(stock, ours, worst):.2f} times stock's error"
        f" ({ours.errors[worst]:.3g})",
        flush=True,
    )
    for line in found[:LINES_FOR_A_FAILURE]:
        print(f"    {line}", flush=True)
    if len(found) > LINES_FOR_A_FAILURE:
        print(f"    and {len(found) - LINES_FOR_A_FAILURE} more", flush=True)
    return not found


def main() -> int:
    ours = [mode for mode in MODES if mode != "stock"]
    parser = argparse.ArgumentParser(prog="python dev.py verify", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE")
    parser.add_argument("--mode", choices=ours, help="only this mode, and those that it needs")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    try:
        cases = [Case.parse(text) for text in options.cases] or EVERY_CASE
    except ValueError as error:
        parser.error(str(error))
    modes = [options.mode] if options.mode else ours
    while modes[0] in AFTER:
        modes.insert(0, AFTER[modes[0]])

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        started: dict[Case, dict[str, Future[Sample]]] = {case: {} for case in cases}
        for mode in ("stock", *modes):
            for case, samples in started.items():
                if mode == "restart" and not case.kernels:
                    continue  # its graphs are cached as in stock
                after = samples.get(AFTER[mode], samples["default"]) if mode in AFTER else None
                samples[mode] = pool.submit(_in_new_process, case, mode, scratch, after)
        passed = [
            _passes(case, mode, samples)
            for case, samples in started.items()
            for mode in modes
            if mode in samples
        ]
    print(f"{passed.count(True)} passed, {passed.count(False)} failed")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
