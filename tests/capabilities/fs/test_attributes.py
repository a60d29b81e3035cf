import os
import stat

import pytest

from coderuntime import CapabilityError, Policy, Runtime
from coderuntime.capabilities import Files
from coderuntime.capabilities.fs import commit
from coderuntime.core.isolation.sandbox import Sandbox

THEN = 1_000_000_000


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def run(fs, code):
    result = fs.session.run("import os, pathlib, shutil, stat\n" + code)
    assert result.ok, result.observation
    return result.value


@pytest.fixture(autouse=True)
def usual_modes(root):
    for path in root.parent.rglob("*"):
        path.chmod(0o755 if path.is_dir() else 0o644)


@pytest.mark.parametrize("staged", [False, True])
def test_the_habits_change_modes_and_times(open_fs, root, staged):
    fs = open_fs(staged=staged)
    seen = run(
        fs,
        f"""
os.chmod("notes.md", os.stat("notes.md").st_mode | stat.S_IXUSR)
os.utime("notes.md", ({THEN - 5}, {THEN}))
shutil.copy("notes.md", "copy"); shutil.copy2("notes.md", "src/deep")
shutil.copymode("notes.md", "src/a.py"); os.rename("src/a.py", "moved")
os.utime("moved", ns=(0, {THEN * 10**9})); pathlib.Path("moved").touch()
pathlib.Path("src").chmod(0o700); pathlib.Path("key").touch(0o600); open("key", "w").write("k")
open("/tmp/t", "w").close(); os.chmod("/tmp/t", 0o640); shutil.move("/tmp/t", "t")
if hasattr(pathlib.Path, "copy"):
    assert pathlib.Path("notes.md").copy("again", preserve_metadata=True).stat().st_mtime == {THEN}
assert os.access("copy", os.X_OK) and not os.access("key", os.X_OK)
names = "notes.md", "copy", "src/deep/notes.md", "moved", "src", "key", "t"
{{name: (stat.S_IMODE(os.stat(name).st_mode), os.stat(name).st_mtime == {THEN}) for name in names}}""",
    )
    expected = {"notes.md": (0o744, True), "copy": (0o744, False), "src/deep/notes.md": (0o744, True)}
    expected |= {"moved": (0o744, False), "src": (0o700, False), "key": (0o600, False), "t": (0o640, False)}
    assert seen == expected
    if staged:
        assert (mode(root / "notes.md"), mode(root / "src")) == (0o644, 0o755)
        fs.session.commit()
    assert {name: (mode(root / name), (root / name).stat().st_mtime == THEN) for name in seen} == expected


def test_an_archive_keeps_its_modes_and_times(fs, root):
    (root / "notes.md").chmod(0o755)
    os.utime(root / "notes.md", (THEN, THEN))
    packing = "import tarfile\nwith tarfile.open('a.tar', 'w') as tar: tar.add('notes.md')\n"
    run(fs, packing + "tarfile.open('a.tar').extractall('out', filter='data')")
    assert (mode(root / "out/notes.md"), (root / "out/notes.md").stat().st_mtime) == (0o755, THEN)


@pytest.mark.parametrize("staged", [False, True])
def test_a_mode_or_time_reaches_only_what_a_write_may(open_fs, root, staged):
    canary = root.parent / "outside/canary.txt"
    (root / "src/link").symlink_to(canary)
    (root / "src/hard").hardlink_to(canary)
    (root / "src/.git").mkdir(0o755)
    fs = open_fs(allow=["fs.read", "fs.write:src/**"], staged=staged, hard_links=True)
    for path in ("notes.md", "src/link", "src/hard", "src/.git", "../outside/canary.txt", "."):
        before = (root / path).stat()
        fs.refused("chmod", path=path, mode=0o777)
        fs.refused("utime", path=path, modified=THEN)
        if staged:
            fs.session.commit()
        assert (root / path).stat() == before
    fs("chmod", path="src/a.py", mode=0o600)


@pytest.mark.parametrize("bit", [stat.S_ISUID, stat.S_ISGID, stat.S_ISVTX])
def test_no_setuid_setgid_or_sticky_bit_is_set(fs, root, bit):
    assert "setuid" in fs.refused("chmod", path="notes.md", mode=bit | 0o755)
    assert mode(root / "notes.md") == 0o644
    (root / "notes.md").chmod(bit | 0o755)
    run(fs, "shutil.copy2('notes.md', 'copy')")
    assert mode(root / "copy") == 0o755


def test_the_root_and_a_folder_with_logs_keep_their_modes(root):
    runtime = Runtime([Files(root)], policy=Policy(allow=["*"]), audit=root / "src/logs")
    with runtime, runtime.session() as session:
        for path in (".", "src"):
            assert session.call("fs.chmod", {"path": path, "mode": 0o777}).error.kind == "denied"
            assert mode(root / path) == 0o755


def test_bad_modes_and_times_are_named(fs):
    assert "not a file mode" in fs.fails("chmod", path="notes.md", mode=-1).message
    assert "seconds since 1970" in fs.fails("utime", path="notes.md", modified=1.7e12).message
    assert fs.fails("chmod", path="gone", mode=0o600).type == "FileNotFoundError"


def test_an_approver_and_a_reviewer_see_the_change(open_fs, root):
    asked = []
    fs = open_fs(["fs.read"], ask=["fs.write"], approver=lambda it: not asked.append(it.preview), staged=True)
    run(fs, f"os.chmod('notes.md', 0o755); os.utime('src', ({THEN}, {THEN}))")
    changes = fs.session.changes()
    assert [each.path for each in changes.files] == ["notes.md", "src/"]
    for text in ("".join(asked), changes):
        assert "mode 644 becomes 755" in text
        assert "time of change becomes 2001-09-09 01:46:40 UTC" in text
    assert "mode 644 becomes 755" in fs.session.log.read_text()
    (root / "notes.md").write_text("what nobody reviewed")
    with pytest.raises(CapabilityError, match=r"notes\.md changed on disk"):
        fs.session.commit()
    fs.session.discard()
    assert (mode(root / "notes.md"), fs.session.changes()) == (0o644, "")


@pytest.mark.parametrize("staged", [False, True])
def test_a_mode_decides_who_may_write_and_can_be_taken_back(open_fs, root, staged):
    fs = open_fs(staged=staged)
    fs("chmod", path="notes.md", mode=0)
    assert fs.attempt("write", path="notes.md", content="first").ok == (os.geteuid() == 0)
    fs("chmod", path="notes.md", mode=0o640)
    fs("write", path="notes.md", content="second")
    if staged:
        fs.session.commit()
    assert (mode(root / "notes.md"), (root / "notes.md").read_text()) == (0o640, "second")


def test_a_staged_mode_goes_with_its_file(open_fs, root):
    fs = open_fs(staged=True)
    run(fs, "os.chmod('notes.md', 0o700); os.remove('notes.md'); open('notes.md', 'w').write('new')")
    fs.session.commit()
    assert not mode(root / "notes.md") & 0o100


def test_a_commit_that_stopped_before_the_modes_is_finished(open_fs, root, monkeypatch):
    fs = open_fs(staged=True)
    fs("chmod", path="notes.md", mode=0o700)
    with monkeypatch.context() as patch:
        patch.setattr(commit, "_set_attributes", lambda *_: 1 / 0)
        with pytest.raises(Exception, match=r"ZeroDivisionError|division"):
            fs.session.commit()
    assert fs("stat", path="notes.md")["mode"] == 0o700
    assert fs.session.changes() == ""
    assert mode(root / "notes.md") == 0o700


def test_a_run_of_the_second_level_has_no_modes(fs, root, monkeypatch):
    def at_second_level(sandbox, head, *parts):
        head.level = 2
        return frame(sandbox, head, *parts)

    frame = Sandbox.frame
    monkeypatch.setattr(Sandbox, "frame", at_second_level)
    (root / "notes.md").chmod(0o755)
    code = "shutil.copy2('notes.md', 'copy'); hasattr(os, 'chmod'), os.stat('notes.md').st_mode"
    assert run(fs, code) == (False, 0o100644)
    assert not mode(root / "copy") & 0o100
