"""Places that a program may keep a number in, and a seeded generator of programs that use them.

Each has the source that sets it up, an expression that reads it, and an edit that changes it from
outside the file. Most are read by Dynamo without a guard.
"""

import random
import textwrap
from typing import NamedTuple


class Place(NamedTuple):
    setup: str
    read: str
    edit: str


def _class(name, *lines, base=""):
    return f"class {name}({base}):\n" + "".join(f"    {line}\n" for line in lines)


PLACES = {
    "global": Place("GAIN = 2.0", "GAIN", "GAIN = 3.0"),
    "tuple": Place("PAIR = (1, (2, 3))", "PAIR[1][1]", "PAIR = (1, (2, 4))"),
    "dict": Place("TABLE = {'a': 1}", "TABLE.get('b', 2)", "TABLE['b'] = 5"),
    "order of a dict": Place(
        "ORDER = {'a': 1, 'b': 2}", "next(iter(ORDER.values()))", "ORDER = {'b': 2, 'a': 1}"
    ),
    "frozenset": Place("SOME = frozenset('ab')", "('c' in SOME)", "SOME = frozenset('ac')"),
    "same list": Place("ONE, TWO = [1], [1]", "(ONE is TWO)", "TWO = ONE"),
    "same object": Place(
        _class("Plain", "pass") + "FIRST, SECOND = Plain(), Plain()",
        "(FIRST is SECOND)",
        "SECOND = FIRST",
    ),
    "class attribute": Place(_class("Fixed", "depth = 3"), "Fixed.depth", "Fixed.depth = 4"),
    "list on a class": Place(_class("Rows", "all = [1, 2]"), "Rows().all[1]", "Rows.all[1] = 7"),
    "inherited": Place(
        _class("Parent", "def get(self): return 1") + _class("Child", "pass", base="Parent"),
        "Child().get()",
        "Child.get = lambda self: 2",
    ),
    "super": Place(
        _class("Lower", "def get(self): return 1")
        + _class("Upper", "def get(self): return super().get() + 1", base="Lower"),
        "Upper().get()",
        "Lower.get = lambda self: 5",
    ),
    "property": Place(
        _class("Gauge", "level = property(lambda self: 1)") + "GAUGE = Gauge()",
        "GAUGE.level",
        "Gauge.level = property(lambda self: 2)",
    ),
    "special method": Place(
        _class("Sized", "def __len__(self): return 2") + "SIZED = Sized()",
        "len(SIZED)",
        "Sized.__len__ = lambda self: 3",
    ),
    "closure of a method": Place(
        "def method(k): return lambda self: k\n" + _class("Closed", "get = method(1)"),
        "Closed().get()",
        "Closed.get = method(2)",
    ),
    "absent attribute": Place(
        _class("Bare", "pass") + "BARE = Bare()", "hasattr(BARE, 'extra')", "BARE.extra = 1"
    ),
    "closure": Place(
        "def make(k): return lambda: k\nclosed = make(1)", "closed()", "closed = make(2)"
    ),
    "default": Place("def default(k=1): return k", "default()", "default.__defaults__ = (2,)"),
    "keyword default": Place(
        "def keyword(*, k=1): return k", "keyword()", "keyword.__kwdefaults__['k'] = 2"
    ),
    "code": Place(
        "def swapped(): return 1", "swapped()", "swapped.__code__ = (lambda: 2).__code__"
    ),
    "second name": Place(
        "def named(): return 1\nalias = named", "named() + alias()", "alias = int"
    ),
    "attribute of a function": Place(
        "def marked(): pass\nmarked.level = 1", "marked.level", "marked.level = 2"
    ),
    "signature": Place(
        "def signed(a, b=1): pass",
        "inspect.signature(signed).parameters['b'].default",
        "def signed(a, b=2): pass",
    ),
    "partial": Place(
        "part = functools.partial(operator.add, 1)",
        "part(1)",
        "part = functools.partial(operator.mul, 1)",
    ),
    "cached function": Place(
        "STEP = 1\n@functools.cache\ndef cached(): return STEP", "cached()", "STEP = 2"
    ),
    "enum": Place(
        "Kind = enum.Enum('Kind', {'A': 1})", "Kind.A.value", "Kind = enum.Enum('Kind', {'A': 2})"
    ),
    "namedtuple": Place(
        "Point = collections.namedtuple('Point', 'a b', defaults=[1])",
        "Point(0).b",
        "Point = collections.namedtuple('Point', 'a b', defaults=[2])",
    ),
    "dataclass": Place(
        "@dataclasses.dataclass\n" + _class("Fields", "size: int = 1"),
        "Fields().size",
        "Fields.__init__.__defaults__ = (2,)",
    ),
    "frozen dataclass": Place(
        "@dataclasses.dataclass(frozen=True)\n" + _class("Cold", "size: int") + "COLD = Cold(1)",
        "COLD.size",
        "COLD = Cold(2)",
    ),
    "abstract class": Place(
        _class("Abstract", "pass", base="abc.ABC") + _class("Loose", "pass") + "LOOSE = Loose()",
        "isinstance(LOOSE, Abstract)",
        "Abstract.register(Loose)",
    ),
    "pattern": Place("WORD = re.compile('a')", "len(WORD.pattern)", "WORD = re.compile('abc')"),
    "dtype": Place("TYPE = torch.float16", "torch.finfo(TYPE).bits", "TYPE = torch.float32"),
    "constant of Python's": Place("", "math.pi", "patch(math, 'pi', 3.0)"),
    "absent from a module": Place("", "hasattr(math, 'extra')", "patch(math, 'extra', 1)"),
    "caught absence": Place(
        "def tried():\n    try: return math.extra\n    except AttributeError: return 1",
        "tried()",
        "patch(math, 'extra', 2)",
    ),
    "unset slot": Place(
        _class("Slotted", "__slots__ = ('a',)")
        + "SLOTTED = Slotted()\ndef slot():\n    try: return SLOTTED.a\n"
        "    except AttributeError: return 1",
        "slot()",
        "SLOTTED.a = 2",
    ),
    "all attributes": Place(
        "SPACE = types.SimpleNamespace(a=1)", "len(vars(SPACE))", "SPACE.b = 1"
    ),
    "order of a set": Place("NUMBERS = set([0, 8])", "list(NUMBERS)[0]", "NUMBERS = set([8, 0])"),
    "name of a class": Place(
        _class("Named", "pass"), "len(Named.__name__)", "Named.__name__ = 'Renamed'"
    ),
    "subscripted class": Place(
        "ITEMS = {'a': 1}\n"
        + _class("Index", "def __class_getitem__(cls, key): return ITEMS[key]"),
        "Index['a']",
        "ITEMS['a'] = 2",
    ),
    "text of an enum": Place(
        "TEXT = 'a'\n"
        + _class("Shown", "A = 1", "def __str__(self): return TEXT", base="enum.Enum"),
        "len(f'{Shown.A}')",
        "TEXT = 'abc'",
    ),
    "metaclass": Place(
        "VERDICT = False\n"
        + _class(
            "Judge",
            "def __instancecheck__(cls, value): return VERDICT",
            "__subclasscheck__ = __instancecheck__",
            base="type",
        )
        + _class("Judged", "pass", base="metaclass=Judge"),
        "isinstance(1, Judged)",
        "VERDICT = True",
    ),
    "pytree node": Place(
        "from torch.utils import _pytree\n@dataclasses.dataclass\n"
        + _class("Node", "a: torch.Tensor")
        + "def twice(leaf): return 2 * leaf if isinstance(leaf, torch.Tensor) else leaf",
        "_pytree.tree_map(twice, [Node(x)])[0].a",
        "_pytree.register_pytree_node(Node, lambda n: ([n.a], None), lambda a, _: Node(*a))",
    ),
    "builtin": Place("", "abs(-1)", "abs = operator.pos"),
    "variable": Place("", "int(os.environ.get('PLACE', 1))", "setenv('PLACE', '2')"),
    "computed variable": Place(
        "PREFIX = 'place'", "(PREFIX.upper() + '_2' in os.environ)", "setenv('PLACE_2', '')"
    ),
    "getenv": Place("", "len(os.getenv('PLACE_3', 'a'))", "setenv('PLACE_3', 'abc')"),
    "assumed": Place(
        "STATE = [1]\n@torch.compiler.assume_constant_result\ndef assumed(k): return STATE[0] * k",
        "assumed(2)",
        "STATE[0] = 2",
    ),
    "backend flag": Place(
        "",
        "torch.backends.cuda.flash_sdp_enabled()",
        "patch(torch.backends.cuda, 'flash_sdp_enabled', lambda: False)",
    ),
    "function of torch's": Place("", "F.silu(x)", "patch(F, 'silu', torch.cos)"),
    "function under a module": Place(
        "RELU = torch.nn.ReLU()", "RELU(x)", "patch(F, 'relu', lambda x, inplace: x + 1)"
    ),
    "method of Tensor": Place("", "x.tanh()", "patch(torch.Tensor, 'tanh', lambda x: x + 2)"),
    "hook": Place(
        "SAME = torch.nn.Identity()",
        "SAME(x)",
        "SAME.register_forward_hook(lambda module, given, result: result + 1)",
    ),
    "forward of an instance": Place(
        "TANH = torch.nn.Tanh()", "TANH(x)", "TANH.forward = torch.sin"
    ),
    "tensor": Place(
        "BIAS = torch.ones((), device=DEVICE)", "BIAS / 2", "BIAS = BIAS.to(torch.int32) * 4"
    ),
}

WAYS = (  # for frame `{n}` to get at the expression
    "def step{n}(x):\n    return x + ({read})",
    "def step{n}(x):\n    x = x * 0.5\n    torch._dynamo.graph_break()\n    return x + ({read})",
    "def step{n}(x):\n    held = {read}\n    torch._dynamo.graph_break()\n    return x + held",
    "def step{n}(x):\n    return launch(scale, (lambda x: x + ({read}))(x), 0.5)",
    "class Step{n}:\n    def __call__(self, x):\n        return x + ({read})\n"
    "def step{n}(x):\n    return Step{n}()(x)",
    "class Step{n}(torch.nn.Module):\n    def forward(self, x):\n        return x + ({read})\n"
    "step{n} = Step{n}()",
    "@torch.no_grad()\ndef step{n}(x):\n    return x + ({read})",
)


def source_of(places, ways):
    """A program whose model reads each place in one of the `WAYS`."""
    steps = [
        f"{PLACES[place].setup}\n{way.format(n=n, read=PLACES[place].read)}\n"
        for n, (place, way) in enumerate(zip(places, ways, strict=True))
    ]
    calls = "".join(f"x = step{n}(x)\n" for n in range(len(steps)))
    return "".join(steps) + f"def model(x):\n{textwrap.indent(calls + 'return x', '    ')}\n"


def random_program(seed, count=4):
    """Its source, and the edits that it notices."""
    chance = random.Random(seed)
    places = chance.sample(sorted(PLACES), count)
    source = source_of(places, chance.choices(WAYS, k=count))
    return source, [PLACES[place].edit for place in places]
