"""A snippet imports files of the workspace, and the runtime's skills."""

import subprocess

import pytest
from sessions import EVERYTHING, kit

from coderuntime import ConfigError, Policy, Runtime
from coderuntime.audit.replay import replay
from coderuntime.capabilities import Files, Git, Shell
from coderuntime.core.journal.folder import LogFile

TAX = '''"""Work out taxes.

Rates are this year's."""
RATE = 2
def gross(net: float, rate=RATE) -> float:
    """The price with tax."""
    return net * rate
def _helper(): pass
'''


def lay(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime([kit()], policy=EVERYTHING, audit=tmp_path_factory.mktemp("logs")) as runtime:
        yield runtime


@pytest.fixture
def session(runtime, tmp_path):
    with runtime.session(capabilities=[Files(tmp_path)]) as session:
        yield session


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"lib/tax.py": TAX}, "from lib.tax import gross\ngross(3)"),
        ({"lib/tax.py": TAX}, "import lib.tax\nlib.tax.gross(3)"),
        ({"lib/tax.py": TAX, "lib/__init__.py": ""}, "from lib import tax\ntax.gross(3)"),
        ({"lib/tax.py": TAX, "lib/__init__.py": "from .tax import *"}, "from lib import gross\ngross(3)"),
        ({"a/b/c.py": "from .. import tax", "a/tax.py": TAX}, "from a.b.c import tax\ntax.gross(3)"),
        ({"src/tax.py": TAX}, "import sys\nsys.path.insert(0, 'src')\nimport tax\ntax.gross(3)"),
        ({"src/tax.py": TAX}, "import os\nos.chdir('src')\nimport tax\ntax.gross(3)"),
        ({"tax.py": TAX}, "import importlib\nimportlib.import_module('tax').gross(3)"),
        ({"m.py": "x = 1", "m/__init__.py": "x = 6"}, "import m\nm.x"),
        ({"m.py": "x = 6", "m/data.csv": ""}, "import m\nm.x"),
        ({"a.py": "import b\nx = 6", "b.py": "import a\ndef f(): return a.x"}, "import a\na.b.f()"),
        ({"m.py": "_x = 6\nif __name__ == '__main__': 1 / 0"}, "from m import _x\n_x"),
        ({"m.py": "x = caps.kit.echo(6)"}, "import m\nm.x"),
        ({"m.py": "\ufeffx = len('é') + 5\r\n"}, "import m\nm.x"),
        ({"m.py": "# coding: latin-1\nx = ord('é') - 227\n".encode("latin-1")}, "import m\nm.x"),
        (
            {"m.py": "import dataclasses\n@dataclasses.dataclass\nclass P: x: 'int'"},
            "import m, pickle\npickle.loads(pickle.dumps(m.P(6))).x",
        ),
        ({"m.py": "class A: pass\nclass B(A): pass\nx = 6 * len(A.__subclasses__())"}, "import m\nm.x"),
    ],
)
def test_a_file_of_the_workspace_imports_as_it_would_in_python(session, tmp_path, files, code):
    lay(tmp_path, files)
    result = session.run(code)
    assert (result.error, result.value) == (None, 6)
    assert any(call.name == "fs.read" for call in result.calls)


def test_the_next_run_gets_an_edit_and_an_unchanged_module_does_not_run_again(session, tmp_path):
    lay(tmp_path, {"lib/tax.py": TAX, "app.py": "from lib.tax import gross\nprint('ran')\nsix = gross(3)"})
    assert session.run("import app\nimport lib.tax as tax\napp.six").observation == "ran\n6"
    assert session.run("import app\napp.six").observation == "6"
    assert session.run("caps.fs.edit('lib/tax.py', 'RATE = 2', 'RATE = 3')").ok
    assert session.run("import app\napp.six, tax.RATE").observation == "ran\n(9, 3)"
    again = "caps.fs.edit('lib/tax.py', 'RATE = 3', 'RATE = 4')\nimport importlib\nimportlib.reload(tax).RATE"
    assert session.run(f"from lib import tax\n{again}").value == 4
    (tmp_path / "lib" / "tax.py").unlink()
    assert session.run("import app").error.type == "ModuleNotFoundError"
    assert replay(LogFile(session.log)).runs == 6


def test_a_module_that_failed_can_be_mended_and_imported_in_one_run(session, tmp_path):
    lay(tmp_path, {"m.py": "def f():\n    return 1 / 0\nx = f()"})
    assert session.run("import m").observation == (
        "line 1: import m\nm.py, line 3: x = f()\nm.py, line 2, in f: return 1 / 0\n"
        "ZeroDivisionError: division by zero"
    )
    mended = "try: import m\nexcept ZeroDivisionError: caps.fs.write('m.py', 'x = 6')\nimport m\nm.x"
    assert session.run(mended).value == 6
    lay(tmp_path, {"m.py": "def f(:"})
    assert session.run(mended.replace("ZeroDivisionError", "SyntaxError")).value == 6


@pytest.mark.parametrize(
    ("source", "kind", "words"),
    [
        ("import socket", "restricted", "m.py, line 1: import socket"),
        ("\n(lambda: 0).__globals__", "restricted", "m.py, line 2: __globals__ reaches"),
        ("\ndef f(:", "exception", "m.py>, line 2"),
    ],
)
def test_a_module_is_held_to_the_language_of_snippets(session, tmp_path, source, kind, words):
    lay(tmp_path, {"m.py": source})
    result = session.run("import m")
    assert (result.error.kind, result.error.line) == (kind, 1)
    assert words in result.observation


def test_a_file_shadows_no_module_of_python_or_of_a_package(make_runtime, tmp_path):
    names = ("json", "socket", "openpyxl", "et_xmlfile")
    work = lay(tmp_path / "work", {f"{name}.py": "own = True" for name in names})
    with make_runtime([Files(work)], policy=EVERYTHING, imports=["openpyxl"]).session() as session:
        result = session.run("import json, openpyxl\nhasattr(json, 'own'), hasattr(openpyxl, 'own')")
        assert (result.value, result.calls) == ((False, False), [])
        assert session.run("import socket").error.kind == "restricted"
        assert session.run("import et_xmlfile\nopenpyxl.Workbook().save('/tmp/a.xlsx')\net_xmlfile.own").value


def test_an_import_needs_the_right_to_read(runtime, tmp_path):
    lay(
        tmp_path, {"open/a.py": "x = 1", "shut/a.py": "print('ran')", "half/a.py": "", "half/__init__.py": ""}
    )
    policy = Policy(allow=["fs.read:open/**", "fs.read:half/a.py"])
    with runtime.session(capabilities=[Files(tmp_path)], policy=policy) as session:
        assert session.run("from open.a import x\nx").value == 1
        for name in ("shut.a", "half.a"):
            result = session.run(f"import {name}")
            assert (result.error.kind, result.stdout) == ("denied", "")
            assert "no rule allows fs.read" in result.observation
        assert session.run("try: import shut.a\nexcept ImportError: x = 2\nx").value == 2
        assert session.run("import pytest").error.kind == "restricted"
    assert "is not available" in runtime.run("import open.a").observation


@pytest.fixture
def skills(tmp_path):
    act = '"""Do a thing."""\nfrom . import _inner\ndef do(what): return caps.kit.act(what)'
    return lay(
        tmp_path / "skills", {"tax.py": TAX, "deeds/__init__.py": act, "deeds/_inner.py": "", "a.txt": ""}
    )


def test_skills_are_listed_explained_and_imported(make_runtime, skills, tmp_path):
    runtime = make_runtime([kit(), Files(lay(tmp_path / "work", {"tax.py": "1 / 0"}))], skills=skills)
    assert "\ndeeds: Do a thing.\ntax: Work out taxes.\n" in runtime.describe()
    gross = "tax.gross(net: float, rate=RATE) -> float\n    The price with tax."
    with runtime.session() as session:
        assert session.describe() == runtime.describe()
        whole = f"import tax\nWork out taxes.\n\nRates are this year's.\n{gross}"
        assert session.run("help('tax')").observation == whole
        assert "Add `import tax`." in session.run("help(tax)").observation
        assert session.run("import tax\nhelp(tax)").observation == whole
        assert "rate=2) -> float\n    The price" in session.run("help(tax.gross)").observation
        assert session.run("help(caps, 'price')").observation == gross
        assert "tax: Work out taxes." in session.run("help(caps)").observation
        result = session.run("from tax import gross\ngross(3)")
        assert (result.value, result.calls) == (6, [])


def test_a_skill_has_the_sessions_rights_and_no_more(make_runtime, skills):
    done = []
    runtime = make_runtime([kit(done)], policy=Policy(allow=["kit.act:yes"]), skills=skills)
    result = runtime.run("import deeds\ndeeds.do('yes')\ndeeds.do('no')")
    assert (result.error.kind, done) == ("denied", ["yes"])
    assert [(call.name, call.line) for call in result.calls] == [("kit.act", 2), ("kit.act", 3)]


@pytest.fixture
def linked(tmp_path):
    """A workspace that holds the skills, and a file, a folder and a missing file that they link to."""
    work = lay(tmp_path / "work", {"skills/tax.py": TAX, "file.py": "", "lib/a.py": "", "free.py": ""})
    for name in ("file.py", "lib", "missing.py"):
        (work / "skills" / name).symlink_to(work / name)
    return work


PLANTED = ("skills/tax.py", "skills/new.py", "file.py", "lib/__init__.py", "missing.py")


def python_in(work):
    return {path: path.read_text() for path in work.rglob("*.py") if path.exists() and path.name != "free.py"}


def test_a_snippet_can_not_write_skills_or_what_they_link_to(make_runtime, linked):
    runtime, before = (
        make_runtime([Files(linked)], policy=EVERYTHING, skills=linked / "skills"),
        python_in(linked),
    )
    writes = [f"write({path!r}, 'planted')" for path in PLANTED]
    for call in (*writes, "move('skills', 'old')", "delete('skills/tax.py')", "chmod('skills', 0)"):
        assert runtime.run(f"caps.fs.{call}").error.kind == "denied"
    assert runtime.run("caps.fs.write('free.py', 'x')").ok
    assert python_in(linked) == before


def test_a_program_can_not_write_skills_or_what_they_link_to(make_runtime, linked):
    runtime, before = (
        make_runtime([Shell(linked)], policy=EVERYTHING, skills=linked / "skills"),
        python_in(linked),
    )
    line = "".join(f"echo planted > {path}; " for path in (*PLANTED, "free.py")) + "mv skills old"
    result = runtime.run("caps.shell.run(['sh', '-c', line])", inputs={"line": line})
    if result.error and "unshare" in result.error.message:
        pytest.skip(result.error.message)
    assert (python_in(linked), (linked / "free.py").read_text()) == (before, "planted\n")


def test_a_checkout_can_not_write_skills_or_what_they_link_to(make_runtime, linked):
    def git(*words):
        subprocess.run(
            ["git", "-c", "user.name=a", "-c", "user.email=a@a.test", *words], cwd=linked, check=True
        )

    before = python_in(linked)
    lay(linked, dict.fromkeys(PLANTED, "planted"))
    for words in (("init", "-q"), ("add", "."), ("commit", "-qm", "Plant")):
        git(*words)
    for path in map(linked.joinpath, PLANTED):
        path.write_text(before[path]) if path in before else path.unlink()
    runtime = make_runtime([Git(linked)], policy=EVERYTHING, skills=linked / "skills")
    for path in PLANTED:
        assert runtime.run(f"caps.git.restore({path!r})").error.kind == "denied"
    assert python_in(linked) == before


def test_an_edited_skill_reaches_new_runs_and_old_ones_still_replay(make_runtime, skills):
    runtime, code = make_runtime(skills=skills), "import tax\ntax.gross(3)"
    with runtime.session() as session:
        assert session.run("import tax\nbefore = tax.gross(3)").ok
        lay(skills, {"tax.py": TAX.replace("RATE = 2", "RATE = 10")})
        assert (runtime.run(code).value, session.run(code).value) == (30, 30)
        lay(skills, {"tax.py": "def broken("})
        assert runtime.run(code).value == 30
    (skills / "tax.py").unlink()
    assert replay(LogFile(session.log)).runs == 2
    with make_runtime(skills=skills).resume(session.id) as resumed:
        assert resumed.run("before, tax.gross(1)").value == (6, 10)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.py": "\ndef f(:"}, "Line 2 of the skill"),
        ({"a.py": "x = 1".encode("utf-16")}, "Save it as UTF-8"),
        ({"a.py": "\n\n\nx = 'é'".encode("cp1252")}, "Save it as UTF-8"),
        ({"my-skill.py": ""}, "as in 'my_skill'"),
        ({"json.py": ""}, "has the name of the module json"),
        ({"a.py": "#" * (3 << 20)}, "more than 2 MB"),
        ({}, "No such file"),
    ],
)
def test_a_folder_that_can_not_be_used_is_refused_at_start(tmp_path, files, words):
    with pytest.raises(ConfigError, match=words):
        Runtime(skills=lay(tmp_path / "skills", files), audit=tmp_path / "logs")


def test_hundreds_of_skills_leave_room_for_the_actions(make_runtime, tmp_path):
    folder = lay(tmp_path / "skills", {f"skill{n}.py": f'"""{"Words. " * 30}"""' for n in range(500)})
    text = make_runtime([kit()], policy=EVERYTHING, skills=folder).describe()
    assert len(text) <= 6000
    assert "help(caps) lists all 500" in text
    assert "caps.kit.act(" in text
