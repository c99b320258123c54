"""Test ``torch.compile`` with Triton kernels on any machine, with or without a GPU.

::

    device = testing.enable()
    with testing.record() as seen:
        torch.compile(model)(torch.ones(8, device=device))
    assert seen.definitions == [1]
"""

from __future__ import annotations

import functools

from .recording import Cubin, Launch, Recording, record

__all__ = ["Cubin", "Launch", "Recording", "enable", "record"]


@functools.cache
def enable() -> str:
    """Prepare this process, before it compiles anything, and return the device to use.

    That is ``"cuda"`` where there is a GPU. Elsewhere it is ``"cpu"``, and a stand-in GPU
    takes the place of one for the rest of the process.
    """
    import torch

    from . import recording

    recording.watch_eager_benchmarks()
    if torch.cuda.is_available():
        recording.watch_cubins(prepare_worker=None)
        return "cuda"
    from . import bfloat16, driver, inductor, interpreter

    driver.activate()
    interpreter.keep_apart_from_compiles()
    interpreter.mend_atomics()
    bfloat16.teach_the_interpreter()
    inductor.compile_for_cuda()
    # With no GPU, the first fake mode gives torch a CUDA device guard that ends with its thread.
    # Were that a short-lived thread, the next backward pass would crash.
    with torch._subclasses.FakeTensorMode():
        pass
    recording.watch_cubins(prepare_worker=driver.activate)
    return "cpu"
