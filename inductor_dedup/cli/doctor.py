"""The ``doctor`` command: what the plug-in would do on this machine."""

from __future__ import annotations

import importlib.metadata
import json
import os
import warnings
from argparse import Namespace
from collections import Counter
from pathlib import Path

from .. import __version__, install, report
from ..errors import FallbackWarning
from ..reporting import advice
from ..settings import Settings
from ..store.overlay import writable_tree
from ..store.tree import Tree, inductor_cache_dir
from ..support.patching import exists
from ..support.tables import table

_EAGER = "workers build its configs, and its winners are recorded"
_NO_GPU = "Triton kernels cannot run here, whatever the stages below say"
_LIBRARIES = {
    "liger-kernel": "the kernels that reach Inductor are analysed, defined and built once",
    "fla-core": f"its kernels run outside Inductor: {_EAGER}",
    "gemlite": f"its kernels are inside custom ops: {_EAGER}",
    "torchao": "its kernels get the stages for compiled or for eager launches, as each is launched",
    "vllm": "it loads the plug-in itself; INDUCTOR_DEDUP_WORKERS gives it parallel builds",
    "sglang": "it loads the plug-in itself",
}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _gpus() -> tuple[list[str], str | None]:
    """The name of each GPU that torch sees, and what stands in the way of running kernels."""
    import torch

    if not torch.version.cuda and not torch.version.hip:
        return [], f"this build of torch has no CUDA. {_NO_GPU}"
    if torch.cuda.is_available():
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        return names, "the plug-in has never been run on ROCm" if torch.version.hip else None
    from ..support import machine

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    hidden = "" if visible is None else f", and CUDA_VISIBLE_DEVICES is {visible!r}"
    found = f"it is built for CUDA {torch.version.cuda}; the machine has {machine.gpu_runtime()}"
    return [], f"torch finds no GPU ({found}{hidden}). {_NO_GPU}"


def _workers(settings: Settings) -> dict[str, int]:
    """How many processes would build each kind of kernel. With 0, the program's own does."""
    from ..building.workers import worker_count
    from ..support.inductor_config import compile_threads

    ours = worker_count(settings)
    inductors = compile_threads()
    return {"compiled": inductors if inductors > 1 else ours, "eager": ours}


def doctor(options: Namespace) -> int:
    """Say what the plug-in would do here: GPUs, stages, workers. Exits 1 for a fallback."""
    settings = Settings.resolve(None, cache_dir=options.cache_dir)
    exists("torch._inductor.cudagraph_trees")  # `install` checks it only if it is imported
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        install(strict=False, cache_dir=options.cache_dir)
    state = report()
    root = Tree.in_use(settings.cache_dir).root
    writable = writable_tree(settings.cache_dir).root
    off = "INDUCTOR_DEDUP_DISABLE names it or a stage it needs"
    reasons = {
        "off": off if settings.enabled else "INDUCTOR_DEDUP is off",
        "needless": "it has nothing to do on this torch",
    }
    stages = {
        name: {"state": value, "why": reasons.get(value, state.fallbacks.get(name))}
        for name, value in state.stages.items()
    }
    # Such as the timing of a cold start, which is no stage that a user could switch off.
    others = {n: why for n, why in state.fallbacks.items() if n not in stages and n != "store"}
    stages.update({name: {"state": "stock", "why": why} for name, why in others.items()})
    libraries = {
        name: {"version": version, "what": what}
        for name, what in _LIBRARIES.items()
        if (version := _version(name))
    }
    gpus, gpu_problem = _gpus()
    facts = {
        "inductor_dedup": __version__,
        "torch": _version("torch"),
        "triton": _version("triton"),
        "gpus": ", ".join(f"{count} x {name}" for name, count in Counter(gpus).items()) or None,
        "gpu_problem": gpu_problem,
        "cache": str(root),
        "cache_overlay": str(writable) if writable != root else None,
        "inductor_cache": str(inductor_cache_dir()),
        "triton_cache": os.environ.get("TRITON_CACHE_DIR") or str(Path.home() / ".triton/cache"),
        "cache_problem": state.fallbacks.get("store"),
        "cache_advice": advice.short_lived_cache(root),
    }
    workers = _workers(settings) if "on" in state.stages.values() else {"compiled": 0, "eager": 0}
    if options.json:
        more = {"workers": workers, "libraries": libraries, "stages": stages}
        print(json.dumps({**facts, **more}, indent=2))
    else:
        print("\n".join(f"{name}: {value}" for name, value in facts.items() if value))
        print(
            "workers: {compiled} for compiled kernels, {eager} for eager ones\n".format(**workers)
        )
        if found := [[name, *library.values()] for name, library in libraries.items()]:
            print(table(["library", "version", "what happens"], found), end="\n\n")
        rows = [[name, stage["state"], stage["why"] or ""] for name, stage in stages.items()]
        print(table(["stage", "state", "why"], rows))
    return 1 if state.fallbacks else 0
