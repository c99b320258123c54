"""A frame that a later process could not check is traced at each start, and the report says why."""

import pytest
import torch
from restarts import needs_traces

import inductor_dedup

pytestmark = needs_traces

OP = """
    {setup}
    @torch.library.triton_op("restarts::refused", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(scale)[(1,)](x, out, 16, float({gain}), BLOCK=16)
        return out
    model = lambda x: op(x) + 1
"""
REFUSED = {
    "its backend is not plain Inductor": ("model = lambda x: x + 1", {"backend": "eager"}),
    "it draws from Python's random": "import random\nmodel = lambda x: x + random.randint(1, 1)",
    "it calls os.environ.__len__": "model = lambda x: x + len(os.environ)",
    "it calls hidden": """
        @torch.compiler.allow_in_graph
        def hidden(x):
            return x + 1
        model = lambda x: hidden(x)
    """,
    "sizes is assumed constant, and gives an object": """
        @torch.compiler.assume_constant_result
        def sizes():
            return [1, 2]
        model = lambda x: x + sizes()[1]
    """,
    "it passes a function to a call that Dynamo makes for real": """
        PATTERN, word = re.compile("a"), lambda match: "ab"
        model = lambda x: x + len(PATTERN.sub(word, "a"))
    """,
    "a test against the protocol Gated looks into its object": """
        import typing
        @typing.runtime_checkable
        class Gated(typing.Protocol):
            gate: object
        BLOCK = torch.nn.Module()
        model = lambda x: x + isinstance(BLOCK, Gated)
    """,
    "it calls id()": "model = lambda x: x + (id(math) > 0)",
    "it makes a string of a Cold": """
        class Cold:
            def __str__(self):
                return "cold"
        COLD = Cold()
        model = lambda x: x + len(str(COLD))
    """,
    "post_grad_custom_post_pass is set, and runs the program's code in the compiler": (
        "model = lambda x: x + 1",
        {"options": {"post_grad_custom_post_pass": lambda graph: None}},
    ),
    "the code of the op restarts::refused uses environ": OP.format(
        setup="", gain="os.environ.get('GAIN', 2)"
    ),
    "the code of the op restarts::refused uses getattr": OP.format(
        setup="", gain="getattr(math, 'p' + 'i')"
    ),
    "the code of the op restarts::refused uses time": OP.format(
        setup="import time", gain="time.time() > 0"
    ),
    "it would hold a string that it has read or computed": """
        WORD, SEEN = "".join(map(chr, range(65, 75))), []
        def model(x):
            SEEN.append(WORD.lower()) if not SEEN else None
            return x + 1
    """,
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusal(program, tmp_path, reason):
    source, compiling = (
        REFUSED[reason] if isinstance(REFUSED[reason], tuple) else (REFUSED[reason], {})
    )
    start = program(source).start(compiling=compiling)
    assert start.reasons("not_stored") == [reason]
    assert f"was not stored: {reason}." in str(start.report)
    assert len(list(tmp_path.rglob("*.trace"))) == start.total("compiles") - 1


@pytest.mark.parametrize("read", ["TABLE[WORD]", "TABLE.get(WORD[1:], 1)", "len([*TABLE][0])"])
def test_a_private_key_of_a_dict(program, tmp_path, read):
    program(f"TABLE = {{}}\nmodel = lambda x: x + {read}").start("TABLE[WORD := 'hf_Secret7'] = 1")
    assert not [path for path in tmp_path.rglob("*.trace") if b"Secret7" in path.read_bytes()]


def test_a_training_graph_waits_for_its_backward_pass(program, device):
    compiled = torch.compile(program("model = lambda x: x.sin()").load().model)
    result = compiled(torch.ones(4, device=device, requires_grad=True))
    (frame,) = inductor_dedup.report().frames
    assert (frame.stored, "backward pass" in frame.not_stored_because) == (0, True)
    result.sum().backward()
    (frame,) = inductor_dedup.report().frames
    assert (frame.stored, frame.not_stored_because) == (1, None)
