"""numpy, pandas and matplotlib work confined: their files pass the gate, and their own data does not."""

import sys
from pathlib import Path

import pytest
from worker.cpython import WITHOUT_LANDLOCK

from coderuntime import Capability, ConfinementError, Policy, Runtime
from coderuntime.capabilities import Files
from coderuntime.core.isolation import grants
from coderuntime.worker import modules

pd = pytest.importorskip("pandas")
pytest.importorskip("matplotlib")
pytest.importorskip("openpyxl")

table = Capability("table")


@table.action(effect="read")
def double(frame):
    return frame * 2


@pytest.fixture(scope="module", params=[None, WITHOUT_LANDLOCK], ids=["all layers", "no Landlock"])
def runtime(request, tmp_path_factory):
    with Runtime(
        [table],
        policy=Policy(allow=["table.*", "fs.read:*.*", "fs.write:out/**"]),
        imports=["pandas", "matplotlib"],
        audit=tmp_path_factory.mktemp("logs"),
        _layers=request.param,
    ) as runtime:
        yield runtime


@pytest.fixture
def root(tmp_path):
    (tmp_path / "sales.csv").write_text("shop,day,n\na,2021-01-01,1\nb,2021-02-01,2\na,2021-02-02,3\n")
    return tmp_path


@pytest.fixture
def run(runtime, root):
    def run(source, **inputs):
        with runtime.session(capabilities=[Files(root)]) as session:
            return session.run(f"import numpy as np, pandas as pd\n{source}", inputs=inputs)

    return run


def touched(result):
    assert result.error is None, result.error.traceback
    return [(call.name, call.resources[0]) for call in result.calls]


def test_csv_files_pass_the_gate(run, root):
    result = run("pd.read_csv('sales.csv').groupby('shop').n.sum().to_csv('out/sums.csv')")
    assert touched(result) == [("fs.read_bytes", "sales.csv"), ("fs.write", "out/sums.csv")]
    assert (root / "out/sums.csv").read_text() == "shop,n\na,4\nb,2\n"


def test_a_large_csv_file_is_one_call_too(run, root):
    (root / "big.csv").write_text("a,b\n" + f"1,{'x' * 97}\n" * 120_000)
    result = run("pd.read_csv('big.csv').a.sum()")
    assert (touched(result), result.value) == ([("fs.read_bytes", "big.csv")], 120_000)


def test_excel_files_pass_the_gate(run, root):
    sales = pd.read_csv(root / "sales.csv", parse_dates=["day"])
    sales.to_excel(root / "in.xlsx", index=False)
    result = run("pd.read_excel('in.xlsx').to_excel('out/copy.xlsx', index=False)")
    assert set(touched(result)) == {("fs.read_bytes", "in.xlsx"), ("fs.write", "out/copy.xlsx")}
    pd.testing.assert_frame_equal(pd.read_excel(root / "out/copy.xlsx"), sales)


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("jpg", b"\xff\xd8"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_a_chart_is_saved_through_the_gate(run, root, suffix, start):
    result = run(f"""import matplotlib.pyplot as plt
plt.style.use('ggplot')
pd.read_csv('sales.csv', parse_dates=['day']).plot(x='day', y='n', title='é $x^2$')
plt.xlabel('day', weight='bold'); plt.tight_layout(); plt.savefig('out/chart.{suffix}')""")
    assert {path for _, path in touched(result)} == {"sales.csv", f"out/chart.{suffix}"}
    assert {call.status for call in result.calls} == {"ok"}
    assert (root / f"out/chart.{suffix}").read_bytes().startswith(start)
    assert result.stderr == ""


@pytest.mark.parametrize(
    "source",
    [
        "pd.DataFrame({'a': [1]}).to_csv('sales.csv')",
        "pd.DataFrame({'a': [1]}).to_excel('sales.xlsx')",
        "np.save('sales.npy', np.ones(2))",
        "import matplotlib.pyplot as plt; plt.savefig('sales.png')",
        "pd.read_csv('out/secret.csv')",
    ],
)
def test_the_policy_holds_for_libraries(run, root, source):
    before = (root / "sales.csv").read_bytes()
    assert run(source).error.kind == "denied"
    assert {path.name: path.read_bytes() for path in root.iterdir()} == {"sales.csv": before}


def test_numpy_reads_and_writes_its_formats(runtime, root):
    import numpy as np

    np.save(root / "a.npy", np.arange(3))
    np.savetxt(root / "a.txt", [1, 2, 3])
    source = """import numpy as np
a = np.load('a.npy') + np.loadtxt('a.txt') + np.genfromtxt('a.txt')
np.save('out/a', a); np.savez_compressed('out/a', a=a); np.savetxt('out/a.txt', a)"""
    with runtime.session(capabilities=[Files(root)]) as session:
        assert session.run(source).error is None
    saved = np.load(root / "out/a.npy"), np.load(root / "out/a.npz")["a"], np.loadtxt(root / "out/a.txt")
    assert [each.tolist() for each in saved] == [[2, 5, 8]] * 3


def test_everyday_analysis_gives_the_hosts_answer(run, root, monkeypatch, capsys):
    source = """
import io, sqlite3, numpy as np, pandas as pd
from pandas.api.types import is_numeric_dtype
df = pd.read_csv('sales.csv', parse_dates=['day']); limit = 1
print(df.describe(), df.query('n > @limit'), df.eval('n * 2'))
print(df.pivot_table('n', 'shop', df.day.dt.month_name()))
print(df.set_index('day').n.resample('ME').sum().rolling(2).mean(), df.merge(df, on='shop').to_html())
print(df.day.dt.tz_localize('Asia/Tokyo').dt.tz_convert('US/Eastern'), pd.to_datetime('3 March 2020'))
print(pd.read_json(io.StringIO(df[['n']].to_json())), pd.get_dummies(df.shop), pd.qcut(df.n, 2))
print(df.shop.str.upper())
db = sqlite3.connect(':memory:'); df.to_sql('t', db); print(pd.read_sql('select sum(n) from t', db))
print(np.linalg.inv(np.eye(2) * 2) @ [1, 2], np.fft.fft([1, 0]), np.random.default_rng(1).random())
print(np.median([1, 2]))
print(np.polynomial.Polynomial([1, 2])(3), np.char.upper(['a']), np.arange(3).mean(), is_numeric_dtype(df.n))
np.testing.assert_allclose(1, 1); pd.testing.assert_frame_equal(df, df); df.info(memory_usage=False)
"""
    monkeypatch.chdir(root)
    exec(source, {})
    result = run(source)
    assert (result.error, result.stdout) == (None, capsys.readouterr().out)


def test_frames_cross_as_inputs_arguments_and_results(run):
    frame = pd.DataFrame(
        {"a": [1, 2], "b": [0.5, None]}, index=pd.date_range("2020", periods=2, tz="Asia/Tokyo")
    )
    result = run("caps.table.double(frame + 1)", frame=frame)
    pd.testing.assert_frame_equal(result.value, (frame + 1) * 2)


def test_each_session_has_its_own_random_numbers(run):
    assert run("np.random.rand()").value != run("np.random.rand()").value


def test_a_missing_package_fails_at_start_by_name(make_runtime):
    with pytest.raises(ConfinementError, match="no_such_package"):
        make_runtime(imports=["no_such_package"]).run("1")


def test_only_the_allowed_packages_and_their_dependencies_are_readable():
    plain, with_pandas = (set(grants.readable(modules.needed(names))) for names in ([], ["pandas"]))
    assert {"pandas", "numpy", "dateutil", "openpyxl"} <= {Path(path).name for path in with_pandas - plain}
    assert not any(Path(pytest.__file__).is_relative_to(path) for path in with_pandas)
    assert not with_pandas & {sys.prefix, sys.base_prefix, str(Path(pd.__file__).parents[1])}


def test_an_allowed_packages_optional_import_of_an_unreadable_one_is_an_import_error(
    make_runtime, tmp_path, monkeypatch
):
    source = (
        "def fast():\n    try:\n        import jinja2\n    except ImportError:\n        return 'absent'\n"
    )
    (tmp_path / "mine.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    assert make_runtime(imports=["mine"]).run("import mine, fractions\nmine.fast()").value == "absent"
