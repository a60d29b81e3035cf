"""Generated programs print the same, and fail the same, in a session as in CPython."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from worker.cpython import CPython, outcome

from coderuntime import Runtime

pytestmark = pytest.mark.stress

# `t` traces, so that a change in the order or number of evaluations shows in the output.
PRELUDE = """\
import asyncio, contextlib, math, operator
def t(value): print("t", value); return value
def gather(*values): return len(values)
async def later(value):
    await asyncio.sleep(0)
    return t(value)
class Box:
    def __init__(self): self.n, self._p = 1, 2
    def wait(self, value): return value
    def __enter__(self): print("enter"); return 3
    def __exit__(self, kind, error, tb): print("exit", kind); return kind is KeyError
a, b, _c, box, xs, d = 1, 2, 3, Box(), [4, 5, 6], {0: 7}
"""
NAMES = ["a", "b", "_c"]
TARGETS = [*NAMES, "box.n", "box._p", "xs[t(1)]", "d[t(a) % 2]"]
ATOMS = [*TARGETS, "0", "1", "-2", "7", "True"]
# E is an expression, N a name, T a target and B a block. Every value is an int, so that programs run on.
EXPRESSIONS = [
    "(E + E)", "(E - E)", "(E * E % 97)", "(E // E)", "(E < E <= E)", "(E and E)", "(E or E)", "(not E)",
    "(E if E else E)", "t(E)", "(N := E)", "(lambda N, k=E: k + E)(E)", "sum([E for N in range(2) if E])",
    "sum(E for N in xs[:2])", "len({E: E for N in (0, 1)})", "max(*[E, E], key=abs)", "len(f'{E!r:>4}{a=}')",
    "len('{0.n}{k}'.format(box, k=E))", "getattr(box, '_p', E)", "eval('a + b')", "math.floor(E / 2)",
    "operator.attrgetter('n')(box)", "box.wait(t(E))", "gather(t(E), *[t(E) for N in (1, 2)])",
    "box.wait.__self__.n", "(Box in Box.__subclasses__())", "[E, E][E]",
]  # fmt: skip
SIMPLE = [
    "T = E", "T = T = E", "T += E", "T ^= E", "T, T = E, E", "T, *xs[3:] = E, E", "N: int = E", "print(E, E)",
    "E", "assert E, E", "setattr(box, 'n', E)", "exec('b = a + 1')", "if E == 7: raise KeyError(E)",
    "if E == 7: del N", "from math import floor as f; print(f(E))",
]  # fmt: skip
COMPOUND = [
    "if E:\nB\nelse:\nB", "for T in range(2):\nB\n    if E: break\nelse:\nB",
    "for N in (0, 1):\n    if E: continue\nB", "with box as T:\nB", "with contextlib.suppress(Exception):\nB",
    "try:\nB\nexcept (ArithmeticError, LookupError, NameError) as e:\n    print(repr(e))\nelse:\nB",
    "try:\nB\nfinally:\nB", "try:\nB\nexcept* Exception as e:\n    print(e.exceptions)",
    "match E, E:\n  case (0, N) if E:\nB\n  case [int(), *_]:\nB",
    "def f(a, b=E, *, _c=E):\nB\n    return E\nprint(f(E))", "def f():\n    global a, b, _c\nB\nf()",
    "def g(a=1, b=2, _c=3):\n    yield E\nB\n    yield from [E]\nprint(list(g()))",
    "class K(Box):\n    k = 1\nB\nprint(K.k, K().n)",
    "async def h(a=1, b=2, _c=3):\n    T = await later(E)\nB\n"
    "    return await asyncio.gather(later(E), *[later(n) for n in xs[:2]])\n"
    "with contextlib.suppress(RuntimeError): print(asyncio.run(h()))",
]  # fmt: skip


def fill(random, templates, depth):
    template, text = random.choice(templates), ""
    for before, char, after in zip(f" {template}", template, f"{template[1:]} ", strict=False):
        if char not in "ENTB" or before.isalpha() or after.isalpha():
            text += char
        elif char == "B":
            # An event loop inside another is an error in CPython, and works here.
            text += textwrap.indent(block(random, depth - 1, COMPOUND[:-1]), "    ")
        elif char == "E":
            deeper = depth > 0 and random.random() < 0.5
            text += fill(random, EXPRESSIONS, depth - 1) if deeper else random.choice(ATOMS)
        else:
            text += random.choice(NAMES if char == "N" else TARGETS)
    return text


def block(random, depth, compound=COMPOUND):
    return "\n".join(
        fill(random, compound if depth > 0 and random.random() < 0.5 else SIMPLE, max(depth, 1))
        for _ in range(random.randint(1, 3))
    )


@st.composite
def programs(draw):
    random = draw(st.randoms(use_true_random=True))
    parts = [textwrap.indent(block(random, 2), "    ") for _ in range(4)]
    guarded = "".join(f"try:\n{part}\nexcept Exception as e: print(repr(e))\n" for part in parts)
    return f"{PRELUDE}{guarded}{block(random, 2)}\nprint(a, b, _c, vars(box), xs, d)\n"


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    with Runtime(audit=tmp_path_factory.mktemp("logs")) as runtime, CPython() as cpython:
        yield runtime, cpython


DRESSINGS = {
    "as it is": lambda source: source,
    "fenced and indented": lambda source: f"```python\n{textwrap.indent(source, '  ')}```",
    "with CRLF": lambda source: source.replace("\n", "\r\n"),
}


@given(programs(), st.sampled_from(sorted(DRESSINGS)))
def test_a_generated_program_behaves_as_in_cpython(both, source, dressing):
    runtime, cpython = both
    assert outcome(runtime.run(DRESSINGS[dressing](source))) == cpython.run(source)


@pytest.mark.slow
@given(programs())
def test_a_top_level_return_changes_nothing_before_it(both, source):
    runtime, cpython = both
    assert outcome(runtime.run(f"{source}return")) == cpython.run(source)
