"""Progress on standard error, read from a real terminal and from a pipe."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import sys
import termios
import threading
import time

import pytest
from cases import ramp
from support import autotuned, copy_of_scale, run_eagerly, run_sizes

import inductor_dedup
from inductor_dedup.reporting import progress


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)


def shown(work, *, terminal=False):
    reader, writer = pty.openpty() if terminal else os.pipe()
    if terminal:
        fcntl.ioctl(writer, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    chunks = []

    def read():
        with contextlib.suppress(OSError):  # how a terminal ends
            chunks.extend(iter(lambda: os.read(reader, 4096), b""))

    (thread := threading.Thread(target=read)).start()
    with open(writer, "w", encoding="utf-8") as stream, contextlib.redirect_stderr(stream):
        work()
    thread.join()
    os.close(reader)
    return b"".join(chunks).decode()


@pytest.fixture(params=["eager", "compiled"])
def work(request, device, no_cubins):
    kernel = autotuned(function=copy_of_scale())
    if request.param == "eager":
        return lambda: run_eagerly(kernel, ramp(100, device))
    return lambda: run_sizes(device, 100, kernel=kernel)


def test_a_terminal_gets_a_bar(work, installed, at_once):
    text = shown(work, terminal=True)
    assert re.search(r"\rinductor_dedup: tuning scale: 3/3 configs \|█+\| \d+ s so far", text)
    assert "scale: 2/3" in text and "\n" not in text


def test_a_log_gets_plain_lines(work, installed, at_once):
    lines = shown(work).splitlines()
    form = r"inductor_dedup: (building|tuning) scale: (\d)/3 configs, \d+ s so far"
    steps = {"".join(re.fullmatch(form, line).groups()) for line in lines}
    assert steps >= {"tuning0", "tuning1", "tuning2", "tuning3"}


def test_lines_are_occasional(work, installed, at_once, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", 3600)
    assert len(shown(work).splitlines()) == 1


@pytest.mark.parametrize("why", ["short", "setting", "rank"])
def test_silence(why, device, no_cubins, at_once, monkeypatch):
    if why == "short":
        monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    else:
        monkeypatch.setenv(*{"setting": ("INDUCTOR_DEDUP_PROGRESS", "Off")}.get(why, ("RANK", "1")))
    inductor_dedup.install(strict=True)
    assert shown(lambda: run_eagerly(autotuned(function=copy_of_scale()), ramp(100, device))) == ""


def test_the_programs_own_time_is_not_counted(device, no_cubins, installed, at_once, monkeypatch):
    clock, pauses = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * len(pauses))
    monkeypatch.setattr(progress, "_PAUSE_SECONDS", 7200)

    def work():
        for size in (100, 200):
            run_eagerly(autotuned(function=copy_of_scale()), ramp(size, device))
            pauses.append(None)

    assert max(map(int, re.findall(r"(\d+) s so far", shown(work)))) < 3600


def test_a_full_log_does_not_end_the_program(device, installed, at_once, monkeypatch):
    with contextlib.suppress(OSError), open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stderr", full)
        seen = run_eagerly(autotuned(), ramp(100, device))
    assert len(seen.benchmarks) == 3
