"""Sharing a process: with other threads, with forked children and with other patchers."""

import functools
import inspect
from collections import Counter

import pytest
from cases import CASES
from processes import program, python
from support import run_case, start_cold

import inductor_dedup
from inductor_dedup.support.patching import Patches, find


def test_threads_install_compile_and_tune_at_once(no_cubins):
    # In another process, because such threads leave torch's own global settings changed.
    definitions, built, winners = program("threads")
    assert (definitions, built, winners) == ([1] * 4, 3, 1)


def test_torch_chooses_the_thread_that_owns_cuda_graphs(tmp_path):
    code = """
        import sys, torch, inductor_dedup
        from inductor_dedup import testing
        device = testing.enable()
        from cases import launch_tuned, ramp
        from support import BY_SIZE

        inductor_dedup.install(strict=True)
        torch.compile(lambda x: launch_tuned(BY_SIZE, x, 2.0))(ramp(100, device))
        print("torch._inductor.cudagraph_trees" in sys.modules)
    """
    assert python(code, folder=tmp_path).stdout == "False\n"


@pytest.mark.gpu
def test_another_thread_may_record_cuda_graphs(tmp_path):
    code = """
        import os, threading, torch, inductor_dedup

        def serve():
            compiled = torch.compile(lambda x: 2 * x + 1, mode="reduce-overhead")
            sums = [compiled(torch.full((4,), n, device="cuda")).sum().item() for n in range(3)]
            parts = inductor_dedup.report().to_dict()["cold_start"]
            print(sums, parts["cuda_graphs"] > 0, flush=True)
            os._exit(0)  # in stock too, this thread must not end before the process does

        inductor_dedup.install(strict=True)
        threading.Thread(target=serve).start()
    """
    assert python(code, folder=tmp_path, fresh=True).stdout == "[4, 12, 20] True\n"


def test_a_child_forked_while_our_locks_are_held_compiles(tmp_path):
    code = f"""
        import os, signal, threading
        from pathlib import Path
        import inductor_dedup
        from inductor_dedup.store.locks import try_lock

        def compile_and_print():
            from inductor_dedup import testing
            device = testing.enable()
            from cases import CASES
            from support import run_case
            seen = run_case(CASES["layer_scalar_outside_key"](device))
            print(seen.definitions, len(seen.benchmarks), inductor_dedup.is_installed(), flush=True)

        def hold():
            with inductor_dedup._lock, inductor_dedup._ledger._lock:
                held.set()
                forked.wait()

        inductor_dedup.install(strict=True)
        folder, held, forked = Path({str(tmp_path)!r}), threading.Event(), threading.Event()
        claim, (read, write) = try_lock(folder, "binary", 60), os.pipe()
        threading.Thread(target=hold).start()
        held.wait()
        if (child := os.fork()) == 0:
            signal.alarm(300)
            inductor_dedup.report()
            os.write(write, b".")
            compile_and_print()
            os._exit(0)
        forked.set()
        os.close(write)
        os.read(read, 1)
        assert try_lock(folder, "binary", 60) is None  # the child has not released it
        claim._file.close()  # as if this process had died
        assert try_lock(folder, "binary", 60)  # nor does the child keep it
        assert os.waitpid(child, 0)[1] == 0
        compile_and_print()
    """
    assert python(code, folder=tmp_path, fresh=True).stdout.splitlines() == [
        "[1] 2 True",
        "[1] 0 True",
    ]


@pytest.mark.parametrize("variable", [{}, {"PYTORCH_NVML_BASED_CUDA_CHECK": "0"}])
def test_install_does_not_start_the_cuda_driver(variable, tmp_path):
    code = """
        import os, torch, inductor_dedup
        calls, before = [], os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK")
        torch.cuda._device_count_nvml = lambda: 1
        for name in ("_cuda_getDeviceCount", "_cuda_init"):
            setattr(torch._C, name, lambda name=name: calls.append(name) or 1)
        inductor_dedup.install(strict=True)
        inductor_dedup.report()
        print(calls, os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == before)
        torch.cuda.is_available()
        print(calls)
    """
    lines = python(code, env=variable, folder=tmp_path, fresh=True).stdout.splitlines()
    assert lines == ["[] True", "['_cuda_getDeviceCount']"]


@pytest.mark.gpu
def test_devices_can_be_chosen_after_install(tmp_path):
    code = """
        import os, torch, inductor_dedup
        inductor_dedup.install(strict=True)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print(torch.cuda.is_available())
    """
    assert python(code, folder=tmp_path, fresh=True).stdout.split() == ["False"]


def wrapped_paths():
    paths, stock = [], Patches.wrap
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Patches, "wrap", lambda *args: paths.append(args[1]) or stock(*args))
        inductor_dedup.install(strict=True)
    inductor_dedup.uninstall()
    return paths


def test_one_wrapper_sits_on_each_function():
    assert [path for path, count in Counter(wrapped_paths()).items() if count > 1] == []


class Library:
    """Wraps each of those functions, politely or with no trace of the signature."""

    def __init__(self, polite):
        self.paths, self.polite, self.called = wrapped_paths(), polite, set()
        self.patch = pytest.MonkeyPatch()
        for _, owner, name in self.places():  # so that no idle wrapper of ours outlives the test
            stored = vars(owner).get(name)
            self.patch.setattr(owner, name, stored or getattr(owner, name))

    def places(self):
        for path in self.paths:
            module, _, dotted = path.partition(":")
            owner_name, _, name = dotted.rpartition(".")
            yield path, find(f"{module}:{owner_name}"), name

    def install(self):
        for path, owner, name in self.places():
            wrapper = self.wrapper(path)
            static = isinstance(inspect.getattr_static(owner, name), staticmethod)
            self.patch.setattr(owner, name, staticmethod(wrapper) if static else wrapper)

    def wrapper(self, path):
        def wrapper(*args, **kwargs):
            self.called.add(path.rpartition(".")[2])
            return inner(*args, **kwargs)

        inner = find(path)
        return functools.wraps(inner)(wrapper) if self.polite else wrapper


@pytest.mark.parametrize("polite", [True, False])
@pytest.mark.parametrize("when", ["before", "after"])
def test_another_library_wraps_the_same_functions(when, polite, device):
    def counts():
        start_cold()
        library.called.clear()
        seen = run_case(CASES["layer_scalar_outside_key"](device))
        assert {"define_user_defined_triton_kernel", "benchmark_all_configs"} <= library.called
        return seen.definitions, len(seen.benchmarks)

    library = Library(polite)
    try:
        steps = [library.install, lambda: inductor_dedup.install(strict=True)]
        for step in steps if when == "before" else reversed(steps):
            step()
        assert counts() == ([1], 2)
        inductor_dedup.uninstall()
        assert counts()[0] == [4]
        inductor_dedup.install(strict=True)
        assert counts() == ([1], 2)
    finally:
        inductor_dedup.uninstall()
        library.patch.undo()
