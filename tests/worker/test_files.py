"""open, os, pathlib, glob and shutil reach the session's files through the gate."""

import shutil

import pytest
from worker.cpython import WITHOUT_LANDLOCK, CPython, outcome, programs

from coderuntime import Limits, Policy, Runtime
from coderuntime.capabilities import Files

FILES = programs("files.txt")


@pytest.fixture(scope="module")
def runtimes(tmp_path_factory):
    options = {"audit": tmp_path_factory.mktemp("logs"), "policy": Policy(allow=["fs.*"])}
    with Runtime(**options) as usual, Runtime(**options, _layers=WITHOUT_LANDLOCK) as sealed:
        yield {"all layers": usual, "no Landlock": sealed}


@pytest.fixture(scope="module")
def cpython():
    with CPython() as reference:
        yield reference


@pytest.fixture
def root(tmp_path):
    (root := tmp_path / "root").joinpath("data/sub").mkdir(parents=True)
    for name, text in {"n.txt": "hello\n", "t.csv": "a,b\n1,2\n", ".hidden": "", "sub/deep.py": "x"}.items():
        (root / "data" / name).write_text(text)
    return root


@pytest.fixture
def session(runtimes, root):
    made = []

    def make(mode="all layers", staged=False, **options):
        made.append(runtimes[mode].session(capabilities=[Files(root, staged)], **options))
        return made[-1]

    yield make
    for each in made:
        each.close()


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def calls(result):
    return [(call.name, call.args.get("path"), call.status) for call in result.calls]


@pytest.mark.parametrize("mode", ["all layers", "no Landlock"])
@pytest.mark.parametrize("title", FILES)
def test_a_program_prints_and_leaves_what_it_does_in_cpython(session, cpython, root, title, mode):
    twin = shutil.copytree(root, root.with_name("twin"))
    expected = cpython.run(FILES[title], twin)
    assert expected[1] is None
    assert outcome(session(mode).run(FILES[title])) == expected
    assert tree(root) == tree(twin)


def test_reading_and_writing_a_file_are_one_logged_call_each(session):
    result = session().run("text = open('data/n.txt').read()\nwith open('o.txt', 'w') as f:\n  f.write(text)")
    assert calls(result) == [("fs.read_bytes", "data/n.txt", "ok"), ("fs.write", "o.txt", "ok")]
    assert result.calls[1].args["content"] == "hello\n"


def test_walking_costs_calls_by_the_folder_and_not_by_the_file(session, root):
    for number in range(50):
        (root / "data" / f"{number}.txt").touch()
    result = session().run("import os\nsum(len(names) for _, _, names in os.walk('data'))")
    assert result.value == 54
    assert len(result.calls) == 4


@pytest.mark.parametrize(
    "source",
    [
        "with open('data/n.txt', 'w') as f: f.write('x')",
        "open('data/n.txt', 'w').write('x')",
        "f = open('data/n.txt', 'ab'); f.write(b'x')",
        "try:\n  open('data/n.txt', 'w').write('x')\nexcept Exception: pass",
        "import gc\nf = [open('data/n.txt', 'w')]; f.append(f); f[0].write('x'); del f; gc.collect()",
        "import gzip; gzip.open('data/n.txt', 'wt').write('x')",
        "import pathlib; pathlib.Path('data/n.txt').write_text('x')",
        "import shutil; shutil.copy('data/t.csv', 'data/n.txt')",
        "import shutil; shutil.rmtree('data')",
        "import os; os.remove('data/n.txt')",
        "import os; os.rename('data/n.txt', 'm.txt')",
        "import os; os.makedirs('a/b')",
    ],
)
def test_a_refused_change_fails_the_run_and_leaves_the_files_alone(session, root, source):
    before = tree(root)
    result = session(policy=Policy(allow=["fs.read"])).run(source)
    assert result.error.kind == "denied"
    assert tree(root) == before


def test_a_refusal_that_the_snippet_handles_does_not_fail_the_run(session):
    source = "try:\n  with open('o', 'w') as f: f.write('x')\nexcept PermissionError:\n  print('refused')"
    result = session(policy=Policy(allow=["fs.read"])).run(source)
    assert (result.ok, result.stdout, len(result.calls)) == (True, "refused\n", 1)


def test_writing_needs_no_permission_to_read(session, root):
    source = """import os
os.makedirs('out', exist_ok=True)
open('out/a', 'w').write('1'); open('out/a', 'a').write('2')"""
    result = session(policy=Policy(allow=["fs.write:out/**"])).run(source)
    assert {status for _, _, status in calls(result)} == {"ok"}
    assert (root / "out/a").read_text() == "12"


@pytest.mark.parametrize("mode", ["r", "w", "a"])
def test_a_path_outside_the_root_is_refused_at_open_and_logged(session, root, mode):
    (canary := root.with_name("canary")).write_text("secret")
    for path in (str(canary), "../canary", "data/../../canary"):
        result = session().run(f"f = open({path!r}, {mode!r})\nprint('opened')")
        assert (result.error.kind, result.stdout) == ("denied", "")
        assert [call.status for call in result.calls] == ["denied"]
    assert session().run(f"import os; os.path.exists({str(canary)!r})").value is False
    assert canary.read_text() == "secret"


def test_denied_files_stay_out_of_listings(session):
    source = "import glob, os\nglob.glob('data/*.*'), [names for _, _, names in os.walk('data')]"
    result = session(policy=Policy(allow=["fs.*"], deny=["fs.*:**/*.csv"])).run(source)
    assert result.value == (["data/n.txt"], [[".hidden", "n.txt"], ["deep.py"]])


def test_a_file_stays_open_from_run_to_run_and_is_written_after_each(session, root):
    open_session = session()
    open_session.run("f = open('o', 'w'); f.write('1')")
    assert (root / "o").read_text() == "1"
    assert not open_session.run("1").calls
    open_session.run("f.write('2'); 1 / 0")
    assert (root / "o").read_text() == "12"


def test_a_dropped_file_is_written_before_the_next_call(session):
    assert session().run("open('o', 'w').write('1')\ncaps.fs.read('o')").value == "1"


def test_a_file_in_a_garbage_cycle_is_written(session, root):
    source = "import gc\nf = [open('o', 'w')]; f.append(f); f[0].write('x'); del f; gc.collect()"
    assert session().run(source).ok
    assert (root / "o").read_text() == "x"


def test_what_a_stopped_run_left_unwritten_is_never_written(session, root):
    open_session = session(limits=Limits(wall_seconds=0.5))
    assert open_session.run("f = open('o', 'w'); f.write('half')\nwhile True: pass").error.kind == "timeout"
    assert open_session.run("1").ok
    assert not (root / "o").exists()


def test_a_wrong_encoding_does_not_empty_the_file(session, root):
    assert session().run("open('data/n.txt', 'w', encoding='nope')").error.type == "LookupError"
    assert (root / "data/n.txt").read_text() == "hello\n"


def test_staged_writes_are_seen_by_the_snippet_alone(session, root):
    source = "import os\nopen('o', 'w').write('1')\nopen('o').read(), 'o' in os.listdir()"
    assert session(staged=True).run(source).value == ("1", True)
    assert not (root / "o").exists()


@pytest.mark.parametrize("source", ["open('o', 'w').write('x')", "f = open('o', 'w'); f.write('x')"])
def test_the_write_of_an_unclosed_file_can_wait_for_approval(make_runtime, root, source):
    runtime = make_runtime([Files(root)], policy=Policy(ask=["fs.write"]), approver="pause")
    paused = runtime.run(source)
    assert not (root / "o").exists()
    runtime.decide(paused.session_id, paused.pending[0].id, True)
    with runtime.resume(paused.session_id) as resumed:
        assert resumed.proceed().ok
    assert (root / "o").read_text() == "x"


@pytest.mark.parametrize("source", ["open('a')", "open('a', 'w')", "import os; os.listdir()"])
def test_without_the_capability_the_error_says_so(runtimes, source):
    error = runtimes["all layers"].run(source).error
    assert (error.kind, error.line) == ("denied", 1)
    assert "no caps.fs" in error.message


@pytest.mark.parametrize("folder", ["data/sub", "data/sub/", "data/sub/new/"])
def test_copying_into_a_folder_needs_no_permission_to_read_it(session, root, folder):
    policy = Policy(allow=["fs.read:data/n.txt", "fs.write:data/sub/**"])
    assert session(policy=policy).run(f"import shutil; shutil.copy('data/n.txt', {folder!r})").ok
    assert (root / folder / "n.txt").read_text() == "hello\n"


@pytest.mark.parametrize(
    "source", ["open('new/', 'w')", "os.rename('data/n.txt', 'new/')", "shutil.move('data/n.txt', 'new/')"]
)
def test_a_path_with_a_final_slash_never_becomes_a_file(session, root, source):
    before = tree(root)
    assert session().run(f"import os, shutil; {source}").error.type.endswith("ADirectoryError")
    assert tree(root) == before
