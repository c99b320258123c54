"""Starts a program again and again in this process, each time as a new process would find it.

Its module is imported anew, so every function, class and tensor is another object. Only the disk
is kept. `test/traces/test_processes.py` covers what this cannot: other addresses and hash seeds.
"""

import contextlib
import importlib.util
import sys
import textwrap
from dataclasses import dataclass

import pytest
import torch
from support import TORCH, outcome, restart
from torch._dynamo.symbolic_convert import _import_module
from torch._dynamo.utils import counters
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

import inductor_dedup

needs_traces = pytest.mark.skipif(TORCH < (2, 11), reason="traces are stored from torch 2.11")
NAME = "restarted_program"
HEADER = """\
import abc, collections, dataclasses, enum, functools, inspect, math, operator, os, re, sys, types
import torch, triton, triton.language as tl
import torch.nn.functional as F
from cases import blocks, launch, launch_tuned, scale
"""


@dataclass
class Start:
    """What one start did."""

    results: list  # eager mode's, which the compiled program's have been compared with
    graphs: int  # that Dynamo made
    report: inductor_dedup.Report

    def total(self, count):
        return sum(getattr(frame, count) for frame in self.report.frames)

    def reasons(self, kind):
        found = (getattr(frame, f"{kind}_because") for frame in self.report.frames)
        return sorted(filter(None, found))

    @property
    def counts(self):
        """How many frames were traced, and how many were not."""
        return self.total("compiles"), self.total("reused")


class Program:
    """`source` defines `model`. Its `reference`, if it has none, is `model` uncompiled."""

    def __init__(self, folder, source, device):
        self.path = folder / f"{NAME}.py"
        self.device = device
        self.write(source)

    def write(self, source):
        self.path.write_text(HEADER + textwrap.dedent(source))

    def load(self, **settings):
        inductor_dedup.uninstall()
        inductor_dedup.report(clear=True)
        restart()
        kernel_side_table.reset_table()
        _import_module.cache_clear()
        counters.clear()
        inductor_dedup.install(**{"traces": "reuse", "strict": True, **settings})
        spec = importlib.util.spec_from_file_location(NAME, self.path)
        self.module = sys.modules[NAME] = importlib.util.module_from_spec(spec)
        self.module.DEVICE = self.device
        exec(compile(self.path.read_text(), self.path, "exec"), vars(self.module))
        return self.module

    def start(self, edit="", *, sizes=(16,), train=False, compiling=None, **settings):
        """`edit` runs in the module before the compile, so its file stays as it was.

        It may call `patch(owner, name, value)`, `setenv(name, value)` and `enter(context)`.
        """
        with contextlib.ExitStack() as stack, torch.set_grad_enabled(train):
            undone = stack.enter_context(pytest.MonkeyPatch.context())
            module = self.load(**settings)
            module.patch = lambda *what: undone.setattr(*what, raising=False)
            module.setenv = undone.setenv
            module.enter = stack.enter_context
            exec(edit, vars(module))
            compiled = torch.compile(module.model, **compiling or {})
            results = []
            for size in sizes:
                x = torch.linspace(-1, 1, size, device=self.device).requires_grad_(train)
                got = outcome(compiled, [x])
                results.append(outcome(getattr(module, "reference", module.model), [x]))
                torch.testing.assert_close(got, results[-1])
        return Start(results, counters["stats"]["unique_graphs"], inductor_dedup.report())
