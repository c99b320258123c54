"""The `shapes` stage gives the fake tensors and sizes that stock gives, with less work."""

import operator
import random
import re

import pytest
import torch
from cases import Case, ramp
from support import FLAG, TORCH, by_kernel, run_case, stable, start_cold
from torch._inductor import compile_fx
from torch._subclasses import FakeTensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.passes.shape_prop import _extract_tensor_metadata

import inductor_dedup
from inductor_dedup import FallbackWarning
from inductor_dedup.backports import fake_views, sym_arithmetic

DYNAMIC = {"fullgraph": True, "dynamic": True}
VIEWS = [
    lambda x: x.transpose(0, -1),
    lambda x: x.unsqueeze(1),
    lambda x: x[1:] if x.shape[0] > 2 else x,
    lambda x: x[..., ::2],
    lambda x: x.expand(2, *x.shape),
    lambda x: x.unsqueeze(0).expand(3, *x.shape)[2],
    lambda x: x.flatten(),
    lambda x: x.unsqueeze(0).expand(2, *x.shape).unbind(0)[1],
    lambda x: x.view(torch.int32).view(torch.float32),
    lambda x: x.detach(),
]
pytestmark = pytest.mark.skipif(TORCH >= (2, 16), reason="stock takes these short cuts too")


def layers(views, double):
    def fn(x):
        outs = []
        for _ in range(3):  # the later ones come from the fake-tensor cache
            x = y = double(x)
            for view in views:
                y = view(y)
            outs += [y, double(y.contiguous())]
        return outs

    return fn


def viewing(views, device, double=by_kernel):
    inputs = [(ramp(rows * 8, device).view(rows, 8).clone(),) for rows in (10, 14)]
    return Case(layers(views, double), layers(views, lambda x: x * 2), inputs, None, DYNAMIC)


def facts(value):
    if not isinstance(value, FakeTensor):
        return None
    keys = torch._C._dispatch_key_set(value)
    return str((value.shape, value.stride(), value.storage_offset(), value.dtype, keys))


def compiled(case):
    """What Inductor is given, down to which tensors share storage, and what it makes of that."""
    graphs, stock = [], compile_fx.fx_codegen_and_compile

    def watch(gm, *args, **kwargs):
        values, storages = [node.meta.get("val") for node in gm.graph.nodes], {}
        tensors = [value for value in values if isinstance(value, FakeTensor)]
        aliases = [storages.setdefault(t.untyped_storage()._cdata, len(storages)) for t in tensors]
        formats = [str(node.meta.get("tensor_meta")) for node in gm.graph.nodes]
        text = re.sub(r"_idx = \d+", "", gm.code)
        result = stock(gm, *args, **kwargs)
        guards = {str(guard.expr) for guard in tensors[0].fake_mode.shape_env.guards}
        graphs.append((text, list(map(facts, values)), aliases, formats, guards))
        return result

    start_cold()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compile_fx, "fx_codegen_and_compile", watch)
        modules = run_case(case).modules
    assert graphs
    return graphs, list(map(stable, modules))


@pytest.mark.parametrize("seed", range(4))
def test_graphs_guards_and_code_are_unchanged(seed, device):
    case = viewing(random.Random(seed).sample(VIEWS, 4), device)
    with torch.inference_mode(seed % 2 == 1):
        inductor_dedup.install(strict=True, disable="shapes")
        without = compiled(case)
        inductor_dedup.install(disable=())
        assert compiled(case) == without


def test_sizes_that_are_equal_only_when_traced_stay_apart(device, installed):
    def both(double):
        model = layers(VIEWS[:2], double)
        return lambda x, y: (model(x), model(y))

    inputs = [
        tuple(ramp(rows * 8, device).view(rows, 8).clone() for rows in pair)
        for pair in ((10, 10), (6, 14))
    ]
    with torch.fx.experimental._config.patch(use_duck_shape=False):
        seen = run_case(Case(both(by_kernel), both(lambda x: x * 2), inputs, None, DYNAMIC))
    assert len(seen.modules) == 1


@pytest.fixture
def sized(monkeypatch):
    """The views of symbolic size whose storage stock has worked out."""
    views, stock = [], torch.Tensor.set_

    def set_(tensor, *args):
        if len(args) == 4 and any(isinstance(size, torch.SymInt) for size in args[2]):
            views.append(args[2])
        return stock(tensor, *args)

    monkeypatch.setattr(torch.Tensor, "set_", set_)
    return views


@pytest.mark.parametrize(
    ("disable", "flag", "double", "restrided"),
    [
        ((), True, by_kernel, True),
        ("shapes", True, by_kernel, False),
        ((), False, by_kernel, False),
        ((), True, lambda x: x * 2, False),
    ],
)
def test_where_it_applies(disable, flag, double, restrided, device, sized):
    inductor_dedup.install(strict=True, disable=disable)
    with torch._inductor.config.patch({FLAG: flag}):
        run_case(viewing(VIEWS[:2], device, double))
    assert (sized == []) == restrided


def test_sizes_that_depend_on_data_are_left_to_stock(device, installed, sized):
    def fn(x):
        kept = by_kernel(x).nonzero()
        return kept.t() + kept.t()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        x = ramp(80, device).view(10, 8).clone()
        got = torch.compile(fn, backend="aot_eager_decomp_partition", **DYNAMIC)(x)
    torch.testing.assert_close(got, 2 * x.nonzero().t())
    assert sized


def test_a_fault_warns_once_and_stock_makes_the_views(device, monkeypatch, sized):
    inductor_dedup.install()
    monkeypatch.setattr(fake_views, "torch", None)
    with pytest.warns(FallbackWarning, match="shapes fell back") as caught:
        run_case(viewing(VIEWS[:2], device))
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
    assert sized


def while_tracing(probe, device, *, flag=True, double=by_kernel):
    """What `probe` makes of the model's fake input, once Dynamo has traced the launches."""
    answers = []

    def backend(gm, inputs):
        x = next(v for n in gm.graph.nodes if facts(v := n.meta.get("example_value")))
        with x.fake_mode:
            answers.append(probe(x))
        return gm

    start_cold()
    case = viewing([], device, double)
    with torch._inductor.config.patch({FLAG: flag}):
        torch.compile(case.fn, backend=backend, **DYNAMIC)(*case.inputs[0])
    (answer,) = answers
    return answer


def test_a_view_of_freed_storage_is_stocks(device, installed):
    def view_of_freed(x):
        (base := x + 1).untyped_storage().resize_(0)  # as FSDP does
        view = base.unsqueeze(0)
        return facts(view), str(view.untyped_storage().size())

    def probe(x):
        return view_of_freed(x), view_of_freed(x)

    assert while_tracing(probe, device) == while_tracing(probe, device, flag=False)


@pytest.mark.parametrize(
    ("disable", "double", "computed"),
    [((), by_kernel, 1), ("shapes", by_kernel, 3), ((), lambda x: x * 2, 3)],
)
def test_a_size_is_worked_out_once(disable, double, computed, device, monkeypatch):
    def probe(x):
        calls, stock = [], SymNode._mul
        monkeypatch.setattr(SymNode, "_mul", lambda *nodes: calls.append(1) or stock(*nodes))
        products = [x.shape[0] * 37 for _ in range(3)]
        return len(calls), len({id(p.node) for p in products}), [p.node.hint for p in products]

    inductor_dedup.install(strict=True, disable=disable)
    assert while_tracing(probe, device, double=double) == (computed, 3, [370] * 3)


@pytest.mark.parametrize(("disable", "computed"), [((), [True, False]), ("shapes", [True, True])])
def test_a_layout_is_worked_out_once(disable, computed, device, monkeypatch):
    def probe(x):
        calls, stock = [], torch._prims_common.is_contiguous
        monkeypatch.setattr(
            torch._prims_common, "is_contiguous", lambda *a, **k: calls.append(1) or stock(*a, **k)
        )
        for view in [x[None] for _ in range(2)]:
            calls.clear()
            assert _extract_tensor_metadata(view).memory_format == torch.contiguous_format
            yield bool(calls)

    inductor_dedup.install(strict=True, disable=disable)
    assert while_tracing(lambda x: list(probe(x)), device) == computed


def test_a_layout_seen_without_guards_still_gets_them_later(device, installed):
    def probe(x):
        env, (rows, columns) = x.fake_mode.shape_env, x.shape
        with env.suppress_guards():
            dense_by_luck = x.as_strided((rows, columns), (rows - 2, 1))
            _extract_tensor_metadata(dense_by_luck)
        before = len(env.guards)
        return _extract_tensor_metadata(dense_by_luck).memory_format, len(env.guards) - before

    assert while_tracing(probe, device) == while_tracing(probe, device, flag=False)


@pytest.mark.parametrize("seed", range(2))
def test_sizes_are_stocks_before_and_after_one_is_specialised(seed, device, installed):
    arithmetic = [operator.add, operator.sub, operator.mul, torch.sym_min, torch.sym_max]
    comparisons = [getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")]

    def results(rows, columns):
        draw, sizes = random.Random(seed), [rows, columns]
        for _ in range(40):
            left, right = draw.choice(sizes[:8]), draw.choice([*sizes[:8], 1, 1.0, 2])
            sizes.append(size := draw.choice(arithmetic)(left, right))
            for value in (size, draw.choice(comparisons)(left, right)):
                yield type(value), str(value), getattr(value, "node", None) and value.node.hint

    def probe(x):
        rows, columns = x.shape
        before = [*results(rows, columns), *results(rows, columns)]
        assert rows == columns + 2  # a guard, after which one stands for the other
        return before, [*results(rows, columns)]

    ours = while_tracing(probe, device)
    assert ours == while_tracing(probe, device, flag=False)
    assert ours[0][:80] != ours[1]


def test_a_fault_warns_once_and_stock_does_the_sums(device, monkeypatch):
    class Damaged(dict):
        def get(self, key):
            raise RuntimeError("damaged")

    stock = sym_arithmetic.memoise
    monkeypatch.setattr(
        sym_arithmetic, "memoise", lambda patches, _, guard: stock(patches, Damaged(a=1), guard)
    )
    inductor_dedup.install()
    with pytest.warns(FallbackWarning, match="shapes fell back") as caught:
        run_case(viewing(VIEWS[:2], device))
    assert [warning.category for warning in caught].count(FallbackWarning) == 1
