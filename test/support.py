"""Helpers that several test files use."""

import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import torch
from torch._inductor.utils import clear_caches

from inductor_dedup import testing

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "test" / "programs"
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


def start_cold():
    """As `restart`, with an empty Inductor cache too."""
    beside = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).parent
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=beside)
    restart()


def stable(module):
    """Generated code without the parts that differ between two stock compiles."""
    module = re.sub(r"# (AOT ID|kernel path): .*", "", module)
    return re.sub(r"(kernel_idx|constant_args_idx): \d+", r"\1", module)


def child_environment(extra):
    """Variables for a new process that can import this checkout and its tests."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "test"), os.environ.get("PYTHONPATH", "")])
    inherited = {k: v for k, v in os.environ.items() if k != "TRITON_PTXAS_PATH"}  # torch sets it
    return {**inherited, "PYTHONPATH": path, **extra}


def finish(command, env):
    """Runs a command that must succeed, with this checkout on its path."""
    environment = child_environment(env or {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def python(code, *, env=None, folder):
    """Runs `code` from a file in a new process, and returns what it printed."""
    script = Path(folder, "script.py")
    script.write_text(textwrap.dedent(code))
    return finish([sys.executable, script], env)


def program(name, *arguments, env=None):
    """Runs one of `programs/` in a new process, and returns the JSON on its last line."""
    done = finish([sys.executable, PROGRAMS / f"{name}.py", *map(str, arguments)], env)
    return json.loads(done.stdout.splitlines()[-1])
