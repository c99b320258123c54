"""A build worker: takes kernels as Triton IR, and leaves their binaries in Triton's disk cache.

It imports neither torch nor the kernel's module, and no GPU is visible to it.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import tempfile
from dataclasses import dataclass
from typing import Any

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Order:
    """One call of ``triton.compile``, with its Python front end already run."""

    name: str
    ir: str
    target: Any
    options: dict[str, Any]
    key: str  # Triton's cache key, as the process that will look for the binary makes it
    environment: dict[str, str]


def build(order: Order) -> Any:
    """Run Triton's own compile on an order. Returns the ``CompileTimes`` that it reports."""
    import triton
    from triton._C.libtriton import ir
    from triton.compiler import ASTSource, compiler

    def parse(*arguments: Any) -> Any:
        context = arguments[-1]
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(order.ir)
            file.flush()
            module = ir.parse_mlir_module(file.name, context)
        module.context = context
        return module

    os.environ.clear()
    os.environ.update(order.environment)
    source = ASTSource(type(order.name, (), {}), {})  # it needs only a name
    source.make_ir = parse
    compiler.get_cache_key = lambda *args, **kwargs: order.key
    events: list[dict[str, Any]] = []
    triton.knobs.compilation.listener = lambda **event: events.append(event)
    triton.compile(source, order.target, order.options)
    return None if events[-1]["cache_hit"] else events[-1]["times"]


def serve(descriptor: int, niceness: int) -> None:
    """Answer each order on a socket with its times, or None, until the parent is gone."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.nice(niceness)
    import triton.compiler  # noqa: F401  while the parent prepares the first order

    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as orders:
        connection.setblocking(True)  # a default timeout in the program makes it otherwise
        while True:
            order = pickle.load(orders)
            times = None
            with contextlib.suppress(Exception):  # the parent meets the error itself, as in stock
                times = build(order)
            connection.sendall(pickle.dumps(times))
