"""Diagnostics are made only if a log will show them."""

import contextlib
import logging

import pytest
import torch
from cases import ramp
from support import TORCH, by_kernel
from torch._dynamo import guards
from torch._dynamo.repro import after_aot
from torch._logging._internal import trace_log

import inductor_dedup


@contextlib.contextmanager
def tracing_to(payloads):
    """What TORCH_TRACE does."""
    handler = logging.Handler()
    handler.emit = lambda record: payloads.append(record.payload)
    trace_log.addHandler(handler)
    try:
        yield
    finally:
        trace_log.removeHandler(handler)


@pytest.mark.parametrize("why", [None, "switched off", "TORCH_TRACE"])
def test_they_are_made_if_they_are_wanted(why, device, monkeypatch):
    made = []
    for module, name in (
        (guards, "profile_guard_manager"),
        (after_aot, "generate_compiler_repro_string"),
    ):

        def counted(*args, stock=getattr(module, name), **kwargs):  # noqa: B008
            made.append(stock.__name__)
            return stock(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)
    inductor_dedup.install(strict=True, disable="diagnostics" if why == "switched off" else ())
    payloads = []
    with tracing_to(payloads) if why == "TORCH_TRACE" else contextlib.nullcontext():
        torch.testing.assert_close(torch.compile(by_kernel)(x := ramp(32, device)), 2 * x)
    inductor_dedup.uninstall()
    assert made.count("profile_guard_manager") == bool(why)
    has_script = why == "TORCH_TRACE" or (bool(why) and TORCH < (2, 16))
    assert made.count("generate_compiler_repro_string") == has_script
    assert any("class Repro" in (text or "") for text in payloads) == (why == "TORCH_TRACE")
