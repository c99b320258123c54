"""Runs a test's programs in other processes.

A new Python needs seconds to import Inductor. So a program is forked from a server that has done
those imports and nothing else, unless its test is about a fresh start.
"""

import atexit
import gc
import json
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
PROGRAMS = ROOT / "test" / "programs"
LIMIT_SECONDS = 600
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_READ_AT_IMPORT = ("TORCH", "PYTORCH", "PYTHON", "TRITON_INTERPRET")

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch._inductor.compile_fx", "torch._inductor.codegen.triton"])
# With this variable the server's imports do not start CUDA, so its children can.
_SERVERS_VARIABLES = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}


def collect_garbage_seldom():
    """At Python's default rate, that takes an eighth of the time of a test that compiles."""
    gc.set_threshold(100_000)


def child_environment(extra):
    """Variables for a new process that can import this checkout and its tests."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "test"), os.environ.get("PYTHONPATH", "")])
    inherited = {k: v for k, v in os.environ.items() if k != "TRITON_PTXAS_PATH"}  # torch sets it
    return {**inherited, "PYTHONPATH": path, **extra}


def finish(command, env):
    """Runs a command that must succeed, with this checkout on its path."""
    options = {"capture_output": True, "text": True, "timeout": LIMIT_SECONDS}
    done = subprocess.run(command, env=child_environment(env or {}), **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def command(*arguments, cwd, **env):
    """Runs `inductor-dedup` in a new process, which may fail."""
    arguments = [sys.executable, "-m", "inductor_dedup", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": LIMIT_SECONDS}
    return subprocess.run(arguments, cwd=cwd, env=child_environment(env), **options)


def _as_main(arguments, environment, outputs):
    """In the forked child: becomes what `python *arguments` would be."""
    for descriptor, path in enumerate(outputs, start=1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    os.environ.clear()
    os.environ.update(environment)
    collect_garbage_seldom()
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(arguments[0]))
    try:
        runpy.run_path(arguments[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def _forked(arguments, env):
    environment = child_environment(env)
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        outputs = (stdout.name, stderr.name)
        child = _forks.Process(target=_as_main, args=(arguments, environment, outputs))
        child.start()
        child.join(LIMIT_SECONDS)
        child.kill()
        done = subprocess.CompletedProcess(arguments, child.exitcode, stdout.read(), stderr.read())
    assert done.returncode == 0, done.stderr[-3000:]
    return done


def _start_the_server():
    """It keeps the variables that it starts with. Does nothing if it is running."""
    variables = child_environment(_SERVERS_VARIABLES)
    with mock.patch.dict(os.environ, variables, clear=True):
        multiprocessing.forkserver.ensure_running()


def _needs_a_fresh_start(env):
    changed = (name for name in env if env[name] != os.environ.get(name))
    return any(name.startswith(_READ_AT_IMPORT) and "CACHE_DIR" not in name for name in changed)


def run_scripts(arguments, envs, *, fresh=False):
    """Runs `python *arguments` once with each set of variables, all at once. Each must succeed."""
    arguments = list(map(str, arguments))
    with ThreadPoolExecutor(len(envs)) as threads:
        if fresh or any(map(_needs_a_fresh_start, envs)):
            return list(threads.map(lambda env: finish([sys.executable, *arguments], env), envs))
        _start_the_server()
        return list(threads.map(lambda env: _forked(arguments, env), envs))


def python(code, *, env=None, folder, fresh=False):
    """Runs `code` from a file in another process. With `fresh`, that has imported nothing yet."""
    script = Path(folder, "script.py")
    script.write_text(textwrap.dedent(code))
    return run_scripts([script], [env or {}], fresh=fresh)[0]


def last_line(done):
    """The JSON that a program printed last."""
    return json.loads(done.stdout.splitlines()[-1])


def program(name, *arguments, env=None, fresh=False):
    """Runs one of `programs/` in another process, and returns the JSON on its last line."""
    script = PROGRAMS / f"{name}.py"
    return last_line(run_scripts([script, *arguments], [env or {}], fresh=fresh)[0])
