"""`subprocess`, `os.system` and `os.popen` are calls of `caps.shell.run`."""

import subprocess
import sys

import pytest

from coderuntime import Policy, Runtime
from coderuntime.capabilities import Files, Shell
from coderuntime.core.isolation.sandbox import Sandbox
from coderuntime.core.wire import frames

START = "import os, pathlib, subprocess, sys\nfrom subprocess import *\n"
HABITS = {
    "run": r"""
print(run(["sh", "-c", "cat; echo é >&2; exit 3"], input=b"\xff\0\r\n", capture_output=True))
print(repr(check_output(["cat"], input="é\r\n", text=True)))
print(check_output("echo a; echo b >&2; echo c", shell=True, stderr=STDOUT))""",
    "failures": """
for args, options in [("false", {}), (["no-such"], {}), ("no-such x", {"shell": True})]:
    try: check_call(args, stderr=DEVNULL, **options)
    except (CalledProcessError, FileNotFoundError) as error: print(type(error), error)
try: run(["sleep", "60"], timeout=0.2, stderr=DEVNULL)
except TimeoutExpired as error: print(error.cmd, round(error.timeout, 1))""",
    "os": """
print(os.system("echo 'a  b' HEAD~1"), os.system("exit 2"), getstatusoutput("echo $((1 + 1)) >&2"))
print(os.popen("echo x").read())""",
    "files": r"""
os.mkdir("sub"); os.chdir("sub"); pathlib.Path("a.py").write_text("print(input()[::-1])")
with open("out", "w") as out, open("a.py") as source:
    out.write("head\n"); out.flush()
    call([sys.executable, "-S", pathlib.Path("a.py").resolve()], stdin=source, stdout=out)
print(check_output(["cat", "sub/out"], cwd=".."))""",
    "Popen": r"""
first = Popen(["tr", "a", "b"], stdin=PIPE, stdout=PIPE); first.stdin.write(b"a\nc\n"); first.stdin.close()
with Popen(["sort", "-r"], stdin=first.stdout, stdout=PIPE, text=True) as second: print([*second.stdout])
third = Popen(["sh", "-c", "echo $A$B"], stdout=PIPE, stderr=PIPE, env={**os.environ, "A": "1"})
print(first.wait(), second.returncode, third.communicate(), third.poll())""",
}


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(policy=Policy(allow=["*"]), audit=tmp_path_factory.mktemp("logs")) as shared:
        yield shared


@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_does_what_it_does_in_cpython(runtime, root, habit):
    (plain := root.with_name("plain")).mkdir()
    code = START + HABITS[habit]
    expected = subprocess.check_output([sys.executable, "-uSc", code], cwd=plain, text=True)
    capabilities = [Files(root), Shell(root, allow_env=["A"])]
    with runtime.session(capabilities=capabilities, timezone="Asia/Tokyo") as session:
        result = session.run(code)
    assert (result.error, result.stdout, result.stderr) == (None, expected, "")


def test_a_line_is_ruled_as_what_really_runs(runtime, root):
    (root / "keep").touch()
    with runtime.session(capabilities=[Shell(root)], policy=Policy(allow=["shell.run:ls"])) as session:
        result = session.run(START + "os.system(' ls \"keep\"\\n')")
        assert (result.stdout, result.calls[0].resources) == ("keep\n", ("ls keep",))
        for line in ("ls; rm keep", "ls\nrm keep", 'ls "$(rm keep)"', "ls > keep", "ls *", "A=1 ls", "ls ~"):
            result = session.run("os.system(line)", inputs={"line": line})
            assert result.error.kind == "denied" and "shell.run on sh -c" in result.error.message
            assert "needs a shell" in result.observation
        assert "shell.run on rm keep" in session.run("Popen(['rm', 'keep'])").error.message
    assert (root / "keep").exists()


def test_a_program_that_nothing_waited_for_is_reported_and_can_still_run(runtime, root):
    with runtime.session(capabilities=[Shell(root)]) as session:
        result = session.run(
            START + "p = Popen(['touch', 'a'], stdout=PIPE)\nPopen('ls', stdout=PIPE).kill()"
        )
        assert "Not started yet: touch a. Nothing runs in the background" in result.observation
        assert session.run("p.wait()").observation == "0" and (root / "a").exists()


def test_python_starts_however_the_hosts_was_named_and_leaves_no_bytecode(runtime, root, monkeypatch):
    (root / "lib.py").write_text("import sys; print(sys.prefix)")
    monkeypatch.setattr(sys, "executable", f"/var/..{sys.executable}")
    result = runtime.run(START + "call([sys.executable, '-c', 'import lib'])", capabilities=[Shell(root)])
    assert (result.stdout, [each.name for each in root.iterdir()]) == (f"{sys.prefix}\n", ["lib.py"])


def test_without_the_capability_the_refusal_names_it(runtime):
    error = runtime.run("import os; os.system('ls -l')").error
    assert error.kind == "denied" and "can't run ls -l: this session has no caps.shell" in error.message


def test_probing_by_a_library_makes_no_call(runtime, root):
    with runtime.session(capabilities=[Shell(root)]) as session:
        result = session.run("import platform; platform.processor(), platform.architecture()")
    assert result.ok and not result.calls


def test_a_failure_that_comes_of_the_confinement_is_explained(runtime, root):
    (root / "script").touch()
    with runtime.session(capabilities=[Shell(root)]) as session:
        result = session.run("import os; [*map(os.system, ['cat /tmp/mine', 'git status', './script'])]")
    for words in ("a /tmp of its own", "Use caps.git", "Can't start 'script': Permission denied"):
        assert words in result.stderr


def test_long_output_is_never_cut_in_silence(runtime, root):
    with runtime.session(capabilities=[Files(root), Shell(root, max_output=100)]) as session:
        assert "kept only 100 bytes" in session.run(START + "x = getoutput('seq 999')").observation
        error = session.run("with open('out', 'wb') as out: run(['seq', '999'], stdout=out)").error
    assert "too long" in error.message and not (root / "out").read_bytes()


def test_what_the_snippet_put_in_environ_is_not_dropped_in_silence(runtime, root):
    with runtime.session(capabilities=[Shell(root)]) as session:
        error = session.run("import os; os.environ['DRY_RUN'] = '1'; os.system('touch x')").error
    assert error.kind == "denied" and "DRY_RUN" in error.message and not (root / "x").exists()


def test_the_command_line_allows_names(root):
    flags = ["--root", root, "--capability", "shell", "--allow", "shell.run", "--allow-env", "CI"]
    code = "import os; os.environ['CI'] = 'yes'; _ = os.system('printenv CI')"
    command = [
        sys.executable,
        "-m",
        "coderuntime",
        "run",
        *flags,
        "--audit",
        root.parent / "logs",
        "-c",
        code,
    ]
    assert subprocess.check_output(command, cwd=root, text=True).startswith("yes\n")


def test_a_resume_repeats_no_program_and_keeps_what_older_levels_refused(runtime, root, monkeypatch):
    def at_second_level(sandbox, head, *parts):
        head.level = 2
        return frame(sandbox, head, *parts)

    probe = """import os, sys
try: import subprocess
except ImportError: subprocess = None
old = subprocess, hasattr(os, "system"), hasattr(os, "popen"), hasattr(sys, "executable")"""
    frame, shell = Sandbox.frame, Shell(root)
    with runtime.session(capabilities=[shell]) as session:
        with monkeypatch.context() as patch:
            patch.setattr(Sandbox, "frame", at_second_level)
            patch.setattr(frames, "LEVEL", 2)
            assert session.run(probe).ok
        assert session.run(START + r"""new = check_output("echo 1 >> n; printf '\\377'", shell=True)""").ok
    with runtime.resume(session.id, capabilities=[shell]) as resumed:
        assert resumed.run("[*old, new]").value == [None, False, False, False, b"\xff"]
    assert (root / "n").read_text() == "1\n"
