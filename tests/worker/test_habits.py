"""What a model writes because it has a notebook in mind."""

import re
import threading
import time

import pytest
from sessions import EVERYTHING

from coderuntime import Capability, Limits, Runtime
from coderuntime.audit.replay import replay
from coderuntime.capabilities import Files
from coderuntime.core.journal.folder import LogFile


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    (work / "in").mkdir()
    (work / "in" / "a.txt").touch()
    with Runtime([Files(work)], policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("%matplotlib inline\n%load_ext autoreload\n%autoreload 2\n1", "1"),
        ("if 1:\n    %config InlineBackend.figure_format = 'retina'\n1", "1"),
        ("```python\n%matplotlib inline\n1\n```", "1"),
        ("%time sum(range(4))  # Quick.", r"Wall time: [\d.]+ ms\n6"),
        ("%time x = 2\nx", r"Wall time: [\d.]+ ms\n2"),
        ("%%time\nprint('a')\n2", r"a\nWall time: [\d.]+ ms\n2"),
        ("!ls", "in"),
        ("!ls -la in", "a.txt"),
        ("names = !ls\nnames", r"\['in'\]"),
        ("%cd in\n!pwd\n%ls", "/workspace/in\na.txt"),
        ("!pip install -q it's\n1", "stderr:\nPackages can't be installed here.*\n1"),
        ("%pip install pandas\n1", "stderr:\nPackages can't be installed here.*\n1"),
        (
            "%matplotlib\nx = (7\n% 4)\ny = 7 \\\n% 5\nx, y, '''\n!ls\n%time'''",
            re.escape(r"(3, 2, '\n!ls\n%time')"),
        ),
    ],
)
def test_a_harmless_magic_works(runtime, code, shown):
    with runtime.session() as session:
        assert re.fullmatch(shown, session.run(code).observation)
    if "time" in code:
        assert replay(LogFile(session.log)).runs == 1


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("%run job.py", "Import the file"),
        ("%%writefile a.txt", "open()"),
        ("%nonsense", "plain Python"),
        ("!rm -r in", "needs caps.shell"),
        ("!ls {x}", "does not fill in the variable x"),
    ],
)
def test_another_magic_gets_advice_on_its_line(runtime, line, advice):
    result = runtime.run(f"%matplotlib inline\nx = 1\n{line}")
    assert (result.error.kind, result.error.line, result.calls) == ("restricted", 3, [])
    assert f"line 3: {line}\n" in result.observation
    assert advice in result.error.message


def test_a_syntax_error_beside_a_magic_keeps_its_line(runtime):
    error = runtime.run("%matplotlib inline\n\ndef f(:").error
    assert (error.kind, error.line) == ("syntax", 3)


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        (
            "rows = [{'id': 1, 'to': 'a'}] * 1200",
            "rows: list of 1,200 items, the first a dict with keys ['id', 'to']",
        ),
        (
            "a, (b, *c) = 'secret', [None, 1]",
            "a: str of length 6; b: None; c: list of 1 item, the first an int",
        ),
        ("d = {}\nd['k'] = 1", "d: dict of 1 key ['k']"),
        ("n: int = 1\nn += 1", "n: int"),
        ("class L(list):\n    def __len__(self): 1 / 0\nx = L()", "x: L"),
    ],
)
def test_a_last_line_that_assigns_shows_the_variable_and_its_shape(runtime, code, shown):
    result = runtime.run(code)
    assert (result.observation, result.value) == (f"Assigned {shown}", None)


def test_an_assigned_table_shows_its_columns(make_runtime):
    with make_runtime(imports=["pandas"]).session() as session:
        frame = session.run("import pandas as pd\nprint(1)\ndf = pd.DataFrame({'a': [1, 2, 3], 'b': 0.5})")
        assert frame.observation == "1\nAssigned df: DataFrame of shape (3, 2), columns ['a', 'b']"
        assert session.run("b = df.b").observation == "Assigned b: Series of shape (3,), dtype float64"


@pytest.mark.parametrize("effect", ["read", "external"])
def test_map_keeps_to_the_concurrency_that_it_is_given(make_runtime, effect):
    cap, inside, most = Capability("api"), [], []
    together = threading.Barrier(3, timeout=20)

    @cap.action(effect=effect)
    def get(n: int) -> int:
        inside.append(n)
        together.wait()
        time.sleep(0.005)
        most.append(len(inside))
        inside.remove(n)
        return n

    with make_runtime([cap], policy=EVERYTHING, limits=Limits(concurrency=8)).session() as session:
        assert session.run("caps.api.get.map(range(12), concurrency=3)").value == list(range(12))
        assert max(most) == 3
        assert session.run("caps.api.get.map(range(24), concurrency=10**12)").ok
        assert max(most) <= 8
        for bad, error in (("0", "ValueError"), ("1.5", "TypeError")):
            result = session.run(f"caps.api.get.map([1], concurrency={bad})")
            assert (result.error.type, result.calls) == (error, [])
