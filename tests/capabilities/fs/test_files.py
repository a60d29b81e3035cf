import hashlib
import os
import time

import pytest
from workspaces import fill, snapshot

from coderuntime import ConfigError
from coderuntime.capabilities import Files
from coderuntime.capabilities.fs import disk, search


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture(params=[False, True], ids=["direct", "staged"])
def either(request, open_fs):
    return open_fs(staged=request.param)


def test_a_write_makes_its_folders_and_is_seen_by_every_action(either):
    either("write", path="out/new/r.txt", content="one\r\n")
    either("write", path="out/new/r.txt", content=b"two\n", append=True)
    assert either("read", path="out/./new/../new/r.txt") == "one\r\ntwo\n"
    assert either("list") == ["notes.md", "out", "src"]
    assert either("list", path="out") == ["out/new"]
    assert either("glob", pattern="**/*.txt") == ["out/new/r.txt"]
    assert either("search", pattern="^tw") == [{"path": "out/new/r.txt", "line": 2, "text": "two"}]
    found = either("stat", path="out/new/r.txt")
    assert (found["type"], found["size"]) == ("file", 9)
    assert found["modified"] == pytest.approx(time.time(), abs=100)
    assert either("stat", path=".")["type"] == "dir"


def test_files_and_folders_move_and_are_deleted(either):
    either("move", source="src", target="lib/code")
    either("move", source="lib/code/a.py", target="notes.md")
    either("delete", path="lib/code/deep/b.py")
    either("delete", path="lib/code/deep")
    either("mkdir", path="lib/code")
    assert either("glob", pattern="**") == ["lib", "lib/code", "notes.md"]
    assert either("read", path="notes.md") == "timeout = 1\n"


def test_mistakes_raise_the_usual_errors_without_host_paths(either, root):
    before = snapshot(root)
    for expected, action, args in [
        ("FileNotFoundError", "read", {"path": "src/none.py"}),
        ("FileNotFoundError", "stat", {"path": "no/ne"}),
        ("FileNotFoundError", "list", {"path": "none"}),
        ("FileNotFoundError", "delete", {"path": "none"}),
        ("FileNotFoundError", "move", {"source": "none", "target": "x/y"}),
        ("FileExistsError", "write", {"path": "notes.md", "content": "", "exclusive": True}),
        ("FileExistsError", "mkdir", {"path": "notes.md"}),
        ("FileExistsError", "move", {"source": "src", "target": "notes.md"}),
        ("IsADirectoryError", "read", {"path": "src"}),
        ("IsADirectoryError", "write", {"path": "src", "content": ""}),
        ("IsADirectoryError", "move", {"source": "notes.md", "target": "src"}),
        ("NotADirectoryError", "list", {"path": "notes.md"}),
        ("NotADirectoryError", "write", {"path": "notes.md/x", "content": ""}),
        ("OSError", "delete", {"path": "src"}),
        ("OSError", "write", {"path": "x" * 300, "content": ""}),
        ("ValueError", "move", {"source": "src", "target": "src/deep/in"}),
        ("ValueError", "read", {"path": "notes.md\0.py"}),
        ("ValueError", "search", {"pattern": "(", "glob": "*.none"}),
        ("ValueError", "glob", {"pattern": "*/../*"}),
    ]:
        error = either.fails(action, **args)
        assert (error.type, str(root.parent) in error.message) == (expected, False), (action, args, error)
    assert snapshot(root) == before
    assert either.session.changes() == ""


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("*.py", []),
        ("**/*.py", ["src/a.py", "src/deep/b.py"]),
        ("src/**", ["src/a.py", "src/deep", "src/deep/b.py"]),
        ("src/*/", ["src/deep"]),
        ("**/**/deep/**/?.py", ["src/deep/b.py"]),
        ("**/[a].{py,md}", ["src/a.py"]),
        ("./notes.md", ["notes.md"]),
        ("none/*", []),
    ],
)
def test_globs(fs, pattern, expected):
    assert fs("glob", pattern=pattern) == expected


def test_listings_work_when_only_part_of_the_root_is_allowed(open_fs):
    fs = open_fs(allow=["fs.read:src/**"])
    assert fs("list") == ["src"]
    assert fs("glob", pattern="**/*.py") == ["src/a.py", "src/deep/b.py"]
    assert [(hit["path"], hit["line"]) for hit in fs("search", pattern="timeout")] == [
        ("src/a.py", 1),
        ("src/deep/b.py", 2),
    ]
    narrow = open_fs(allow=["fs.read:src/deep/*.py"])
    assert narrow("glob", pattern="**") == ["src", "src/deep", "src/deep/b.py"]


def test_listings_leave_out_what_needs_approval(open_fs):
    fs = open_fs(ask=["fs.read:src/deep/**"], approver=lambda request: True)
    assert [hit["path"] for hit in fs("search", pattern="timeout")] == ["notes.md", "src/a.py"]


def test_search_takes_a_file_or_a_folder_as_its_glob(fs):
    assert len(fs("search", pattern="timeout", glob="src")) == 2
    assert len(fs("search", pattern=r"(?<=timeout = )\d", glob="src/a.py")) == 1
    assert fs.fails("search", pattern="x", glob="scr").type == "FileNotFoundError"


def test_a_file_too_large_to_read_can_be_searched(open_fs, root):
    fill(root, {"big.log": "filler line\n" * 250_000 + "x" * 5000 + "needle\n"})
    fs = open_fs(max_bytes=1000)
    assert "over the limit of 1,000" in fs.fails("read", path="big.log").message
    assert "over the limit" in fs.fails("write", path="new", content="x" * 1001).message
    assert fs("search", pattern="needle") == [
        {"path": "big.log", "line": 250_001, "text": "…" + "x" * 500 + "needle"}
    ]


def test_a_backtracking_pattern_is_stopped_and_the_next_search_works(fs, root, monkeypatch):
    fill(root, {"a.txt": "a" * 60 + "!"})
    with monkeypatch.context() as patch:
        patch.setattr(search, "_BATCH_SECONDS", 0.4)
        error = fs.fails("search", pattern="(a+)+$")
    assert (error.kind, "too long" in error.message) == ("capability", True)
    assert len(fs("search", pattern="a+!")) == 1


def test_edits_of_one_file_at_once_all_take_effect(either):
    either("write", path="n.txt", content="".join(f"<{n}>\n" for n in range(20)))
    assert either.session.run("caps.fs.edit.map([('n.txt', f'<{n}>', str(n)) for n in range(20)])").ok
    assert either("read", path="n.txt").split() == [str(n) for n in range(20)]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(fs, root, monkeypatch):
    def full(descriptor, mode):
        raise OSError(28, "No space left on device")

    before = snapshot(root)
    monkeypatch.setattr(os, "fchmod", full)
    assert "No space left" in fs.fails("write", path="notes.md", content="new").message
    assert snapshot(root) == before


def test_the_log_has_hashes_and_a_diff(fs):
    fs("edit", path="src/a.py", old="1", new="5")
    assert fs.noted() == [
        {
            "path": "src/a.py",
            "before": sha("timeout = 1\n"),
            "after": sha("timeout = 5\n"),
            "diff": "--- a/src/a.py\n+++ b/src/a.py\n@@ -1 +1 @@\n-timeout = 1\n+timeout = 5\n",
        }
    ]
    fs("move", source="src/a.py", target="notes.md")
    assert [(each["path"], each["before"], each["after"]) for each in fs.noted()] == [
        ("src/a.py", sha("timeout = 5\n"), None),
        ("notes.md", sha("timeout\n"), sha("timeout = 5\n")),
    ]


def test_an_approver_sees_the_diff_before_anything_changes(open_fs, root):
    asked = []
    fs = open_fs(ask=["fs.write", "fs.delete"], approver=lambda request: bool(asked.append(request.preview)))
    fs.refused("write", path="notes.md", content="new\n")
    fs.refused("edit", path="notes.md", old="out", new="in")
    fs.refused("delete", path="notes.md")
    assert [text.split("@@\n")[1] for text in asked] == [
        "-timeout\n+new\n",
        "-timeout\n+timein\n",
        "-timeout\n",
    ]
    assert (root / "notes.md").read_text() == "timeout\n"


def test_bad_settings_name_their_cause(root):
    with pytest.raises(ConfigError, match="not a folder"):
        Files(root / "none")
    with pytest.raises(ConfigError, match="true or false"):
        Files(root, staged="no")


def test_a_path_with_a_final_slash_never_becomes_a_file(open_fs, root):
    fs = open_fs()
    assert "Add the file's name" in fs.fails("write", path="archive/", content="x").message
    assert "Add the file's name" in fs.fails("move", source="notes.md", target="archive/").message
    assert (root / "notes.md").is_file() and not (root / "archive").exists()
    fs("move", source="src", target="archive/")
    assert (root / "archive").is_dir()


@pytest.mark.parametrize("staged", [False, True])
def test_an_exclusive_write_does_not_go_through_a_broken_link(open_fs, root, staged):
    (root / "link").symlink_to("elsewhere")
    session = open_fs(staged=staged).session
    assert session.run("caps.fs.write('link', 'x', exclusive=True)").error.type == "FileExistsError"
    assert session.run("caps.fs.read('elsewhere')").error.type == "FileNotFoundError"


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="the system has no files without a name")
@pytest.mark.parametrize("nameless", [True, False])
def test_a_file_being_written_has_no_name_that_a_kill_could_leave(fs, root, monkeypatch, nameless):
    before, during, add = {*root.iterdir()}, set(), disk.add_synced

    def watched(*args):
        size = add(*args)
        during.update(root.iterdir())
        return size

    monkeypatch.setattr(disk, "add_synced", watched)
    if not nameless:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY)  # Refused, as on NFS.
    assert fs.session.run("caps.fs.write('notes.md', 'new')").ok
    assert (during == before) is nameless
    assert {*root.iterdir()} == before and (root / "notes.md").read_text() == "new"
