"""Compiled kernels, as the report hands them out."""

import ctypes

import pytest
import torch
from cases import ramp
from support import run_stored
from triton.compiler import CompiledKernel

import inductor_dedup


def test_every_config_and_the_winner(device, installed):
    run_stored(device)
    (kernel,) = inductor_dedup.report().kernels
    assert [(b.config["BLOCK"], b.won) for b in kernel.binaries] == [
        ("16", False),
        ("32", True),
        ("64", False),
    ]
    for binary in kernel.binaries:
        assert isinstance(binary.compiled, CompiledKernel)
        assert binary.cubin.startswith(b"\x7fELF") and ".entry stored(" in binary.ptx
        assert (binary.registers > 0, binary.spills, binary.shared_memory) == (True, 0, 0)
    assert len({binary.cubin for binary in kernel.binaries}) == 3


def test_a_graph_from_the_cache_still_says_what_ran(device, installed):
    run_stored(device)
    fingerprint = inductor_dedup.report(clear=True).kernels[0].fingerprint
    run_stored(device)
    (kernel,) = inductor_dedup.report().kernels
    assert (kernel.name, kernel.fingerprint, kernel.call_sites) == ("stored", fingerprint, 0)
    assert [(b.config["BLOCK"], b.won) for b in kernel.binaries] == [("32", True)]


@pytest.mark.gpu
def test_the_cubin_runs_through_the_cuda_driver(device, installed):
    run_stored(device)
    (binary,) = [b for b in inductor_dedup.report().kernels[0].binaries if b.won]
    cuda, module, function = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    x = ramp(100, device)
    out = torch.zeros_like(x)
    assert cuda.cuModuleLoadData(ctypes.byref(module), binary.cubin) == 0
    assert cuda.cuModuleGetFunction(ctypes.byref(function), module, b"stored") == 0
    real = {"fp32": ctypes.c_float, "fp64": ctypes.c_double}[binary.compiled.src.signature["gain"]]
    pointers = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (x, out)]
    scratch = [ctypes.c_void_p(), ctypes.c_void_p()]  # Triton appends two
    values = [*pointers, ctypes.c_int(100), real(3.0), *scratch]
    arguments = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    threads = 32 * int(binary.config["num_warps"])
    torch.cuda.synchronize()
    shape = (4, 1, 1, threads, 1, 1, binary.shared_memory)
    assert cuda.cuLaunchKernel(function, *shape, None, arguments, None) == 0
    torch.cuda.synchronize()
    torch.testing.assert_close(out, 6 * x + 1)
