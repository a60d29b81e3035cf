"""The common data libraries work as in plain CPython, under the default limits. Or they say why not."""

import socket
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from sessions import EVERYTHING
from worker.cpython import programs

from coderuntime import Runtime
from coderuntime.audit.replay import replay
from coderuntime.capabilities import Files
from coderuntime.core.isolation import grants
from coderuntime.core.isolation.sandbox import Sandbox
from coderuntime.core.journal.folder import FolderStore
from coderuntime.worker import linking, modules

PROGRAMS = programs("libraries.txt")
# Starting a runtime is the slow part, so there are two: pandas alone, and all the rest.
REST = "PIL docx duckdb polars pyarrow pypdf reportlab seaborn sklearn statsmodels".split()  # noqa: SIM905
UNNAMED = ("jinja2", "lxml", "matplotlib", "openpyxl", "pyarrow", "scipy")


def require(*names):
    if missing := [name for name in names if not find_spec(name)]:
        pytest.skip(f"needs {', '.join(missing)}: pip install '.[analysis]'")


def started(folders, imports):
    with Runtime(policy=EVERYTHING, imports=imports, audit=folders.mktemp("logs")) as runtime:
        yield runtime


@pytest.fixture(scope="module")
def pandas_alone(tmp_path_factory):
    require("pandas", *UNNAMED)
    yield from started(tmp_path_factory, ["pandas"])


@pytest.fixture(scope="module")
def rest(tmp_path_factory):
    require(*REST)
    yield from started(tmp_path_factory, REST)


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.mark.parametrize("title", PROGRAMS)
def test_a_program_works_and_its_session_resumes(request, tmp_path, title):
    runtime = request.getfixturevalue("pandas_alone" if title.startswith("pandas") else "rest")
    with runtime.session(capabilities=[Files(tmp_path)]) as session:
        result = session.run(f"{PROGRAMS[title]}\nreached = 'the end'")
    assert (result.error, result.stderr) == (None, ""), result.observation
    assert [call.args for call in result.calls if call.status == "denied"] == []
    assert not [call.args for call in result.calls if "duckdb_temp" in str(call.args)]
    with runtime.resume(session.id, capabilities=[Files(tmp_path)]) as resumed:
        assert resumed.run("reached").value == "the end"


def test_a_session_replays_without_its_files(pandas_alone, tmp_path):
    with pandas_alone.session(capabilities=[Files(tmp_path)]) as session:
        assert session.run(PROGRAMS["pandas: Parquet and Feather"]).error is None
        assert session.run("int(pd.read_parquet('t.parquet').n.sum())").value == 6
    (tmp_path / "t.parquet").unlink()
    assert replay(FolderStore(pandas_alone.audit).log(session.id)).runs == 2


def test_a_workbook_is_saved_without_lxml_too(make_runtime, tmp_path, monkeypatch):
    require("openpyxl", "pandas")
    (tmp_path / "no_lxml.py").write_text("import sys; sys.modules['lxml'] = None")
    monkeypatch.syspath_prepend(tmp_path)
    (root := tmp_path / "root").mkdir()
    source = """import openpyxl, pandas as pd
pd.DataFrame({'n': [1, 2]}).to_excel('t.xlsx')
openpyxl.LXML, pd.read_excel('t.xlsx').n.tolist()"""
    runtime = make_runtime([Files(root)], policy=EVERYTHING, imports=["no_lxml", "openpyxl", "pandas"])
    assert runtime.run(source).value == (False, [1, 2])


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import pandas\npandas.read_csv(f'{url}/a.csv')", "this session has no caps.http"),
        ("import polars\npolars.read_parquet(f'{url}/a.parquet')", "refuses sockets on purpose"),
        ("import duckdb\nduckdb.sql(f\"install httpfs from '{url}'\")", "can't install extensions"),
        (
            "import duckdb\nduckdb.sql(f\"set autoinstall_extension_repository = '{url}'\")\n"
            'duckdb.sql("select st_point(1, 2)")',
            "can't install extensions",
        ),
        (
            "import io, matplotlib.pyplot as plt\nplt.title('a', usetex=True)\nplt.savefig(io.BytesIO())",
            "refuses new processes on purpose",
        ),
    ],
)
def test_a_refusal_says_that_it_is_on_purpose(rest, listener, source, words):
    result = rest.run(source, inputs={"url": f"http://127.0.0.1:{listener.getsockname()[1]}"})
    assert words in result.observation
    with pytest.raises(BlockingIOError):
        listener.accept()


def test_any_package_is_told_so_and_none_is_left_waiting(make_runtime, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("""
import multiprocessing.pool, os, queue, socket, subprocess, sys
ATTEMPTS = [
    lambda: socket.socket(), lambda: os.fork(), lambda: subprocess.run([sys.executable, "-V"]),
    lambda: multiprocessing.pool.Pool(1), lambda: multiprocessing.pool.ThreadPool(1),
    lambda: queue.SimpleQueue().get(),
]
def copes():
    try:
        socket.socket()
    except OSError as error:
        return error.errno
""")
    monkeypatch.syspath_prepend(tmp_path)
    with make_runtime(imports=["mine"]).session() as session:
        errors = [session.run(f"import mine\nmine.ATTEMPTS[{n}]()").error for n in range(6)]
        assert [(error.kind, "caps" in error.message) for error in errors] == [("restricted", True)] * 6
        assert session.run("mine.copes()").value == 1


def test_the_machines_fonts_can_be_named(rest, tmp_path):
    with rest.session(capabilities=[Files(tmp_path)]) as session:
        found = session.run("""import io, matplotlib.pyplot as plt
from matplotlib.font_manager import findfont, fontManager
from PIL import ImageFont
[(font.name, font.fname) for font in fontManager.ttflist if 'mpl-data' not in font.fname]""").value
        if not any(path for folder in grants.FONTS for path in Path(folder).rglob("[!D]*.tt[fc]")):
            pytest.skip("this machine has no font but DejaVu, which matplotlib has too")
        name, path = found[0]
        source = """plt.title('Sales', family=name); plt.savefig(io.BytesIO())
'mpl-data' in str(findfont(name.replace('-', r'\\-'))), ImageFont.truetype(file).path"""
        result = session.run(source, inputs={"name": name, "file": Path(path).name})
    assert (result.value, result.stderr) == ((False, path), "")


def test_a_run_of_the_first_level_has_no_companions_metadata_or_fonts(rest, monkeypatch):
    def at_first_level(sandbox, head, *parts):
        head.level, head.inline = 1, 0
        return frame(sandbox, head, *parts)

    fonts, frame = "{font.fname for font in fontManager.ttflist}", Sandbox.frame
    with rest.session() as session:
        now = session.run(f"from matplotlib.font_manager import fontManager\n{fonts}").value
        with monkeypatch.context() as patch:
            patch.setattr(Sandbox, "frame", at_first_level)
            for name in ("joblib", "importlib.metadata"):
                assert session.run(f"import {name}").error.kind == "restricted"
            assert session.run(fonts).value == {path for path in now if "mpl-data" in path}
        assert session.run(f"import joblib, importlib.metadata\n{fonts}").value == now


def test_only_the_packages_that_can_be_read_have_metadata(pandas_alone):
    names = pandas_alone.run(
        "from importlib import metadata\n{d.name for d in metadata.distributions()}"
    ).value
    assert {"pandas", "pyarrow"} <= names and "pytest" not in names


def test_an_optional_package_brings_no_large_ones_of_its_own():
    require("duckdb", "matplotlib", "pandas")
    assert modules.needed(["duckdb"]) & {"matplotlib", "pandas"} == {"pandas"}


def test_the_libraries_that_a_file_links_to_are_read_from_it(tmp_path):
    (tmp_path / "cut.so").write_bytes(Path(sys.executable).read_bytes()[:100])
    (tmp_path / "empty.so").touch()
    assert any(name.startswith("libc.") for name in linking.needs(sys.executable))
    assert [linking.needs(str(tmp_path / name)) for name in ("cut.so", "empty.so", "none.so")] == [[]] * 3
