"""The ``run`` command: any program, with the plug-in in each of its Python processes."""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from .. import report
from ..errors import SettingsError
from ..reporting import jobs, layout
from ..settings import Settings
from ..store import overlay
from . import cold_work

_STARTUP = Path(__file__).with_name("startup")
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_PR_SET_PDEATHSIG = 1


def _command(words: list[str], *, module: bool) -> list[str]:
    """A script or a module is run by this Python, and anything else as a shell would."""
    if not words:
        raise SettingsError("run needs a program")
    name = words[0]
    if module:
        return [sys.executable, "-m", *words]
    if name.endswith(".py") and os.path.exists(name):
        return [sys.executable, "--", *words]
    if executable := shutil.which(name):
        with open(executable, "rb") as file:
            if file.read(4).startswith((b"#!", b"\x7fELF")):
                return words
    if not os.path.exists(name):
        raise SettingsError(f"there is no script or command {name}")
    return [sys.executable, "--", *words]


class _Witness:
    """An idle child, which dies of any signal that reaches the program without our help.

    A terminal, ``timeout`` and Slurm signal every process of a job. Passing such a signal on would
    deliver it twice, and a second Ctrl-C breaks into the clean-up after the first.
    """

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        def prepare() -> None:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

        self.process = subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, preexec_fn=prepare)

    def also_got(self, number: int) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            died_of = -self.process.wait(0.1)
            self.close()
            self.start()
            return died_of == number
        return False

    def close(self) -> None:
        self.process.communicate()


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Run a command as if it were this process. A negative status is the signal that ended it."""
    numbers = [getattr(signal, name) for name in _PASSED_ON]
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    pending: list[int] = []
    with contextlib.ExitStack() as stack:
        witness = stack.enter_context(contextlib.closing(_Witness()))
        for number in numbers:
            before = signal.signal(number, lambda number, _: pending.append(number))
            stack.callback(signal.signal, number, before)
        program = subprocess.Popen(
            command,
            env=environment,
            close_fds=False,
            preexec_fn=lambda: ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        while True:
            while pending:
                if not witness.also_got(number := pending.pop(0)):
                    program.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return program.wait(0.1)


def _expecting_warm(folder: Path, settings: Settings) -> dict[str, str]:
    """The variables for a run under ``--expect-warm``, which has ``folder`` to itself."""
    variables = {cold_work.VARIABLE: str(cold_work.start(folder))}
    if settings.cache_dir:  # if it is read-only, an earlier run's overlay would hide what it lacks
        variables.update(
            {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), overlay.VARIABLE: ""}
        )
    return variables


def run(options: Namespace) -> int:
    """Run a script, a module or any command with the plug-in, then print the report."""
    settings = Settings.resolve(None, cache_dir=options.cache_dir)
    command = _command(options.program[options.program[:1] == ["--"] :], module=options.module)
    if options.output:
        try:
            options.output.open("a").close()
        except OSError as error:
            raise SettingsError(f"--output cannot be written: {error}") from error
    with tempfile.TemporaryDirectory(
        prefix="inductor-dedup-", ignore_cleanup_errors=True
    ) as folder:
        path = os.pathsep.join(filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")]))
        environment = {**os.environ, "PYTHONPATH": path, jobs.FOLDER_VARIABLE: folder}
        if settings.cache_dir:  # in full, as the program may change its directory
            environment["INDUCTOR_DEDUP_CACHE_DIR"] = str(settings.cache_dir)
        if options.expect_warm:
            environment.update(_expecting_warm(Path(folder), settings))
        status = _wait_for(command, environment)
        data = jobs.merged(Path(folder), empty=report())
        if options.expect_warm:
            data["cold_work"] = cold_work.read(Path(folder), saw_torch=bool(data["stages"]))
    text = layout.as_text(data) if data["stages"] else "The program never imported torch."
    text = json.dumps(data, indent=2) if options.json else text
    try:
        if options.output:
            options.output.write_text(text + "\n", encoding="utf-8")
        else:
            print(text, flush=True)
    except OSError as error:  # the status is still the program's
        print(f"inductor-dedup: the report could not be written: {error}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if work := data.get("cold_work"):
        print(cold_work.as_text(work), file=sys.stderr, flush=True)
        status = status or 1
    if status < 0:  # end as the program did, so that a shell's loop stops at Ctrl-C
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status
