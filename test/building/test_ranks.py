"""Processes that share a cache root build each binary once, and agree on a winner."""

import dataclasses
import errno
import fcntl
import os
import signal
import time

import pytest
import torch
from cases import ramp
from processes import PROGRAMS, last_line, run_scripts
from support import BY_SIZE, rank_holding_the_first_lock, restart, run_tuned, winner

import inductor_dedup
from inductor_dedup import testing
from inductor_dedup.store.eviction import clean
from inductor_dedup.store.locks import try_lock
from inductor_dedup.store.records import Store
from inductor_dedup.store.tree import Tree
from inductor_dedup.tuning import first_launch

ONE_RANKS_CUBINS = 5  # four configs and a plain launch


def job(ranks, folder, **variables):
    """Runs `rank.py` in several processes, with the variables that `torchrun` would give each."""
    del os.environ["TRITON_CACHE_DIR"]  # so that Inductor gives each device a cache of its own
    variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks))
    envs = [{**variables, "RANK": str(rank)} for rank in range(ranks)]
    results = list(map(last_line, run_scripts([PROGRAMS / "rank.py", folder], envs)))
    return {name: [result[name] for result in results] for name in results[0]}


def test_four_ranks_build_one_ranks_cubins_and_adopt_one_winner(tmp_path, device):
    ranks = job(4, tmp_path)
    assert ranks["device"] == [0, 1, 2, 3] or device == "cuda"
    assert sum(ranks["cubins"]) == ONE_RANKS_CUBINS
    assert ranks["benchmarks"] == [4] * 4  # at the same time, so none waited
    assert len(set(ranks["winner"])) == 1


@pytest.mark.parametrize(("workers", "search"), [("0", "full"), ("1", "full"), ("1", "background")])
def test_ranks_share_the_work_of_an_eager_launch(workers, search, tmp_path):
    variables = {"INDUCTOR_DEDUP_CACHE_DIR": str(tmp_path / "root"), "EAGER": "1"}
    variables["INDUCTOR_DEDUP_SEARCH"] = search
    ranks = job(2, tmp_path, INDUCTOR_DEDUP_WORKERS=workers, **variables)
    assert (sum(ranks["cubins"]), ranks["benchmarks"], len(set(ranks["winner"]))) == (4, [4, 4], 1)


def test_without_the_stages_each_rank_is_on_its_own(tmp_path):
    ranks = job(2, tmp_path, INDUCTOR_DEDUP_DISABLE="compile,tune")
    assert sum(ranks["cubins"]) > ONE_RANKS_CUBINS
    assert ranks["winner"] == [8, 16]


def test_ranks_with_workers_and_a_managed_tree(tmp_path):
    root = tmp_path / "root"
    variables = {"INDUCTOR_DEDUP_CACHE_DIR": str(root), "TORCHINDUCTOR_COMPILE_THREADS": "2"}
    ranks = job(2, tmp_path, **variables)
    assert (sum(ranks["cubins"]), len(set(ranks["winner"]))) == (ONE_RANKS_CUBINS, 1)
    assert list((root / ".builds").glob("*.lock")) == []


def test_clean_removes_what_ranks_leave(root, device, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    run_tuned(BY_SIZE, ramp(100, device))
    (root / ".builds" / f"{'0' * 32}.0.lock").touch()  # of a rank that was killed
    assert len(list((root / ".builds").iterdir())) == 4
    clean(Tree(root), max_bytes=None, max_seconds=-1, dry_run=False)
    assert list((root / ".builds").iterdir()) == []


def dies(rank, claim):
    rank.kill()


def stalls(rank, claim):
    rank.send_signal(signal.SIGSTOP)
    os.utime(claim, (then := time.time() - 61, then))


@pytest.mark.parametrize("fate", [dies, stalls])
def test_another_rank_takes_over(fate, root, device, monkeypatch):
    refusals = []

    def when_refused(rank, claim):
        refusals.append(claim)
        assert len(refusals) < 1000, "nobody took over"
        if len(refusals) == 10:
            assert len(list(root.glob("triton/*/scale.cubin"))) == 2  # it did not wait idly
            fate(rank, claim)

    with rank_holding_the_first_lock(monkeypatch, when_refused=when_refused):
        seen = run_tuned(BY_SIZE, ramp(100, device))
    assert (len(refusals) >= 10, seen.built("scale"), winner(seen)) == (True, 3, 32)


def test_stall_seconds_is_how_long_a_rank_is_waited_for(root, device, monkeypatch):
    inductor_dedup.install(stall_seconds=0)
    with rank_holding_the_first_lock(monkeypatch, when_refused=lambda *_: pytest.fail("it waited")):
        assert run_tuned(BY_SIZE, ramp(100, device)).built("scale") == 3


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "1m"])
def test_a_bad_stall_time_is_an_error(value, monkeypatch):
    monkeypatch.setenv("INDUCTOR_DEDUP_STALL_SECONDS", value)
    with pytest.raises(inductor_dedup.SettingsError, match="STALL_SECONDS must be a number"):
        inductor_dedup.install()


def test_one_waiter_takes_over_and_a_holder_that_makes_progress_keeps_its_turn(tmp_path):
    held = [try_lock(tmp_path, name, 60) for name in ("queued", "running")]
    os.utime(tmp_path / "queued.0.lock", (0, 0))
    held.pop().release()
    assert try_lock(tmp_path, "queued", 60) is None
    os.utime(tmp_path / "queued.0.lock", (0, 0))
    waiters = [try_lock(tmp_path, "queued", 60) for _ in range(3)]
    assert [claim is not None for claim in waiters] == [True, False, False]


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_waiter_whose_clock_is_wrong_does_not_take_over(skew, tmp_path, monkeypatch):
    with try_lock(tmp_path, "binary", 60):
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + skew)
        assert try_lock(tmp_path, "binary", 60) is None


def test_a_lock_file_that_goes_stale_on_nfs_is_opened_again(root, device, monkeypatch):
    stock, stale = fcntl.flock, []

    def flock(file, how):
        if not isinstance(file, int) and len(stale) < 2:
            stale.append(file)
            raise OSError(errno.ESTALE, "Stale file handle")
        stock(file, how)

    monkeypatch.setattr(fcntl, "flock", flock)
    assert (run_tuned(BY_SIZE, ramp(100, device)).built("scale"), len(stale)) == (3, 2)


@pytest.mark.parametrize(
    ("records", "ranks", "block"), [("use", 1, 64), ("refresh", 2, 64), ("refresh", 1, 32)]
)
def test_a_record_written_during_tuning_wins(records, ranks, block, root, device, monkeypatch):
    store = Store(Tree(root), pytest.fail)
    inductor_dedup.install(records="refresh")
    run_tuned(BY_SIZE, ramp(100, device), block=64)
    ((path, theirs),) = store.all()
    os.unlink(path)
    restart()
    monkeypatch.setenv("WORLD_SIZE", str(ranks))
    inductor_dedup.install(records=records)
    stock = first_launch.without_torch_modes

    def overtaken():
        store.offer(dataclasses.replace(theirs, created=time.time()), lambda first: False)
        return stock()

    monkeypatch.setattr(first_launch, "without_torch_modes", overtaken)
    seen = run_tuned(BY_SIZE, ramp(100, device), renumbered=True, block=32)
    assert (len(seen.benchmarks), winner(seen)) == (3, block)
    assert dict(store.all()[0][1].winner)["BLOCK"] == str(block)


@pytest.mark.parametrize(("disable", "winners"), [((), [16, 16]), ("tune", [16, 64])])
def test_ranks_agree_though_inductor_has_a_winner_for_each(disable, winners, device, monkeypatch):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two devices")

    def on_each_device(*blocks):
        for index, block in enumerate(blocks):
            restart()
            torch.cuda.set_device(index)
            yield winner(run_tuned(BY_SIZE, ramp(100, device), block=block))

    try:
        inductor_dedup.install(strict=True, disable="tune")
        assert list(on_each_device(16, 64)) == [16, 64]
        monkeypatch.setenv("WORLD_SIZE", "2")
        inductor_dedup.install(disable=disable)
        with testing.record() as seen:
            assert list(on_each_device(32, 32)) == winners
        assert seen.benchmarks == []
    finally:
        torch.cuda.set_device(0)
