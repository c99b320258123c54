"""After a kill, a Ctrl-C or a lost cache: right numbers or a clear error, and a usable cache."""

import concurrent.futures
import contextlib
import dataclasses
import itertools
import os
import shutil
import signal
import sys
import traceback
import warnings

import pytest
import torch
import triton
from cases import ramp
from processes import ROOT
from support import BY_SIZE, rank_holding_the_first_lock, restart, run_tuned, winner
from torch._inductor.compile_worker.subproc_pool import SubprocPool

import inductor_dedup
from inductor_dedup.building import inductor_pool
from inductor_dedup.codegen.define import Definer
from inductor_dedup.store import locks, triton_cache
from inductor_dedup.store.records import Store
from inductor_dedup.store.tree import Tree
from inductor_dedup.tuning import first_launch
from inductor_dedup.values.kernel_text import KernelText

PACKAGE = str(ROOT / "inductor_dedup")


def killed_at(step, action):
    """Runs `action` in a child that is killed at that line. False if it finishes first."""
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == step:
            os.kill(os.getpid(), signal.SIGKILL)
        writing = frame.f_code.co_name == "write_bytes"  # between its open and its close
        return trace if writing or frame.f_code.co_filename.startswith(PACKAGE) else None

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, which it does not use
        child = os.fork()
    if child == 0:
        try:
            sys.settrace(trace)
            action()
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize("replacing", [False, True])
def test_a_kill_at_any_line_of_a_store_write(replacing, root, device, tmp_path):
    run_tuned(BY_SIZE, ramp(100, device))
    ((_, old),) = Store(Tree(root), pytest.fail).all()
    new, outcomes = dataclasses.replace(old, created=old.created + 1), set()
    for step in itertools.count():
        store = Store(Tree(tmp_path / str(step)), lambda *damaged: pytest.fail(str(damaged)))
        if replacing:
            store.offer(old, lambda first: False)
        if not killed_at(step, lambda store=store: store.offer(new, lambda first: False)):
            break
        outcomes.add(tuple(record.created for _, record in store.all()))
        store.tree.create()
        assert locks.try_lock(store.tree.builds, store.path(new.key, new.versions).stem, 60)
        store.offer(new, lambda first: False)
        assert [record for _, record in store.all()] == [new]
    assert outcomes == {(old.created,) * replacing, (new.created,)}


def test_a_kill_at_any_line_of_a_copy_between_ranks(root, device, tmp_path):
    run_tuned(BY_SIZE, ramp(100, device))
    entry, outcomes = next(root.glob("triton/*/scale.cubin")).parent, set()

    def files(folder):
        return {path.name: path.read_bytes() for path in folder.glob("scale.*")}

    for step in itertools.count(step=3):
        copy = tmp_path / str(step) / entry.name
        if not killed_at(step, lambda copy=copy: triton_cache.copy_entry(entry, copy.parent)):
            break
        outcomes.add(listed := (copy / "__grp__scale.json").exists())
        assert not listed or files(copy) == files(entry)
        triton_cache.copy_entry(entry, copy.parent)
        assert files(copy) == files(entry)
    assert outcomes == {False, True}


def test_a_dead_worker_costs_only_its_job(device, installed, workers, monkeypatch):
    stock, earlier, killed = SubprocPool.submit, [], []

    def submit(subprocesses, job, *args, **kwargs):
        if killed or not args or "def scale(" not in args[0].args[1]:
            earlier.append(stock(subprocesses, job, *args, **kwargs))
            return earlier[-1]
        concurrent.futures.wait(earlier)  # a job of Inductor's own would end the compile
        killed.append(stock(subprocesses, signal.raise_signal, signal.SIGKILL))
        concurrent.futures.wait(killed, timeout=60)
        return killed[0]

    monkeypatch.setattr(SubprocPool, "submit", submit)
    seen = run_tuned(BY_SIZE, ramp(100, device))
    assert "terminated abruptly" in str(killed[0].exception())
    assert (seen.built("scale"), winner(seen), list(locks._held)) == (3, 32, [])


MOMENTS = {
    "defining": (Definer, "_prepare"),
    "loading": (KernelText, "fingerprint"),
    "building": (triton, "compile"),
    "built": (inductor_pool, "entry_of"),
    "tuning": (first_launch, "without_torch_modes"),
    "recording": (Store, "offer"),
}


@contextlib.contextmanager
def once_at(moment, action):
    owner, name = MOMENTS[moment]
    stock, pending = getattr(owner, name), [action]

    def interrupted(*args, **kwargs):
        inductors_own = owner is triton and args[0].name != "scale"
        if pending and not inductors_own:
            pending.pop()()
        return stock(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        yield
    assert not pending


def ctrl_c(*ignored):
    signal.default_int_handler(signal.SIGINT, None)


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_is_not_swallowed_and_the_process_can_go_on(moment, root, device):
    inductor_dedup.install(strict=False)
    with once_at(moment, ctrl_c), pytest.raises(KeyboardInterrupt):
        run_tuned(BY_SIZE, ramp(100, device))
    assert list(locks._held) == []
    assert winner(run_tuned(BY_SIZE, ramp(100, device), gain=5.0)) == 32
    restart()
    assert run_tuned(BY_SIZE, ramp(100, device), renumbered=True).benchmarks == []
    assert inductor_dedup.report().fallbacks == {}


def test_ctrl_c_ends_a_wait_for_another_rank(root, device, monkeypatch):
    holding = rank_holding_the_first_lock(monkeypatch, when_refused=ctrl_c)
    with holding, pytest.raises(KeyboardInterrupt):
        run_tuned(BY_SIZE, ramp(100, device))
    assert run_tuned(BY_SIZE, ramp(100, device)).built("scale") == 3


@pytest.mark.parametrize("moment", MOMENTS)
def test_the_cache_is_deleted_in_mid_compile(moment, root, device):
    inductor_dedup.install(strict=False)
    with once_at(moment, lambda: shutil.rmtree(root)):
        try:
            run_tuned(BY_SIZE, ramp(100, device))
        except torch._inductor.exc.InductorError as error:  # stock misses a file that it wrote
            shown = "".join(traceback.format_exception(error.inner_exception))
            assert "No such file" in shown or "could not get source" in shown
    inductor_dedup.uninstall()
    restart()
    inductor_dedup.install(strict=True, cache_dir=root)
    assert winner(run_tuned(BY_SIZE, ramp(100, device))) == 32
    assert len(Store(Tree(root), pytest.fail).all()) == 1
