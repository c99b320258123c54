"""What does and does not hit in the FX-graph and AOTAutograd caches."""

import copy
import types

import pytest
import torch
import triton
from cases import CASES, STATIC, Case, blocks, launch, launch_tuned, module, ramp, scale
from processes import python
from support import FLAG, TORCH, restart, run_case
from torch._dynamo.utils import counters
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table

import inductor_dedup
from inductor_dedup.caches import keys
from inductor_dedup.stages import STAGES
from inductor_dedup.tracing import graphs


def hits(case, *, same_indices=True, **compile_kwargs):
    """Hits in (AOTAutograd's, Inductor's) cache when `case` is compiled as if by a new process."""
    restart()
    if same_indices:
        kernel_side_table.reset_table()
    else:
        kernel_side_table.add_constant_args({})
    counters.clear()
    run_case(case, **compile_kwargs)
    return counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]


HIT, MISS = (1, 1), (0, 0)


def test_keys_are_stocks_only_when_the_flag_is_off(device):
    case = CASES["factory_copies"](device)
    assert hits(case) == MISS
    inductor_dedup.install(strict=True)
    assert hits(case, options={FLAG: False}) == HIT
    assert hits(case) == MISS
    assert hits(case) == HIT
    inductor_dedup.uninstall()
    assert hits(case) == HIT


def test_a_graph_without_user_kernels_keeps_stocks_keys(device):
    case = Case(lambda x: x.sin() + 1, lambda x: x.sin() + 1, [(ramp(50, device),)], None, STATIC)
    assert hits(case) == MISS
    inductor_dedup.install(strict=True, tuning="key")
    assert hits(case) == HIT


def test_stages_that_cannot_change_output_are_not_in_the_keys(device, installed):
    case = CASES["layer_scalar_outside_key"](device)
    assert hits(case) == MISS
    for stage in set(STAGES) - {"define", "views", "names", "scalars", "layers", "op_keys"}:
        inductor_dedup.install(disable=stage)
        assert hits(case) == HIT, stage


def test_kernels_that_the_key_cannot_see_are_still_ours(device):
    ops = module("""
        import torch
        from cases import blocks, launch_tuned, scale

        TABLE = [triton.autotune(blocks(size), key=[])(scale) for size in (64, 256)]

        @torch.library.triton_op("cache_keys::hidden", mutates_args=())
        def hidden(x: torch.Tensor) -> torch.Tensor:
            narrow, wide = map(torch.library.wrap_triton, TABLE)
            return launch_tuned(narrow, x, 2.0) + launch_tuned(wide, x + 1, 2.0)
    """)
    case = Case(lambda x: ops.hidden(x), lambda x: 4 * x + 2, [(ramp(256, device),)], 2, STATIC)
    assert run_case(case, check=False).definitions == [1]  # stock confuses the two, and caches that
    inductor_dedup.install(strict=True)
    assert hits(case) == MISS


def test_the_search_for_kernels_reads_each_module_once(device, installed):
    class Counted(types.ModuleType):
        reads = 0

        def __getattribute__(self, name):
            Counted.reads += name == "__dict__"
            return super().__getattribute__(name)

    names = [f"m{i}" for i in range(7)]
    modules = {name: Counted(name) for name in names}
    for each in modules.values():
        vars(each).update(modules, scale=scale)
    ops = module(f"""
        import torch
        from cases import launch

        @torch.library.triton_op("cache_keys::chained", mutates_args=())
        def chained(x: torch.Tensor) -> torch.Tensor:
            return launch(torch.library.wrap_triton({".".join(names)}.scale), x, 2.0)
    """)
    ops.m0 = modules["m0"]
    graph = torch.fx.Graph()
    graph.call_function(torch.ops.cache_keys.chained.default)
    Counted.reads = 0
    assert set(graphs.kernels_inside_ops(torch.fx.GraphModule({}, graph))) == {scale}
    assert Counted.reads == len(names)


@pytest.mark.skipif(TORCH < (2, 10), reason="stock itself never hits here")
def test_dynamos_cache_keeps_our_graphs_and_stocks_apart(tmp_path):
    code = """
        import os, torch, inductor_dedup
        from inductor_dedup import testing
        device = testing.enable()
        import triton
        from cases import blocks, ramp, scale
        from support import FLAG, restart
        from torch._dynamo.precompile_context import PrecompileContext
        from torch._dynamo.utils import counters

        narrow = triton.autotune(blocks(64), key=[])(scale)
        wide = triton.autotune(blocks(256), key=[])(scale)

        def doubled(kernel, x):  # without triton.cdiv, whose guards torch 2.11 cannot load again
            out = torch.zeros_like(x)
            kernel[lambda meta: (256 // meta["BLOCK"],)](x, out, 256, 2.0)
            return out

        def fn(x):  # stock confuses the two kernels
            return doubled(narrow, x) + doubled(wide, x + 1)

        def run(**options):
            restart()
            PrecompileContext.clear()
            counters.clear()
            x = ramp(256, device)
            is_right = torch.allclose(torch.compile(fn, options=options)(x), 4 * x + 2)
            torch.compiler.save_cache_artifacts()
            print(f"{is_right},{counters['stats']['unique_graphs']}")

        run()
        os.environ["INDUCTOR_DEDUP"] = "0"
        inductor_dedup.install(strict=True)
        run(**{FLAG: True})
        run()
        inductor_dedup.uninstall()
        del os.environ["INDUCTOR_DEDUP"]
        inductor_dedup.install(strict=True)
        run()
        run(**{FLAG: False})
        inductor_dedup.uninstall()
        run()
    """
    printed = python(code, env={"TORCH_CACHING_PRECOMPILE": "1"}, folder=tmp_path).stdout.split()
    assert printed == ["False,1", "True,1", "False,0", "True,0", "False,0", "False,0"]


def test_our_settings_and_source_are_in_the_keys(device, installed, monkeypatch):
    case = CASES["factory_copies"](device)
    assert hits(case) == MISS
    inductor_dedup.install(tuning="key")
    assert hits(case) == MISS
    inductor_dedup.install(disable="define")
    assert hits(case) == MISS
    inductor_dedup.install(tuning="size", disable=())
    assert hits(case) == HIT
    monkeypatch.setattr(keys, "_own_source", lambda: "the next release")
    assert hits(case) == MISS


def tuned_case(device, sizes=(16, 32), **declared):
    tuned = triton.autotune(blocks(*sizes), **{"key": ["n"], **declared})(scale)

    def fn(x):
        return launch_tuned(tuned, x, 2.0)

    return Case(fn, lambda x: 2 * x, [(ramp(16, device),)], 1, STATIC)


@pytest.mark.parametrize(
    "edit",
    [
        {"key": ["gain"]},
        {"restore_value": ["out"]},
        {"reset_to_zero": ["out"]},
        {"sizes": (32, 16)},
    ],
)
def test_editing_the_declaration_misses(edit, device, installed):
    assert hits(tuned_case(device)) == MISS
    assert hits(tuned_case(device)) == HIT
    assert hits(tuned_case(device, **edit)) == MISS


def test_editing_the_key_of_a_kernel_inside_a_triton_op_misses(device, installed):
    ops = module("""
        import torch
        from cases import blocks, scale

        tuned = triton.autotune(blocks(16, 32), key=["n"])(scale)

        @torch.library.triton_op("cache_keys::doubled", mutates_args=())
        def doubled(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            torch.library.wrap_triton(tuned)[(1,)](x, out, 16, 2.0)
            return out
    """)
    case = Case(lambda x: ops.doubled(x), lambda x: 2 * x, [(ramp(16, device),)], 1, STATIC)
    assert (hits(case), hits(case)) == (MISS, HIT)
    ops.tuned.keys = ["gain"]
    assert hits(case) == MISS


def test_separate_compiles_keep_their_indices(device, installed):
    assert hits(CASES["factory_copies"](device)) == MISS
    assert hits(CASES["factory_copies"](device), same_indices=False) == (0, 1)


def bump_then_multiply(x, y):
    scale[(1,)](x, x, 16, 100.0, BLOCK=16)
    return (x @ y).float()


def as_fragments(*calls):
    """Compiles one traced graph once for each call, as a backend that splits a model does.

    A call is the context to compile in, and a function from two tensors to the fragment's inputs.
    """
    compiled = []

    def backend(gm, inputs):
        for context, arrange in calls:
            fragment = copy.deepcopy(gm)
            for node in fragment.graph.nodes:
                if "constant_args_idx" in node.kwargs:  # as a later launch would have
                    constants = kernel_side_table.get_constant_args(
                        node.kwargs["constant_args_idx"]
                    )
                    index = kernel_side_table.add_constant_args(constants)
                    node.update_kwarg("constant_args_idx", index)
            fragment.recompile()
            with context:
                compiled.append(
                    torch._inductor.standalone_compile(
                        fragment, arrange(*inputs), dynamic_shapes="from_example_inputs"
                    )
                )
        return gm

    return backend, compiled


APART, SAME = (lambda x, y: [x, y]), (lambda x, y: [x, x.view(4, 4)])


@pytest.mark.parametrize(
    ("disable", "dtype", "arrange", "shared"),
    [
        ((), torch.float16, APART, 1),
        ("aot_key", torch.float16, APART, 0),
        ((), torch.bfloat16, APART, 0),
        ((), torch.float16, SAME, 0),
    ],
)
def test_fragments_of_one_compile_share_a_key_only_if_alike(
    disable, dtype, arrange, shared, device
):
    inductor_dedup.install(strict=True, disable=disable)
    calls = (torch.autocast(device, torch.float16), APART), (torch.autocast(device, dtype), arrange)
    backend, compiled = as_fragments(*calls)

    def inputs():
        return torch.full((4, 4), 1.0, device=device), torch.full((4, 4), 2.0, device=device)

    counters.clear()
    with torch.no_grad():
        torch.compile(bump_then_multiply, backend=backend, **STATIC)(*inputs())
        assert counters["aot_autograd"]["autograd_cache_hit"] == shared
        with torch.autocast(device, dtype):
            expected = bump_then_multiply(*arrange(*inputs()))
        torch.testing.assert_close(compiled[1](*arrange(*inputs()))[0], expected)


def test_graphs_that_differ_only_in_the_side_table_do_not(device, installed):
    for gain in (2.0, 3.0, 3):
        scope = {"launch": launch, "scale": scale}
        fn = eval(f"lambda x: launch(scale, x, {gain})", scope)
        case = Case(fn, lambda x, gain=gain: gain * x, [(ramp(50, device),)], 1, STATIC)
        assert hits(case, same_indices=False) == MISS


def test_training_graphs_keep_their_indices(device, installed):
    case = CASES["forward_and_backward"](device)
    assert hits(case) == MISS
    assert hits(case, same_indices=False) == (0, 2)
