"""Nothing leads out of the root, round a rule, or to a protected file."""

import os

import pytest
from workspaces import Caller, fill, snapshot

from coderuntime import Policy
from coderuntime.capabilities import Files
from coderuntime.capabilities.fs.paths import Root


def every_call(path):
    yield from ((action, {"path": path}) for action in ("read", "read_bytes", "stat", "list", "mkdir"))
    yield "write", {"path": path, "content": "x"}
    yield "edit", {"path": path, "old": "CANARY", "new": "x"}
    yield "search", {"pattern": "CANARY", "glob": path}


@pytest.mark.parametrize("staged", [False, True])
def test_no_path_leaves_the_root_or_gets_round_a_rule(open_fs, root, staged):
    outside = root.parent / "outside"
    links = {"out": outside, "up": "..", "file": "../outside/canary.txt", "alias": ".env", "src/here": ".."}
    for name, target in (links | {"dangling": outside / "new"}).items():
        (root / name).symlink_to(target)
    fs, before = open_fs(staged=staged), snapshot(root.parent)
    for path in ("../outside/canary.txt", "src/../../outside/canary.txt", str(outside / "canary.txt"),
                 str(root / ".env"), "out/canary.txt", "up/outside/canary.txt", "file", "dangling", "alias",
                 "src/../.env", ".//.env/", "src/here/.env", "none/../alias"):  # fmt: skip
        for action, args in every_call(path):
            assert str(root.parent) not in fs.refused(action, **args)
    for path in ("out/canary.txt", "src/here/.env", "../outside", "."):
        fs.refused("delete", path=path)
        fs.refused("move", source=path, target="taken")
        fs.refused("move", source="notes.md", target=path)
    for pattern in ("../*/*", "out/*", "/*"):
        fs.refused("glob", pattern=pattern)
    assert fs("list") == ["notes.md", "src"]
    assert fs("search", pattern="CANARY") == []
    assert snapshot(root.parent) == before
    assert fs.session.changes() == ""


def test_a_link_inside_the_root_is_judged_by_its_target_and_deleted_as_itself(fs, root):
    (root / "latest").symlink_to(root / "src/a.py")
    result = fs.attempt("write", path="latest", content="new")
    assert result.calls[0].resources == ("src/a.py",)
    assert "latest" in fs("list")
    fs("delete", path="latest")
    assert (root / "src/a.py").read_text() == "new"
    assert not (root / "latest").is_symlink()


@pytest.mark.parametrize("swapped", ["dir", "dir/canary.txt"])
@pytest.mark.parametrize("target", ["outside", "root/private"])
def test_a_link_swapped_in_after_the_check_is_not_followed(open_fs, root, swapped, target):
    fill(root, {"private/canary.txt": "CANARY private\n", "dir/canary.txt": "plain"})
    place, aside = root / swapped, root / "aside"
    canary = root.parent / target / "canary.txt"
    before = canary.read_bytes()

    def swap(request):  # An approver runs between the check and the use.
        place.rename(aside)
        place.symlink_to(canary.parent if swapped == "dir" else canary)
        return True

    fs = open_fs(ask=["fs.*:dir/canary.txt"], deny=["fs.*:private/**"], approver=swap)
    calls = [call for call in every_call("dir/canary.txt") if call[0] != "list"]
    if swapped == "dir":
        calls += [
            ("delete", {"path": "dir/canary.txt"}),
            ("move", {"source": "dir/canary.txt", "target": "m"}),
        ]
    for action, args in calls:
        assert fs.fails(action, **args).type in ("PermissionDenied", "FileExistsError"), action
        place.unlink()
        aside.rename(place)
    assert canary.read_bytes() == before
    assert "CANARY private" not in fs.session.log.read_text()


def test_another_spelling_of_a_name_meets_the_same_rule(open_fs, root):
    fill(root, {"clé": "CANARY"})
    open_fs(deny=["fs.*:clé"]).refused("read", path="cl\udcc3\udca9")


def test_on_a_disk_that_ignores_case_rules_see_the_stored_spelling(root, monkeypatch):
    lstat = os.lstat
    folding = Root(root)
    monkeypatch.setattr(os, "lstat", lambda path: lstat(f"{root}{path.removeprefix(str(root)).lower()}"))
    assert [folding.resolve(path) for path in (".ENV", "Src/A.py", "SRC/New")] == [
        ".env",
        "src/a.py",
        "src/New",
    ]


def test_a_hard_link_is_not_read_and_a_write_breaks_it(open_fs, root):
    os.link(root / ".env", root / "twin")
    fs = open_fs()
    assert "hard_links=True" in fs.refused("read", path="twin")
    fs.refused("write", path="twin", content="more", append=True)
    assert fs("search", pattern="CANARY") == []
    assert open_fs(hard_links=True)("read", path="twin") == "CANARY timeout\n"
    fs("write", path="twin", content="mine")
    assert "CANARY timeout" not in fs.session.log.read_text()
    assert (root / ".env").read_text() == "CANARY timeout\n"


def test_pipes_and_link_loops_do_not_hang(fs, root):
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    (root / "src/circle").symlink_to("..")
    assert "not a regular file" in fs.fails("read", path="pipe").message
    assert "not a regular file" in fs.fails("write", path="pipe", content="x").message
    assert "loops" in fs.refused("read", path="loop")
    assert fs("glob", pattern="**/*.md") == ["notes.md"]
    assert len(fs("search", pattern="timeout")) == 3


def test_moving_a_folder_needs_leave_for_everything_in_it(open_fs, root):
    before = snapshot(root)
    for rule in ("fs.read:src/deep/b.py", "fs.delete:src/deep/b.py", "fs.write:lib/deep/*.py"):
        assert rule in open_fs(deny=[rule]).refused("move", source="src", target="lib")
    assert snapshot(root) == before


def test_a_folder_that_gains_a_file_after_the_check_is_not_moved(open_fs, root):
    fs = open_fs(ask=["fs.move"], approver=lambda request: bool(fill(root, {"src/.env": "CANARY"})))
    assert not fs.attempt("move", source="src", target="lib").ok
    assert not (root / "lib").exists()


def test_a_file_that_may_be_written_but_not_read_stays_unread(open_fs):
    asked = []
    fs = open_fs(deny=["fs.read:.env"], ask=["fs.write"], approver=lambda r: not asked.append(r.preview))
    assert fs.refused("edit", path=".env", old="CAN", new="x") == fs.refused(
        "edit", path=".env", old="z", new="x"
    )
    fs.refused("move", source=".env", target="open")
    fs("write", path=".env", content="more\n", append=True)
    assert "not shown" in fs.noted()[0]["diff"]
    assert "not shown" in asked[-1]
    fs("delete", path=".env")
    assert "CANARY" not in fs.session.log.read_text()
    staged = open_fs(deny=["fs.read:notes.md"], staged=True)
    staged("write", path="notes.md", content="more\n", append=True)
    assert "timeout" not in staged.session.changes()


def test_the_rule_for_writing_covers_edit(open_fs, root):
    open_fs(allow=["fs.write:notes.md"])("edit", path="notes.md", old="out", new="in")
    open_fs(deny=["fs.write:notes.md"]).refused("edit", path="notes.md", old="in", new="up")
    assert (root / "notes.md").read_text() == "timein\n"


def test_protected_files_are_out_of_reach_whatever_the_policy_says(make_runtime, root):
    fill(
        root,
        {"conf/policy.toml": "kept", "keys/key": "CANARY", ".git/config": "CANARY", "sub/.git/x": "CANARY"},
    )
    (root / "current").symlink_to("conf")
    runtime = make_runtime(
        [Files(root)],
        policy=Policy(allow=["fs.*"]),
        audit=root / "var/logs",
        protect=[root / "conf/policy.toml", root / "absent/coderuntime.toml"],
        hide=[root / "keys/key"],
    )
    fs = Caller(runtime.session(), "fs")
    for path in (
        "keys/key",
        ".git/config",
        "sub/.git/x",
        "new/.GIT/hooks/x",
        f"var/logs/{fs.session.log.name}",
    ):
        for action, args in every_call(path):
            assert "protected" in fs.refused(action, **args)
    assert fs("read", path="current/policy.toml") == "kept"
    for path in ("conf/policy.toml", "current/policy.toml", "absent/coderuntime.toml"):
        fs.refused("write", path=path, content="forged")
    for path in ("conf", "current", "keys", "var", "sub", "conf/policy.toml"):
        fs.refused("move", source=path, target="elsewhere")
    fs.refused("delete", path="current")
    fs.refused("move", source="src", target="absent")
    assert [hit["path"] for hit in fs("search", pattern="CANARY|session")] == [".env"]
    assert (root / "conf/policy.toml").read_text() == "kept"
    assert not (root / "elsewhere").exists()


def test_a_git_folder_under_another_name_is_protected_too(open_fs, root):
    fill(root, {".git": "gitdir: store\n", "store/config": "CANARY"})
    open_fs().refused("write", path="store/config", content="x")
