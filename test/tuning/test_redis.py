"""Machines share binaries and winners through a real Redis on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess

import pytest
import redis
import torch
from cases import ramp
from processes import program
from support import (
    BY_SIZE,
    autotuned,
    restart,
    run_eagerly,
    run_tuned,
    start_cold,
    tuned_and_winner,
    winner,
)

import inductor_dedup
from inductor_dedup import FallbackWarning
from inductor_dedup.tuning import first_launch

pytestmark = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
HOST = "127.0.0.1"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A client of a server that Inductor and Triton are pointed at."""
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", "", "--dir", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("ready to accept" in line.lower() for line in process.stdout)
            for prefix in ("TORCHINDUCTOR", "TRITON"):
                monkeypatch.setenv(f"{prefix}_REDIS_HOST", HOST)
                monkeypatch.setenv(f"{prefix}_REDIS_PORT", str(port))
            monkeypatch.delenv("TORCHINDUCTOR_REDIS_URL", raising=False)
            with (
                redis.Redis(HOST, port) as client,
                torch._inductor.config.patch(autotune_remote_cache=True),
            ):
                client.process = process
                yield client
        finally:
            process.kill()


@pytest.fixture
def binaries_too(server, no_cubins, monkeypatch):
    for name, value in (
        ("TRITON_CACHE_MANAGER", "RemoteCacheManager"),
        ("TRITON_REMOTE_CACHE_BACKEND", "RedisRemoteCacheBackend"),
    ):
        monkeypatch.setenv(name, f"triton.runtime.cache:{value}")


def our_names(server):
    return server.keys("*inductor-dedup*")


@pytest.mark.parametrize("threads", ["1", "2"])
def test_a_second_machine_builds_and_tunes_nothing(threads, binaries_too, tmp_path):
    def machine(name, index):
        (tmp_path / name).mkdir()
        variables = {
            "INDUCTOR_DEDUP_CACHE_DIR": str(tmp_path / name / "cache"),
            "TORCHINDUCTOR_COMPILE_THREADS": threads,
            "TORCHINDUCTOR_AUTOTUNE_REMOTE_CACHE": "1",
            "RANK": str(index),  # another device, and another favourite
        }
        result = program("rank", tmp_path / name, env=variables)
        return result["cubins"], result["benchmarks"], result["winner"]

    assert machine("first", 1) == (5, 4, 16)
    assert machine("second", 2) == (0, 0, 16)


@pytest.mark.parametrize(("disable", "benchmarks", "block"), [((), 0, 32), ("tune", 3, 64)])
def test_a_winner_reaches_another_model_elsewhere(disable, benchmarks, block, server, device):
    inductor_dedup.install(strict=True, disable=disable)
    run_tuned(BY_SIZE, ramp(100, device))
    start_cold()
    seen = run_tuned(BY_SIZE, ramp(100, device), renumbered=True, block=64)
    assert (len(seen.benchmarks), winner(seen)) == (benchmarks, block)


def test_redis_is_left_alone_unless_inductor_is_told_to_use_it(server, device, installed):
    with torch._inductor.config.patch(autotune_remote_cache=False):
        run_tuned(BY_SIZE, ramp(100, device))
    assert server.keys() == []


def test_the_first_machines_record_wins(server, device, installed, monkeypatch):
    run_tuned(BY_SIZE, ramp(100, device), block=64)
    (name,) = our_names(server)
    theirs, stock = server.get(name), first_launch.without_torch_modes
    server.flushall()
    start_cold()

    def overtaken():
        server.set(name, theirs)
        return stock()

    monkeypatch.setattr(first_launch, "without_torch_modes", overtaken)
    seen = run_tuned(BY_SIZE, ramp(100, device), block=32)
    assert (len(seen.benchmarks), winner(seen), server.get(name)) == (3, 64, theirs)


@pytest.mark.parametrize(
    ("records", "benchmarks", "block", "kept"),
    [("pin", 0, 32, 32), ("skip", 3, 64, 32), ("refresh", 3, 64, 64)],
)
def test_each_mode_applies_to_redis(records, benchmarks, block, kept, server, device, installed):
    run_tuned(BY_SIZE, ramp(100, device))
    start_cold()
    inductor_dedup.install(records=records)
    seen = run_tuned(BY_SIZE, ramp(100, device), block=64)
    (name,) = our_names(server)
    assert (len(seen.benchmarks), winner(seen)) == (benchmarks, block)
    assert json.loads(server.get(name))["winner"]["BLOCK"] == kept


@pytest.mark.parametrize("damage", [b"\xff{", b"[]"])
def test_a_damaged_record_is_replaced_with_one_warning(damage, server, device, installed):
    run_tuned(BY_SIZE, ramp(100, device))
    (name,) = our_names(server)
    server.flushall()
    server.set(name, damage)
    start_cold()
    with pytest.warns(FallbackWarning, match="skipped remote record") as caught:
        assert winner(run_tuned(BY_SIZE, ramp(100, device), block=64)) == 64
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert json.loads(server.get(name))["winner"]["BLOCK"] == 64


def test_a_binary_that_redis_has_partly_evicted_is_built_again(server, binaries_too, device):
    inductor_dedup.install(strict=True)
    run_tuned(BY_SIZE, ramp(100, device))
    assert server.delete(*server.keys("*:scale.cubin")) == 3
    restart()
    assert run_tuned(BY_SIZE, ramp(100, device), renumbered=True).built("scale") == 1


def test_with_redis_down_the_local_caches_still_work(server, binaries_too, device, monkeypatch):
    server.process.kill()
    server.process.wait()
    monkeypatch.setattr(redis.retry, "sleep", lambda seconds: None)  # its pauses between tries
    inductor_dedup.install()
    with pytest.warns(FallbackWarning, match="remote fell back") as caught:
        first = run_tuned(BY_SIZE, ramp(100, device))
        second = run_tuned(BY_SIZE, ramp(100, device), renumbered=True)
    assert [(s.built("scale"), len(s.benchmarks)) for s in (first, second)] == [(3, 3), (0, 0)]
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert list(inductor_dedup.report().fallbacks) == ["remote"]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["refuses", "is silent"])
def test_a_server_that_fails_is_tried_once(fate, server, device, monkeypatch):
    server.process.send_signal(fate)
    url = f"redis://{HOST}:{os.environ['TORCHINDUCTOR_REDIS_PORT']}?socket_timeout=0.1"
    monkeypatch.setenv("TORCHINDUCTOR_REDIS_URL", url)
    monkeypatch.setattr(redis.retry, "sleep", lambda seconds: None)
    commands, stock = [], redis.Redis.execute_command
    monkeypatch.setattr(
        redis.Redis, "execute_command", lambda *a, **k: commands.append(a[1]) or stock(*a, **k)
    )

    def fn(*xs):  # with no kernel of Inductor's own, which would ask the server as in stock
        outs = [torch.empty_like(x) for x in xs]
        for x, out in zip(xs, outs, strict=True):
            BY_SIZE[(8,)](x, out, x.numel(), 2.0)
        return outs

    xs = [ramp(n, device) for n in (50, 70, 90)]
    inductor_dedup.install()
    with pytest.warns(FallbackWarning, match="remote fell back"):
        torch.testing.assert_close(torch.compile(fn, dynamic=False)(*xs), [2 * x for x in xs])
    assert commands == ["GET"]


def test_an_eager_winner_reaches_another_machine(server, device, installed):
    run_eagerly(autotuned(), ramp(100, device))
    start_cold()
    assert tuned_and_winner(run_eagerly(autotuned(), ramp(100, device), block=64)) == (0, 32)
