"""Importing Inductor earlier than the program would, without starting the CUDA driver."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

_ASK_NVML = "PYTORCH_NVML_BASED_CUDA_CHECK"


@contextlib.contextmanager
def leaving_cuda_alone() -> Iterator[None]:
    """Have ``torch.cuda.is_available()``, which Inductor calls as it is imported, ask NVML.

    Otherwise it starts the driver, after which no forked child can use the GPU and
    ``CUDA_VISIBLE_DEVICES`` can no longer be changed.
    """
    before = os.environ.get(_ASK_NVML)
    os.environ[_ASK_NVML] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_ASK_NVML, None)
        else:
            os.environ[_ASK_NVML] = before
