"""Helpers that several test files use."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl
from cases import STATIC, blocks, launch, launch_tuned, module, ramp, scale
from processes import ROOT, child_environment
from torch._inductor.utils import clear_caches

from inductor_dedup import testing
from inductor_dedup.building import builder

TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])
FLAG = "dedup_user_triton_kernels"


def outcome(fn, args):
    """The result of `fn`, and the gradients of its sum where inputs ask for them."""
    torch.compiler.cudagraph_mark_step_begin()
    result = fn(*args)
    leaves = [a for a in args if isinstance(a, torch.Tensor) and a.requires_grad]
    return result, torch.autograd.grad(result.sum(), leaves) if leaves else ()


def run_case(case, *, check=True, timing=None, **compile_kwargs):
    """Compiles and runs a case, compares it with its reference, and returns the recording."""
    compiled = torch.compile(case.fn, **{**case.compile_kwargs, **compile_kwargs})
    with testing.record(timing=timing) as seen:
        for args in case.inputs:
            got = outcome(compiled, args)
            if check:
                torch.testing.assert_close(got, outcome(case.reference, args))
    return seen


def restart():
    """Forgets everything in memory, as a new process would. Caches on disk stay."""
    torch.compiler.reset()
    clear_caches()
    torch.fx.operator_schemas._SCHEMA_TO_SIGNATURE_CACHE.clear()


def start_cold():
    """As `restart`, with an empty Inductor cache too."""
    beside = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=beside)
    restart()


def stable(module):
    """Generated code without the parts that differ between two stock compiles."""
    module = re.sub(r"# (AOT ID|kernel path): .*", "", module)
    return re.sub(r"(kernel_idx|constant_args_idx): \d+", r"\1", module)


BY_SIZE = triton.autotune(blocks(16, 32, 64), key=["n"])(scale)
BY_NOTHING = triton.autotune(blocks(16, 32, 64), key=[])(scale)


def prefer(block):
    return lambda kernel, config: 1.0 if config.get("BLOCK") == block else 2.0


@triton.jit
def square(a, out, n, K: tl.constexpr):
    """A 64x64 product, whose shared memory grows with `K` and `num_stages`."""
    side, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, n, K):
        inner = start + tl.arange(0, K)
        left = tl.load(a + side[:, None] * n + inner[None, :])
        total = tl.dot(left, tl.load(a + side[None, :] * n + inner[:, None]), total)
    tl.store(out + side[:, None] * 64 + side[None, :], total)


@triton.jit
def negate(x, out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), -tl.load(x + tl.arange(0, BLOCK)))


def run_tuned(kernel, x, *, renumbered=False, block=32, gain=2.0):
    """Compiles a graph. With `renumbered`, the kernel gets another name and so another text."""

    def fn(x):
        if renumbered:
            negate[(1,)](x, x := x.clone(), BLOCK=2)
        return launch_tuned(kernel, x, gain)

    with testing.record(timing=prefer(block)) as seen:
        got = torch.compile(fn, **STATIC)(x)
    torch.testing.assert_close(got[2:], gain * x[2:])
    return seen


def winner(seen):
    return seen.launches[-1].config["BLOCK"]


STORED = """
    STEP = tl.constexpr({step})

    @triton.jit
    def helper(v):
        return v * {factor}

    @triton.jit
    def stored(x, out, n, gain, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + at, helper(tl.load(x + at, mask=at < n)) * gain + STEP, mask=at < n)
"""
FIXTURE = ROOT / "test" / "fixtures" / "format_1"


def run_stored(device, *, block=32, shift=0, step=1.0, factor=2.0, sizes=(16, 32, 64), key=("n",)):
    """A new run of a model. `block` wins any tuning; `shift` edits the model, not the kernel."""
    restart()
    torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
    function = module(STORED.format(step=step, factor=factor)).stored
    kernel = triton.autotune(blocks(*sizes), key=list(key))(function)
    x = ramp(100, device)

    def fn(x):
        return launch_tuned(kernel, x + shift, 0.5)

    with testing.record(timing=lambda _, config: 1.0 + (config.get("BLOCK") != block)) as seen:
        got = torch.compile(fn, **STATIC)(x)
    torch.testing.assert_close(got, (x + shift) * factor * 0.5 + step)
    return seen


def tuned_and_winner(seen):
    return len(seen.benchmarks), seen.launches[-1].config["BLOCK"]


def record_files(root):
    return sorted(root.glob("tunings/*/*.json"))


@contextlib.contextmanager
def rank_holding_the_first_lock(monkeypatch, *, when_refused):
    """Another process takes the first turn that this one asks for, and never ends it."""
    stock, holder = builder.try_lock_build, []
    code = "from inductor_dedup.store.locks import *; import sys; "
    code += "held = try_lock(Path(sys.argv[1]), sys.argv[2], 60); print(); input()"

    def try_lock_build(tree, name, *args):
        if not holder:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            command = [sys.executable, "-c", code, tree.builds, name]
            holder.append(subprocess.Popen(command, env=child_environment({}), **pipes))
            holder[0].stdout.readline()
        if (turn := stock(tree, name, *args)) is None:
            when_refused(holder[0], tree.builds / f"{name}.0.lock")
        return turn

    monkeypatch.setattr(builder, "try_lock_build", try_lock_build)
    try:
        yield
    finally:
        holder[0].kill()
        holder[0].communicate()


def by_kernel(x):
    return launch(scale, x, 2.0)


def model(x):
    return launch_tuned(BY_SIZE, x + 1, 3.0)


FOUR_CONFIGS = triton.autotune(blocks(8, 16, 32, 64), key=["n"])(scale)


def run_sizes(device, *sizes, kernel=FOUR_CONFIGS):
    def fn(*xs):
        return [launch_tuned(kernel, x, 2.0) for x in xs]

    xs = [ramp(n, device) for n in sizes]
    with testing.record() as seen:
        torch.testing.assert_close(torch.compile(fn, **STATIC)(*xs), [2 * x for x in xs])
    return seen


def autotuned(*sizes, function=scale, **declared):
    """A new autotuner, which remembers no winner, as in a new process."""
    return triton.autotune(blocks(*sizes or (16, 32, 64)), **{"key": ["n"], **declared})(function)


def copy_of_scale():
    """A new kernel object, which has no binary in memory."""
    return triton.jit(scale.fn)


def run_eagerly(kernel, x, *, block=32, timing=None, **options):
    """Launches `kernel`, a tuned `scale`, with no `torch.compile`. `block` wins any tuning."""
    with testing.record(timing=timing or prefer(block)) as seen:
        torch.testing.assert_close(launch_tuned(kernel, x, 2.0, **options), 2 * x)
    return seen
