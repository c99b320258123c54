"""`run` runs a program as it would run alone, and reports on every process beneath it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from processes import LOOPBACK, PROGRAMS, child_environment, command
from support import record_files

RUN = [sys.executable, "-m", "inductor_dedup", "run"]
TUNE = """
    from inductor_dedup import testing
    device = testing.enable()
    import cases, support
    def tune(n=100):
        support.run_eagerly(support.autotuned(), cases.ramp(n, device))
"""
LIKE_PYTHON = {
    "file": "import os; os.chdir('/'); print(__file__, __name__, __spec__, sys.path, sys.argv)",
    "pickle_at_exit": """
        import atexit, pickle
        class Checkpoint: pass
        atexit.register(lambda: print(len(pickle.dumps(Checkpoint()))))
    """,
    "pending_pool_jobs": """
        import concurrent.futures, time
        def job(n): time.sleep(0.05); print(n, flush=True)
        if __name__ == "__main__":
            pool = concurrent.futures.ProcessPoolExecutor(1)
            for n in range(4): pool.submit(job, n)
    """,
    "closed_stdout": "with open('log', 'w') as sys.stdout: print('hi')",
    "exception": "raise KeyError('why')",
    "exit_message": "sys.exit('enough')",
    "killed": "import os; os.kill(os.getpid(), 9)",
    "no_torch": "print([name for name in sys.modules if 'dedup' in name or 'torch' in name])",
}


def write(folder, *codes, name="train.py"):
    (folder / name).write_text("\n".join(["import sys", *map(textwrap.dedent, codes)]))


@pytest.mark.parametrize("program", LIKE_PYTHON)
def test_a_script_runs_as_under_python(program, tmp_path):
    write(tmp_path, LIKE_PYTHON[program])
    words = ["train.py", "--json", "-m", "--", "x"]
    options = {"cwd": tmp_path, "env": child_environment({}), "capture_output": True, "text": True}
    alone = subprocess.run([sys.executable, *words], **options)
    ours = command("run", "--output=report", *words, cwd=tmp_path)
    assert (ours.returncode, ours.stdout, ours.stderr) == (
        alone.returncode,
        alone.stdout,
        alone.stderr,
    )
    assert (tmp_path / "report").read_text() == "The program never imported torch.\n"


def test_bad_requests_are_refused_before_the_program_runs(tmp_path):
    write(tmp_path, "open('ran', 'w')")
    done = command("run", "--output=missing/report", "train.py", cwd=tmp_path)
    assert done.returncode == 2 and "--output cannot be written" in done.stderr
    assert not (tmp_path / "ran").exists()
    done = command("run", "missing.py", cwd=tmp_path)
    assert done.returncode == 2 and "no script or command missing.py" in done.stderr
    done = command("run", "-m", "missing", cwd=tmp_path)
    assert done.returncode == 1 and done.stderr.endswith(": No module named missing\n")
    assert "Traceback" not in done.stderr


def test_a_module_that_fails(tmp_path):
    write(tmp_path, "raise KeyError(sys.argv[1])", name="job.py")
    done = command("run", "-m", "job", "why", cwd=tmp_path)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "KeyError: 'why'")


def test_any_command_and_the_users_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    write(tmp_path / "site", "OWN = 'theirs'", name="sitecustomize.py")
    write(tmp_path, "print(sys.modules['sitecustomize'].OWN)")
    line = f"{sys.executable} train.py; exit 5"
    path = f"{child_environment({})['PYTHONPATH']}:{tmp_path / 'site'}"
    done = command("run", "--output=report", "sh", "-c", line, cwd=tmp_path, PYTHONPATH=path)
    assert (done.returncode, done.stdout, done.stderr) == (5, "theirs\n", "")


def start(folder):
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    words = [*RUN, "--json", "--output=report", "train.py"]
    process = subprocess.Popen(words, cwd=folder, env=child_environment({}), **options)
    assert process.stdout.readline() == "ready\n"
    return process


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(send, tmp_path):
    program = """
        import signal, time
        got = []
        signal.signal(signal.SIGTERM, lambda *_: got.append(1))
        print("ready", flush=True)
        while not got: time.sleep(0.01)
        time.sleep(1)
        sys.exit(10 + len(got))
    """
    write(tmp_path, program)
    with start(tmp_path) as process:
        send(process.pid, signal.SIGTERM)
        assert process.wait(60) == 11


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -15)])
def test_the_report_outlives_the_program(number, status, tmp_path):
    """SIGTERM ends Python with no exit handlers, as a crash does."""
    program = """
        import time
        try:
            tune(); print("ready", flush=True); time.sleep(600)
        except KeyboardInterrupt:
            sys.exit(130)
    """
    write(tmp_path, TUNE, program)
    with start(tmp_path) as process:
        os.killpg(process.pid, number)
        assert process.wait(60) == status
    (kernel,) = json.loads((tmp_path / "report").read_text())["kernels"]
    assert (kernel["name"], kernel["tunings"], len(kernel["binaries"])) == ("scale", 1, 3)


def test_torchrun(tmp_path):
    launcher = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]
    if not launcher[0].exists():
        launcher[:1] = [sys.executable, "-m", "torch.distributed.run"]
    program = [*launcher, *LOOPBACK, PROGRAMS / "rank.py", tmp_path]
    done = command("run", "--json", "--output=report", *program, cwd=tmp_path, EAGER="1")
    assert done.returncode == 0, done.stderr
    report = json.loads((tmp_path / "report").read_text())
    ranks = report["processes"]
    assert [(each["rank"], each["kernels"][0]["tunings"]) for each in ranks] == [(0, 1), (1, 1)]
    assert [(k["tunings"], len(k["binaries"])) for k in report["kernels"]] == [(2, 4)]
    assert report["cold_start"]["eager_tuning"] == pytest.approx(
        sum(each["cold_start"]["eager_tuning"] for each in ranks)
    )


def test_spawned_and_forked_children(tmp_path, device):
    method = "spawn" if device == "cuda" else "fork"
    program = f"""
        import torch.multiprocessing as mp
        def child(rank, n):
            tune(n + rank)
        if __name__ == "__main__":
            tune()
            mp.spawn(child, (200,), nprocs=1)
            mp.start_processes(child, (300,), start_method={method!r})
    """
    write(tmp_path, TUNE, program)
    done = command("run", "train.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines()]
    assert ", summed over 3 processes. " in done.stdout
    assert [line[4] for line in lines if line[:1] == ["-"]] == ["1", "1", "1"]
    assert [line[3:] for line in lines if line[:1] == ["scale"]] == [["3", "3"]]


def test_run_reports_and_reaches_tlparse(tmp_path):
    check = 'assert "torch" not in sys.modules and __name__ == "__main__"'
    write(tmp_path, check, TUNE, "support.run_stored(device); tune(); sys.exit(7)")
    arguments = ["run", "--json", "--cache-dir", "tree", "train.py"]
    done = command(*arguments, cwd=tmp_path, TORCH_TRACE="trace", TORCH_LOGS="+inductor_dedup")
    assert done.returncode == 7, done.stderr
    report = json.loads(done.stdout)
    assert [(k["tunings"], len(k["binaries"])) for k in report["kernels"]] == [(1, 3), (1, 3)]
    assert set(report["seconds"]) == {"trace", "analyse", "define", "compile", "tune"}
    assert "call sites" in done.stderr and len(record_files(tmp_path / "tree")) == 2

    tlparse = shutil.which("tlparse", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    (log,) = (tmp_path / "trace").iterdir()
    subprocess.run([tlparse, log, "--no-browser", "-o", tmp_path / "html"], check=True)
    found = sorted((tmp_path / "html").rglob("inductor_dedup_report*.json"))
    assert {json.loads(path.read_text())["kernels"][0]["tunings"] for path in found} == {0, 1}
    assert found[0].name in (tmp_path / "html" / "index.html").read_text()
    events = json.loads((tmp_path / "html" / "chromium_events.json").read_text())
    spans = {event["name"].removeprefix("inductor_dedup: ") for event in events}
    assert spans >= {"building stored", "tuning stored", "building scale", "tuning scale"}
