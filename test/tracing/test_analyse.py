"""The memoised analysis and closure always give stock's answer."""

import logging
import logging.handlers

import pytest
import torch
import triton
import triton.language as tl
from cases import CASES, STATIC, Case, launch, module, ramp, scale
from support import TORCH, restart, run_case
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.codegen import wrapper
from torch._inductor.utils import fresh_cache
from torch._subclasses import FakeTensorMode

import inductor_dedup
from inductor_dedup import testing

HELPERS = """
    @triton.jit
    def to_left(left, right):
        tl.store(left, tl.load(right))

    @triton.jit
    def to_right(left, right):
        tl.store(right, tl.load(left))

    move = to_left
    FORWARD = tl.constexpr(True)

    @triton.jit
    def by_global(left, right):
        if FORWARD:
            tl.store(left, tl.load(right))
        else:
            tl.store(right, tl.load(left))

    @triton.jit
    def by_helper(left, right):
        move(left, right)

    @triton.jit
    def by_module(left, right):
        other.move(left, right)

    def by_cell():
        forward = tl.constexpr(True)

        @triton.jit
        def kernel(left, right):
            if forward:
                tl.store(left, tl.load(right))
            else:
                tl.store(right, tl.load(left))

        return kernel

    @triton.jit
    def by_scalar(left, right, amount):
        if amount > 2:
            tl.store(left, 1.0)
        else:
            tl.store(right, 1.0)
"""


def analyse(kernel, **scalars):
    with FakeTensorMode():
        arguments = {"left": torch.empty(4), "right": torch.empty(4), **scalars}
    name = "identify_mutated_tensors" if TORCH < (2, 12) else "identify_accessed_tensors"
    return getattr(triton_kernel_wrap, name)(kernel, arguments, {})


def written(answer):
    return answer if isinstance(answer, list) else [w.name for w in answer.read_writes.writes]


def closure(kernel):
    return wrapper.user_defined_triton_kernel_transitive_closure_source_code(kernel)


@pytest.mark.parametrize(("disable", "analyses"), [((), 1), ("analyse", 16)])
def test_copies_of_a_kernel_are_analysed_once(disable, analyses, device):
    inductor_dedup.install(strict=True, disable=disable)
    seen = run_case(CASES["factory_copies"](device))
    assert seen.analyses >= analyses if disable else seen.analyses == analyses


@pytest.mark.parametrize("through", ["global", "helper", "module", "cell", "source"])
def test_a_rebinding_is_noticed(through, installed):
    m = module(HELPERS)
    m.other = module(HELPERS)
    kernel = {"cell": m.by_cell(), "source": m.by_helper}.get(through) or getattr(
        m, f"by_{through}"
    )
    with testing.record() as seen:
        assert written(analyse(kernel)) == written(analyse(kernel)) == ["left"]
        closure(kernel)
        if through == "global":
            m.FORWARD = tl.constexpr(False)
        elif through == "cell":
            kernel.fn.__closure__[0].cell_contents = tl.constexpr(False)
        elif through == "source":
            m.to_left._unsafe_update_src(m.to_right.src.replace("to_right", "to_left"))
        else:
            (m if through == "helper" else m.other).move = m.to_right
        assert written(analyse(kernel)) == ["right"]
    assert seen.analyses == 2
    ours = closure(kernel)
    inductor_dedup.install(disable="analyse")
    assert ours == closure(kernel)


def test_the_closure_is_computed_once_and_follows_a_global_named_like_an_attribute(installed):
    m = module(HELPERS)
    assert closure(m.to_left) is closure(module(HELPERS).to_left)
    m.store = 7  # stock emits it, because the kernel says `tl.store`
    assert "store = 7" in closure(m.to_left)


@pytest.mark.parametrize("amounts", [(2.5, 1.5), (3, 2), (3, 1), (2, 2**40), (True, 5)])
def test_scalars_give_stocks_answer(amounts):
    kernel = module(HELPERS).by_scalar
    stock = [written(analyse(kernel, amount=amount)) for amount in amounts]
    inductor_dedup.install(strict=True)
    assert [written(analyse(kernel, amount=amount)) for amount in amounts] == stock


def test_scalars_count_by_value_only_where_stock_folds_them(installed):
    kernel = module(HELPERS).by_scalar
    with testing.record() as seen:
        for amount in (2.5, 1.5, 0.5):
            analyse(kernel, amount=amount)
    assert seen.analyses == (3 if TORCH < (2, 12) else 1)


def test_each_caller_gets_its_own_answer(installed):
    kernel = module(HELPERS).to_left
    for _ in range(2):
        answer = analyse(kernel)
        (answer if isinstance(answer, list) else answer.read_writes.writes).clear()
    assert written(analyse(kernel)) == ["left"]


def test_a_failed_analysis_counts_every_tensor_as_written_for_each_kind_of_caller(
    device, monkeypatch
):
    def unparsable(ttir_module):
        raise RuntimeError("an operation that the analysis does not know")

    def fn(x):
        return launch(scale, launch(scale, x, 2.0), 2.0)

    def compile_and_list_mutations():
        mutated, original = [], torch._inductor.ir.UserDefinedTritonKernel.__init__

        def init(node, **kwargs):
            original(node, **kwargs)
            mutated.append(len(node.mutable_args))

        with monkeypatch.context() as patch, fresh_cache():
            patch.setattr(torch._inductor.ir.UserDefinedTritonKernel, "__init__", init)
            run_case(Case(fn, None, [(ramp(50, device),)], 1, STATIC), check=False)
        return mutated

    monkeypatch.setattr(triton_kernel_wrap, "ttir_to_functions", unparsable)
    assert compile_and_list_mutations() == ([2, 2] if TORCH >= (2, 11) else [0, 0])
    restart()
    inductor_dedup.install(strict=True)
    handler = logging.handlers.BufferingHandler(100)
    monkeypatch.setattr(triton_kernel_wrap.log, "handlers", [handler])
    assert compile_and_list_mutations() == [2, 2]
    assert {record.module for record in handler.buffer} == {"triton_kernel_wrap"}


@pytest.mark.parametrize("how", ["reset", "fresh_cache"])
def test_memos_clear_with_torchs_caches(how, installed):
    kernel = module(HELPERS).to_left
    with testing.record() as seen:
        analyse(kernel)
        if how == "reset":
            torch.compiler.reset()
        else:
            with fresh_cache():
                pass
        analyse(kernel)
    assert seen.analyses == 2


def test_a_jit_function_as_an_argument_counts_by_its_source(installed):
    @triton.jit
    def call(left, right, MOVE: tl.constexpr):
        MOVE(left, right)

    m, copy = module(HELPERS), module(HELPERS)
    with testing.record() as seen:
        answers = [written(analyse(call, MOVE=f)) for f in (m.to_left, m.to_right, copy.to_left)]
    assert (answers, seen.analyses) == ([["left"], ["right"], ["left"]], 2)
