"""A session that was loaded from a checkpoint acts as the live one did.

Each case is code that makes something, and a later snippet that looks at it.
"""

import collections
import importlib.util
import sys
import textwrap

import pytest
from sessions import EVERYTHING, kit

from coderuntime import Capability, Runtime
from coderuntime.audit.replay import replay
from coderuntime.capabilities import Files, Shell

PLAIN = {
    "functions see later assignments": (
        "rate = 2\ndef price(n): return n * rate + later\ndef bump():\n    global rate\n    rate += 1",
        "later = 100\nbump()\n(price(1), rate)",
    ),
    "closures share their cells": (
        """
        def counter():
            n = 0
            def up():
                nonlocal n
                n += 1
            def fact(k): return k * fact(k - 1) if k else 1
            return up, lambda: n, fact
        up, read, fact = counter()
        up()
        """,
        "up()\n(read(), fact(5), up.__qualname__)",
    ),
    "shared references": (
        "a = [1]\nb = {'a': a, 'again': (a,)}\na.append(b)\n"
        "keys = b.keys()\nadd = a.append\nhere = globals()",
        "add(2)\nb['new'] = 1\n(b['a'] is a, b['again'][0] is a, a[1] is b, len(a),"
        " [*keys], here is globals())",
    ),
    "the order of variables": (
        "z = [1]\nimport math\ny = 2",
        "[name for name in globals() if name[0] != '_']",
    ),
    "classes": (
        """
        import abc
        made = []
        class Meta(abc.ABCMeta):
            def __init__(cls, *args, **kw): made.append(cls.__name__)
        class Base(metaclass=Meta):
            kinds = []
            def __init_subclass__(cls, tag): Base.kinds.append(tag)
            @abc.abstractmethod
            def area(self): ...
            def name(self): return 'base'
        class Square(Base, tag='s'):
            zeta, alpha = 1, 2
            def area(self): return 4
            def name(self): return super().name() + '!'
            @property
            def side(self): return 2
            @classmethod
            def make(cls): return cls()
        class Slotted:
            __slots__ = ('x', '__hidden')
        Base.register(Slotted)
        square, slotted = Square(), Slotted()
        slotted.x = 1
        """,
        """
        class Third(Base, tag='t'): pass
        try: Third()
        except TypeError: abstract = True
        (made, Base.kinds, isinstance(square, Base), type(Square.make()) is type(square), square.name(),
         abstract, square.side, slotted.x,
         hasattr(slotted, '__dict__'), isinstance(slotted, Base), [*vars(Square)][:4])
        """,
    ),
    "instances that pickle would trip over": (
        """
        class Wrapper:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        class Keyed:
            def __new__(cls, key): return super().__new__(cls)
            def __init__(self, key): self.key = key
            def __hash__(self): return self.key
            def __eq__(self, other): return self.key == other.key
        Keyed.all = {Keyed(1): 'one'}
        class Counting(dict):
            def __init__(self): self.writes = 0
            def __setitem__(self, key, value):
                self.writes += 1
                super().__setitem__(key, value)
        class Failed(Exception):
            def __init__(self, code, why):
                super().__init__(f'{code}: {why}')
                self.code = code
        wrapper, counting = Wrapper('text'), Counting()
        counting['a'] = 1
        try: raise Failed(4, 'no') from KeyError('k')
        except Failed as caught: error = caught
        """,
        "(wrapper.upper(), Keyed.all[Keyed(1)], counting.writes, dict(counting), str(error), error.code,"
        " repr(error.__cause__))",
    ),
    "dataclasses and typing": (
        """
        import dataclasses, collections, typing
        from dataclasses import dataclass, field
        T, Id = typing.TypeVar('T'), typing.NewType('Id', int)
        @dataclass(order=True)
        class Line(typing.Generic[T]):
            sku: str
            tags: list = field(default_factory=list)
        @dataclass(frozen=True, slots=True)
        class Point:
            x: int = 0
        class Pair(typing.NamedTuple):
            left: int
            right: int = 2
        class Row(typing.TypedDict):
            id: Id
        @typing.runtime_checkable
        class HasX(typing.Protocol):
            x: int
        Old = collections.namedtuple('Old', 'a b')
        line, points, pair, old = Line('a'), {Point(1)}, Pair(1), Old(1, 2)
        """,
        """
        @dataclass
        class Longer(Line):
            more: int = 0
        (repr(Longer('b')), line < Line('b'), dataclasses.asdict(line), Point(1) in points, repr(pair), Id(3),
         repr(old._replace(a=5)), isinstance(old, Old),
         dataclasses.fields(Line)[0].default is dataclasses.MISSING,
         Row(id=1), isinstance(Point(), HasX), repr(Line[int]))
        """,
    ),
    "enums": (
        """
        import enum
        class Colour(enum.Enum):
            RED = 1
            CRIMSON = 1
            BLUE = enum.auto()
            def loud(self): return self.name + '!'
        class Planet(enum.Enum):
            EARTH = (5.9, 6.3)
            def __init__(self, mass, radius): self.mass = mass
        class Right(enum.IntFlag):
            R = 1
            W = 2
        class Kind(enum.StrEnum):
            A = 'a'
        chosen, both, counts = Colour.BLUE, Right.R | Right.W, {Colour.RED: 1, Kind.A: 2}
        """,
        "(chosen is Colour(2), Colour.CRIMSON is Colour.RED, chosen.loud(), Planet.EARTH.mass, repr(both),"
        " both is Right(3), counts[Colour['RED']], counts['a'], [each.name for each in Colour])",
    ),
    "the order of sets": (
        """
        names = {f'order-{n}' for n in range(300)}
        names -= {f'order-{n}' for n in range(0, 300, 3)}
        numbers = set(range(0, 4000, 64))
        numbers.pop()
        frozen = frozenset(names)
        def literal(): return [each for each in {'a', 'b', 'c', 'd', 'e', 'f', 'g'}]
        """,
        "names.add('order-3')\n([*names], [*frozen], numbers.pop(), 'order-4' in names, literal())",
    ),
    "modules keep their restricted views": (
        "import os, json, math, xml.etree.ElementTree\nfrom os import environ, getenv\n"
        "from time import time\nmath.answer = 42\nenviron['MODE'] = 'test'\nopener = open",
        "import os as again, time as clock\n(again is os, hasattr(os, 'system'), hasattr(json, 'codecs'),"
        " math.answer, getenv('MODE'), environ is os.environ, time is clock.time, opener is open,"
        " xml.etree.ElementTree.fromstring('<a/>').tag)",
    ),
    "functions keep the restricted builtins": (
        "def risky():\n    import socket",
        "try: risky()\nexcept ImportError as error: said = str(error)\nsaid",
    ),
    "caps": (
        "tools, shop, echo = caps, caps.kit, caps.kit.echo\nmany = echo.map\n"
        "def ask(n): return caps.kit.echo(n)\ndenied = PermissionDenied",
        "(tools is caps, shop is caps.kit, echo(1), many([2, 3]), ask(4), denied is PermissionDenied)",
    ),
    "the last value and output": ("kept = 1\nprint('said')\n[1, 2]", "(_result, _output)"),
    "random numbers": (
        "import random, secrets, uuid, tempfile\nrandom.seed(7)\nown = random.Random(3)\n"
        "roll = random.random\nroll(), own.random(), random.gauss()",
        "(roll(), random.random(), own.random(), random.gauss())",
    ),
    "settings": (
        """
        import calendar, csv, decimal, logging, os, sys, time, warnings
        context = decimal.getcontext()
        context.prec = 5
        os.makedirs('/tmp/work')
        os.chdir('/tmp/work')
        with open('note.txt', 'w') as file: file.write('kept')
        os.environ['TZ'] = 'Asia/Tokyo'
        time.tzset()
        sys.setrecursionlimit(1234)
        csv.register_dialect('pipes', delimiter='|')
        calendar.setfirstweekday(6)
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format='> %(message)s')
        warnings.simplefilter('error')
        """,
        """
        logging.info('hello')
        try: warnings.warn('w')
        except UserWarning: raised = True
        (str(decimal.Decimal(1) / 3), context is decimal.getcontext(), os.getcwd(),
         open('note.txt').read(), raised,
         time.localtime(0).tm_hour, time.tzname, sys.getrecursionlimit(), [*csv.reader(['a|b'], 'pipes')],
         calendar.firstweekday(), file.closed, file.name)
        """,
    ),
    "what everyday code leaves behind": (
        """
        import collections, contextlib, csv, functools, io, re, sqlite3, struct, tempfile, threading
        with open('rows.csv', 'w', newline='') as out:
            writer = csv.DictWriter(out, ['a'])
            writer.writeheader()
        with open('rows.csv') as source:
            reader = csv.reader(source)
            next(reader)
        going = csv.reader(io.StringIO('1\\n2\\n'))
        next(going)
        for found in re.finditer(r'(\\d)', 'a1b2'): pass
        squares = (n * n for n in range(3))
        total, lock, layout = sum(squares), threading.Lock(), struct.Struct('<H')
        db = sqlite3.connect(':memory:')
        db.row_factory = sqlite3.Row
        cursor = db.execute('select 1 as one')
        row = cursor.fetchone()
        db.close()
        with tempfile.NamedTemporaryFile() as temporary: pass
        ordered = collections.OrderedDict(a=1)
        names = ordered.keys()
        @contextlib.contextmanager
        def quiet(): yield 5
        @functools.singledispatch
        def show(value): return 'any'
        show.register(int, lambda value: 'int')
        """,
        """
        with quiet() as five, lock: ordered['b'] = 2
        (out.closed, reader.line_num, next(going), going.line_num, found.span(1), [*squares], layout.size,
         row['one'], five, show(1), show(''), [*names], temporary.closed)
        """,
    ),
    "caches": (
        """
        import functools
        @functools.cache
        def fib(n):
            print(n)
            return n if n < 2 else fib(n - 1) + fib(n - 2)
        @functools.lru_cache(2, typed=True)
        def look(key, *, deep=False):
            print(key)
            return [key]
        fib(5), look('a'), look('b', deep=True), look('a')
        """,
        "(fib(6), look('c'), look('a'), look('b', deep=True), fib.__name__)",
    ),
    "modules of the workspace": (
        """
        import os
        os.makedirs('shop', exist_ok=True)
        with open('shop/tax.py', 'w') as file:
            file.write('import dataclasses\\nRATE = 2\\n@dataclasses.dataclass\\nclass Bill:\\n'
                       '    net: int\\n'
                       'def gross(bill): return bill.net * RATE\\nprint("loading")')
        from shop.tax import Bill, gross
        import shop.tax
        bill = Bill(5)
        """,
        "import shop.tax as again\nshop.tax.RATE = 3\n"
        "(gross(bill), isinstance(bill, again.Bill), again is shop.tax)",
    ),
    "named tuples from a call": (
        "row = caps.rows.first()",
        "(row.name, type(row) is type(caps.rows.first()))",
    ),
    "skills": ("import tariff\nduty = tariff.duty", "import tariff as again\nagain.RATE = 3\nduty(2)"),
    "modes and times in /tmp": (
        "import os\nos.mkdir('/tmp/d')\nopen('/tmp/d/a', 'w').close()\nos.chmod('/tmp/d/a', 0o750)\n"
        "os.utime('/tmp/d/a', (1, 2))\nos.utime('/tmp/d', (3, 4))",
        "[(os.stat(each).st_mode, os.stat(each).st_mtime) for each in ('/tmp/d', '/tmp/d/a')]",
    ),
    "the environment of programs": (
        "import os, subprocess\nos.environ['MODE'] = 'test'",
        "try: subprocess.run('env')\nexcept PermissionDenied as error: said = str(error)\nsaid",
    ),
    "HTTP clients": (
        "import httpx\nclient = httpx.Client(headers={'a': 'b'})\nreply = httpx.Response(200, json=[1])",
        "(client.headers['a'], reply.json(), client.build_request('GET', 'http://a.test/').url.host)",
    ),
    "tracebacks quote old lines": ("def fail(n):\n    return 1 / n  # the old line", "fail(0)"),
    "async functions": ("async def twice(n): return await caps.kit.echo(n) * 2", "await twice(2)"),
}
if sys.version_info >= (3, 12):
    PLAIN["type parameters"] = (
        "type Rows[T] = list[T]\nclass Box[T]:\n    item: T\n    def get[U](self, u: U) -> U: return u",
        "(repr(Rows.__value__), Box[int]().get(1), repr(Box.__annotations__))",
    )

DATA = {
    "arrays and their views": (
        "import numpy as np\ngrid = np.arange(12.).reshape(3, 4)\ncolumn = grid[:, 1]\nnp.random.seed(1)\n"
        "rand, own = np.random.rand, np.random.default_rng(2)\nrand(), own.random()\n"
        "np.set_printoptions(precision=2)",
        "column[0] = 1 / 3\n(str(grid[0]), rand(), np.random.rand(), own.random())",
    ),
    "frames stay apart": (
        """
        import pandas as pd
        df = pd.DataFrame({'name': ['a', 'b'], 'n': [1, 2], 'kind': pd.Categorical(['x', 'y'])})
        names, numbers, kinds, top, same = df['name'], df['n'], df['kind'], df[:1], df
        groups, rows = df.groupby('name'), list(df.itertuples())
        pd.set_option('display.float_format', lambda x: f'{x:.1f}!')
        pd.DataFrame.double = lambda self: self.n * 2
        """,
        "names[0], numbers[0], kinds[0], top.loc[0, 'n'] = 'z', 9, 'y', 7\n"
        "(df.to_csv(), same is df, str(df.double() / 3), groups.n.sum().to_dict(), rows[1].name)",
    ),
    "a frame that crosses by descriptor": (
        "import numpy as np, pandas as pd\ntotal = sum(range(10**7))\n"
        "big = pd.DataFrame({'x': np.arange(150_000.)})",
        "big.loc[0, 'x'] = 5\nfloat(big.x.sum())",
    ),
    "open figures": (
        "import matplotlib.pyplot as plt\nplt.rcParams['lines.linewidth'] = 7\n"
        "plt.figure(5)\nplt.plot([1, 2])\nn = 1",
        "(plt.get_fignums(), len(plt.gca().lines), plt.plot([3])[0].get_linewidth())",
    ),
    "fitted models": (
        "from sklearn.linear_model import LinearRegression\nfrom sklearn.pipeline import make_pipeline\n"
        "from sklearn.base import BaseEstimator, TransformerMixin\n"
        "class Twice(TransformerMixin, BaseEstimator):\n    def fit(self, X, y=None): return self\n"
        "    def transform(self, X): return [[2 * x for x in row] for row in X]\n"
        "model = make_pipeline(Twice(), LinearRegression()).fit([[1], [2]], [3, 5])",
        "round(float(model.predict([[3]])[0]), 6)",
    ),
}


def open_runtime(folder, imports=()):
    (folder / "work").mkdir()
    (skills := folder / "skills").mkdir()
    (skills / "tariff.py").write_text("RATE = 2\ndef duty(n): return n * RATE")
    rows = Capability("rows", "Rows.")
    rows.action(name="first")(lambda: collections.namedtuple("Row", "name")("a"))
    capabilities = [kit(), rows, Files(folder / "work"), Shell(folder / "work")]
    return Runtime(capabilities, policy=EVERYTHING, audit=folder / "logs", imports=imports, skills=skills)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with open_runtime(tmp_path_factory.mktemp("plain")) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    imports = [name for name in ("pandas", "matplotlib", "sklearn") if importlib.util.find_spec(name)]
    imports += ["sklearn.pipeline"] * ("sklearn" in imports)  # Or each worker would load it.
    with open_runtime(tmp_path_factory.mktemp("data"), imports) as runtime:
        yield runtime


def check(runtime, make, look):
    make, look = textwrap.dedent(make), textwrap.dedent(look)
    with runtime.session() as live, runtime.session() as session:
        for each in (live, session):
            assert (result := each.run(make)).ok, result.observation
        expected = live.run(look)
    assert expected.ok or "the old line" in expected.observation, expected.observation
    for runs in (1, 2):  # What was loaded can be saved again.
        with runtime.resume(session.id) as session:
            recovery = session.recovery
            assert (recovery.fallback, recovery.checkpoint, recovery.replayed) == ("", runs, 0)
            result = session.run("id(0) and None" if runs == 1 else look)  # That makes one due.
    assert (result.observation, result.value) == (expected.observation, expected.value)


@pytest.mark.parametrize("case", PLAIN)
def test_it_survives(plain, case):
    check(plain, *PLAIN[case])


@pytest.mark.parametrize("case", DATA)
def test_data_survives(data, case):
    pytest.importorskip("sklearn" if "sklearn" in DATA[case][0] else "pandas")
    check(data, *DATA[case])


def test_unseeded_randomness_goes_on_where_it_was(plain):
    draw = "import os, random, tempfile, uuid\nv = random.random(), str(uuid.uuid4()), tempfile.mkdtemp()\nv"
    with plain.session() as session:
        assert (result := session.run(draw)).ok, result.observation
    with plain.resume(session.id) as session:
        assert (second := session.run(draw)).ok, second.observation
    assert not set(result.value) & set(second.value)
    assert replay(plain._store.log(session.id)).runs == 2
