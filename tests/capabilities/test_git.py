import hashlib
import os
import shutil
import subprocess
from datetime import datetime

import pytest
from workspaces import Caller, fill, snapshot

from coderuntime import ConfigError, Policy, Runtime
from coderuntime.authoring.loading import load
from coderuntime.capabilities import Files, Git

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
POLICY = Policy(allow=["git.*", "fs.*"], deny=["fs.*:**/.env"])


def run(root, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.run(
        ["git", *arguments], cwd=root, env=env, check=True, capture_output=True, text=True
    ).stdout


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    with Runtime(policy=POLICY, audit=tmp_path_factory.mktemp("logs")) as shared:
        yield shared


@pytest.fixture
def root(tmp_path):
    root = fill(tmp_path / "root", {"a.txt": "one\n", "src/b.txt": "two\n", ".env": "CANARY=1\n"})
    run(root, "init", "-q", "-b", "main")
    with (root / ".git/config").open("a") as config:
        config.write("[user]\nname = Tester\nemail = tester@example.com\n")
    run(root, "add", ".")
    run(root, "commit", "-qm", "First")
    return root


@pytest.fixture
def open_git(runtime):
    sessions = []

    def open_(root, **options):
        sessions.append(runtime.session(capabilities=[*load("git", root=root), Files(root)], **options))
        return Caller(sessions[-1], "git")

    yield open_
    for session in sessions:
        session.close()


def test_status_diff_commit_log_and_show_agree_with_git(open_git, root):
    git = open_git(root)
    fill(root, {"a.txt": "uno\n", "new é.txt": "new\n"})
    (root / "src/b.txt").unlink()
    expected = {"a.txt": "modified", "new é.txt": "untracked", "src/b.txt": "deleted"}
    files = [{"path": path, "status": status} for path, status in expected.items()]
    assert git("status") == {"branch": "main", "files": files, "left_out": 0}
    assert git("diff") == run(root, "diff")
    assert git("diff", staged=True) == ""
    made = git("commit", message="Second\n\nWhy.")
    assert made == {"commit": run(root, "rev-parse", "HEAD").strip(), "files": list(expected), "left_out": 0}
    assert run(root, "status", "--porcelain") == ""
    assert "commit: Second" in run(root, "reflog")
    run(root, "fsck", "--strict")
    assert [(each["author"], each["message"]) for each in git("log")] == [
        ("Tester <tester@example.com>", "Second\n\nWhy."),
        ("Tester <tester@example.com>", "First"),
    ]
    assert len(git("log", paths="new é.txt")) == len(git("log", ref="HEAD~1..main")) == 1
    assert git("show", paths=["src"]).endswith(git("diff", ref="HEAD~1..HEAD", paths="src/b.txt"))
    assert "-one\n+uno\n" in git("show")
    assert "nothing to commit" in git.fails("commit", message="Again").message


def test_denied_files_stay_out_and_are_counted(open_git, root):
    git = open_git(root)
    odd = 'we"ird\ndiff --git a/.env'
    fill(
        root, {".env": "CANARY=2\n", odd: "CANARY=3\n", "a.txt": "diff --git a/x b/x\n", "ta\tb é": "seen\n"}
    )
    run(root, "add", ".")
    os.link(root / ".env", root / "twin")
    run(root, "add", "twin")
    diff = git("diff")
    assert "CANARY" not in diff and "+seen" in diff and "+diff --git a/x b/x" in diff
    assert diff.endswith("(3 files left out: protected, or not allowed by fs.read)\n")
    assert git("status")["left_out"] == 2
    assert "CANARY" not in git("show") + git("diff", paths=".env")
    git.refused("log", paths=".env")
    made = git("commit", message="Second")
    assert (made["files"], made["left_out"]) == (["a.txt", "ta\tb é"], 3)
    assert "CANARY" not in run(root, "show")
    assert "M  .env" in run(root, "status", "--porcelain")


def test_a_rule_for_git_grants_no_reading(open_git, root):
    fill(root, {"a.txt": "uno\n"})
    assert (
        open_git(root, policy=Policy(allow=["git.*"]))("diff")
        == "(1 file left out: protected, or not allowed by fs.read)\n"
    )


def test_protected_files_are_not_committed(make_runtime, root):
    fill(root, {"policy.toml": "", "a.txt": "uno\n"})
    runtime = make_runtime([Git(root)], policy=POLICY, audit=root / "logs", protect=[root / "policy.toml"])
    made = Caller(runtime.session(), "git")("commit", message="Second")
    assert made["files"] == run(root, "show", "--name-only", "--format=").split() == ["a.txt"]
    assert made["left_out"] >= 2


def test_arguments_cannot_become_options_or_name_a_blob(open_git, root, tmp_path):
    git, target = open_git(root), tmp_path / "written"
    blob = run(root, "rev-parse", "HEAD:.env").strip()
    for ref in (
        f"--output={target}",
        f"HEAD..--output={target}",
        "HEAD:.env",
        ":.env",
        blob,
        f"{blob}..{blob}",
    ):
        for action in ("diff", "log", "show"):
            assert git.fails(action, ref=ref).type == "ValueError"
    fill(root, {"--all": "dash\n", "a.txt": "uno\n"})
    assert git("diff", paths=[f"--output={target}", ":(top)a.txt", "*"]) == ""
    git.refused("diff", paths="../outside")
    assert git("commit", message="--amend", paths=["--all"])["files"] == ["--all"]
    assert run(root, "log", "--format=%s").split() == ["--amend", "First"]
    assert not target.exists()


def test_nothing_in_the_config_hooks_attributes_or_a_submodule_runs(open_git, root, tmp_path, monkeypatch):
    canary, script = tmp_path / "ran", tmp_path / "script"
    script.write_text(f"#!/bin/sh\necho $0 >> {canary}\n")
    script.chmod(0o755)
    shutil.copytree(root, tmp_path / "copy")
    (tmp_path / "copy").rename(root / "sub")
    run(root, "add", "sub")
    run(root, "commit", "-qm", "Add a submodule")
    settings = (
        f"[core]\nfsmonitor = {script}\npager = {script}\neditor = {script}\nhooksPath = {root}/hooks\n"
        f'[filter "x"]\nclean = {script}\nsmudge = {script}\n[diff]\nexternal = {script}\n'
        f'[diff "x"]\ntextconv = {script}\ncommand = {script}\n[gpg]\nprogram = {script}\n'
        "[commit]\ngpgSign = true\n[log]\nshowSignature = true\n"
    )
    for repository in (root, root / "sub"):
        with (repository / ".git/config").open("a") as config:
            config.write(f"[include]\npath = {root}/included\n")
    for folder in (root / "hooks", root / ".git/hooks"):
        folder.mkdir(exist_ok=True)
        for hook in ("pre-commit", "commit-msg", "post-commit", "reference-transaction", "post-index-change"):
            shutil.copy(script, folder / hook)
    git = open_git(root)
    attributes = "* filter=x diff=x\n"
    written = {"included": settings, ".gitattributes": attributes, "sub/.gitattributes": attributes}
    for path, content in (written | {"a.txt": "uno\n", "sub/a.txt": "uno\n"}).items():
        Caller(git.session, "fs")("write", path=path, content=content)
    monkeypatch.setenv("GIT_EXTERNAL_DIFF", str(script))
    assert git("status")["files"]
    assert "+uno" in git("diff")
    assert "a.txt" in git("commit", message="Third")["files"]
    assert "+uno" in git("show") and len(git("log")) == 3
    git("branch", name="old", start="HEAD~1")
    assert "a.txt" in git("switch", branch="old") and "a.txt" in git("switch", branch="main")
    assert git("restore", paths="a.txt", ref="old") and git("blame", path="a.txt")
    assert not canary.exists()
    run(root, "status")
    assert canary.exists(), "plain git does run them"


def test_a_file_that_needs_a_filter_is_not_committed_without_it(open_git, root):
    run(root, "config", "filter.crypt.required", "true")
    fill(root, {".gitattributes": "*.key filter=crypt\n", "a.key": "plain\n"})
    assert "a.key needs the git filter crypt" in open_git(root).fails("commit", message="Second").message
    assert len(run(root, "log", "--oneline").splitlines()) == 1


def test_new_repositories_worktrees_and_detached_heads_work(open_git, root, tmp_path):
    fresh = fill(tmp_path / "fresh", {"a.txt": "one\n"})
    run(fresh, "init", "-q")
    assert (open_git(fresh)("log"), open_git(fresh)("diff")) == ([], "")
    run(root, "pack-refs", "--all")
    run(root, "worktree", "add", "-q", "--detach", str(tmp_path / "linked"))
    (tmp_path / "linked/a.txt").unlink()
    shutil.rmtree(tmp_path / "linked/src")
    fill(tmp_path / "linked", {"a.txt/inner": "uno\n", "src": "now a file\n"})
    for place in (fresh, tmp_path / "linked"):
        made = open_git(place)("commit", message="Mine")
        assert run(place, "log", "-1", "--format=%H %s") == f"{made['commit']} Mine\n"
        assert run(place, "status", "--porcelain") == ""
    assert run(root, "log", "--format=%s") == "First\n"


def test_a_locked_or_merging_repository_is_left_alone(open_git, root):
    git = open_git(root)
    fill(root, {"a.txt": "uno\n", ".git/index.lock": ""})
    message = git.fails("commit", message="Second").message
    assert ".git/index.lock" in message and str(root) not in message
    (root / ".git/index.lock").rename(root / ".git/MERGE_HEAD")
    assert "merge" in git.fails("commit", message="Second").message
    assert run(root, "log", "--format=%s") == "First\n"


def test_an_approver_sees_which_files_would_be_committed(open_git, root):
    asked = []
    fill(root, {"a.txt": "uno\n", ".env": "CANARY=2\n"})
    policy = Policy(allow=["fs.*"], ask=["git.commit"])
    open_git(root, policy=policy, approver=lambda request: bool(asked.append(request.preview))).refused(
        "commit", message="x"
    )
    assert asked == ["modified: 'a.txt'\n(1 file left out: protected, or not allowed by fs.read)\n"]


def test_a_folder_that_is_no_repository_is_refused(root):
    with pytest.raises(ConfigError, match="git init"):
        Git(root / "src")


def test_a_commit_has_an_author_where_git_names_none(open_git, root, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    run(root, "config", "--remove-section", "user")
    git = open_git(fill(root, {"a.txt": "uno\n"}))
    git("commit", message="Second")
    assert git("log")[0]["author"] == "coderuntime <coderuntime@localhost>"


def commit_all(root, message):
    run(root, "add", "-Af")
    run(root, "commit", "-qm", message)


def state(root):
    """All that a switch or a restore could change."""
    files = {name: data for name, data in snapshot(root).items() if not name.startswith(".git/")}
    return files, run(root, "ls-files", "--stage"), run(root, "branch", "-v")


def on_branch(root, change):
    """Make the branch `other`, with whatever `change` does to the files."""
    run(root, "switch", "-qc", "other")
    change()
    commit_all(root, "Other")
    run(root, "switch", "-q", "main")


@pytest.fixture
def forked(root):
    """`other` changes a.txt, has a file in place of the folder src, and adds a folder and a link."""

    def change():
        shutil.rmtree(root / "src")
        fill(root, {"a.txt": "uno\n", "src": "a file\n", "new/é.sh": "run\n"})
        (root / "new/é.sh").chmod(0o755)
        (root / "new/link").symlink_to("../a.txt")

    on_branch(root, change)
    return root


def test_branch_and_switch_agree_with_git(open_git, forked, tmp_path):
    fill(forked, {".env": "CANARY=uncommitted\n", "untracked": "kept\n"})
    twin, git = shutil.copytree(forked, tmp_path / "twin"), open_git(forked)
    assert git("branch", name="fix/a", start="other") == git("branch") == ["fix/a", "main", "other"]
    assert git("switch", branch="fix/a") == ["a.txt", "new/link", "new/é.sh", "src", "src/b.txt"]
    assert "-one" not in str(git.noted()) and git.noted()[0]["after"] == hashlib.sha256(b"uno\n").hexdigest()
    run(twin, "switch", "-qc", "fix/a", "other")
    assert state(forked) == state(twin) and os.access(forked / "new/é.sh", os.X_OK)
    git("switch", branch="main")
    assert git("switch", branch="next", create=True) == []
    run(twin, "switch", "-qc", "next", "main")
    assert state(forked) == state(twin)
    assert run(forked, "rev-parse", "--abbrev-ref", "@{-1}") == "main\n"
    for name in ("main", "fix", "-f", "a..b", "HEAD", "refs/tags/a", "a b", "", "a.lock", "../../config"):
        assert git.fails("branch", name=name).type == "ValueError"
    assert "create=True" in git.fails("switch", branch="missing").message


@pytest.mark.parametrize(
    ("files", "command"),
    [
        ({"a.txt": "mine\n"}, ["status"]),
        ({"a.txt": "mine\n"}, ["add", "a.txt"]),
        ({"a.txt": "mine\n"}, ["update-index", "--assume-unchanged", "a.txt"]),
        ({"new/é.sh": "mine\n"}, ["status"]),
        *(({name: "mine\n", ".gitignore": "*\n"}, ["status"]) for name in ("new/é.sh", "new", "src/deep/x")),
    ],
)
def test_a_switch_loses_nothing_that_is_uncommitted(open_git, forked, files, command):
    run(fill(forked, files), *command)
    before = state(forked)
    assert "Nothing was changed" in open_git(forked).fails("switch", branch="other").message
    assert state(forked) == before


def test_switch_and_restore_obey_the_fs_rules(open_git, forked):
    before = state(forked)
    for rules, words in (
        ({"allow": ["git.*", "fs.read"]}, "no rule allows fs.write on a.txt"),
        ({"allow": ["*"], "deny": ["fs.delete"]}, "fs.delete on src/b.txt"),
        ({"allow": ["*"], "deny": ["fs.*:new/**"]}, "a file that you may not read"),
        ({"allow": ["fs.*", "git.*:fix/*"]}, "no rule allows git."),
    ):
        git = open_git(forked, policy=Policy(**rules))
        assert words in git.refused("switch", branch="other")
        assert words in git.refused("restore", paths=".", ref="other")
        assert state(forked) == before


def test_a_read_only_policy_lists_branches_and_a_denied_checkout_runs_no_git(open_git, forked, monkeypatch):
    rules = '[[rule]]\ndecision = "allow"\ncalls = ["*"]\neffects = ["read"]\n'
    rules += '[[rule]]\ndecision = "ask"\ncalls = ["fs.write"]'
    (policy := forked.with_name("policy.toml")).write_text(rules)
    git = open_git(forked, policy=Policy.load(policy))
    assert git("branches") == ["main", "other"]
    monkeypatch.setattr("coderuntime.capabilities.git.opened", lambda *args: opened.append(args))
    opened = []
    assert "a.txt" not in git.refused("switch", branch="other") + git.refused(
        "restore", paths=".", ref="other"
    )
    assert opened == []


def test_planning_for_a_checkout_that_is_then_refused_changes_nothing(open_git, forked):
    fill(forked, {"src/b.txt": "two\n"})  # Git would like to put its new time in the index.
    git = open_git(
        forked, policy=Policy(allow=["fs.read"], ask=["git.*", "fs.*"]), approver=lambda request: False
    )
    before = snapshot(forked)
    git.refused("switch", branch="other")
    git.refused("restore", paths=".", ref="other")
    assert snapshot(forked) == before


@pytest.mark.parametrize("name", ["logs/forged", "policy.toml", "out"])
def test_a_checkout_makes_no_protected_file_and_no_link_out(make_runtime, root, name):
    on_branch(root, lambda: (root / name).symlink_to("..") if name == "out" else fill(root, {name: "x"}))
    options = {"policy": Policy(allow=["*"]), "audit": root / "logs", "protect": [root / "policy.toml"]}
    with make_runtime([Git(root)], **options).session() as session:
        Caller(session, "git").refused("switch", branch="other")
        Caller(session, "git").refused("restore", paths=".", ref="other")
    assert not os.path.lexists(root / name)


def test_restore_agrees_with_git_and_logs_what_it_drops(open_git, forked, tmp_path):
    fill(forked, {"a.txt": "mine\n", "untracked": "kept\n"})
    twin, git = shutil.copytree(forked, tmp_path / "twin"), open_git(forked)
    assert git("restore", paths="a.txt") == ["a.txt"]
    assert "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-mine\n+one\n" in git.noted()[0]["diff"]
    for ref in ("other", "HEAD"):
        git("restore", paths=["."], ref=ref)
        run(twin, "restore", "--source", ref, "--staged", "--worktree", ".")
        assert state(forked) == state(twin)
    for paths in ("untracked", ["a.txt", "typo"], []):
        assert git.fails("restore", paths=paths).type == "ValueError"
    git.refused("restore", paths=".env")


def test_restore_writes_through_no_link(open_git, root, tmp_path):
    outside = fill(tmp_path / "outside", {"b.txt": "CANARY"})
    shutil.rmtree(root / "src")
    (root / "src").symlink_to(outside)
    (root / "a.txt").unlink()
    (root / "a.txt").hardlink_to(outside / "b.txt")
    git = open_git(root)
    assert "needs a folder" in git.fails("restore", paths=".").message
    git.refused("blame", path="a.txt")
    git("restore", paths="a.txt")
    assert (outside / "b.txt").read_text() == "CANARY" and "CANARY" not in git.session.log.read_text()


def test_files_under_ask_get_one_approval_for_what_it_showed(open_git, root):
    asked = []

    def approver(request):
        asked.append(request.preview)
        if len(asked) == 1:
            fill(root, {"a.txt": "newer\n"})
        return len(asked) != 2

    fill(root, {"a.txt": "mine\n", "src/b.txt": "mine\n"})
    git = open_git(root, policy=Policy(allow=["git.*", "fs.read"], ask=["fs.write"]), approver=approver)
    git.refused("restore", paths=".")
    assert "write: 'src/b.txt'" in asked[0] and "-newer" in asked[1]
    assert (root / "a.txt").read_text() == "newer\n"
    assert git("restore", paths=".") == ["a.txt", "src/b.txt"] and len(asked) == 3


def test_a_file_that_needs_a_filter_is_not_checked_out_without_it(open_git, root):
    on_branch(root, lambda: fill(root, {".gitattributes": "*.key filter=crypt\n", "a.key": "cipher\n"}))
    run(root, "config", "filter.crypt.required", "true")
    assert "a.key needs the git filter crypt" in open_git(root).fails("switch", branch="other").message
    assert not (root / "a.key").exists()


def test_blame_names_each_lines_commit_and_obeys_fs_read(open_git, root):
    commit_all(fill(root, {"a.txt": "one\n\ttwo\r\n"}), "Second")
    fill(root, {"a.txt": "one\n\ttwo\r\nthree"})
    (root / "link").symlink_to(".env")
    git = open_git(root)
    second, first = git("log")
    lines = git("blame", path="a.txt")
    assert [(each["line"], each["commit"], each["text"]) for each in lines] == [
        (1, first["commit"], "one"), (2, second["commit"], "\ttwo"), (3, None, "three")
    ]  # fmt: skip
    assert lines[0]["author"] == first["author"]
    assert datetime.fromisoformat(lines[0]["date"]) == datetime.fromisoformat(first["date"])
    assert git("blame", path="a.txt", ref="HEAD~1") == lines[:1]
    for args in (
        {"path": ".env"},
        {"path": ".env", "ref": "HEAD"},
        {"path": "link"},
        {"path": ".git/config"},
    ):
        git.refused("blame", **args)


@pytest.fixture
def newest_git(monkeypatch):
    if not (program := os.environ.get("CODERUNTIME_NEWEST_GIT")):
        pytest.skip("CODERUNTIME_NEWEST_GIT does not name a git of 2.54 or later")
    monkeypatch.setenv("PATH", os.path.dirname(program), prepend=os.pathsep)


@pytest.mark.parametrize("refs", ["files", "reftable"])
def test_a_linked_worktree_uses_its_own_branch(open_git, root, tmp_path, refs, request):
    if refs == "reftable":
        request.getfixturevalue("newest_git")
        run(root, "refs", "migrate", "--ref-format=reftable")
    run(root, "worktree", "add", "-qb", "feature", side := tmp_path / "side")
    commit_all(fill(side, {"a.txt": "side\n"}), "Second")
    main, git = run(root, "log", "--decorate-refs=main"), open_git(side)
    assert git("status") == {"branch": "feature", "files": [], "left_out": 0}
    git("switch", branch="next", create=True)
    fill(side, {"a.txt": "next\n"})
    git("commit", message="Third")
    assert [each["message"] for each in git("log")] == ["Third", "Second", "First"]
    assert "another worktree" in git.fails("switch", branch="main").message
    assert "another worktree" in open_git(root).fails("switch", branch="next").message
    assert "commit: Third" in run(root, "reflog", "next")
    assert git("switch", branch="feature") == ["a.txt"]
    assert run(side, "status", "-sb") == "## feature\n" and run(root, "status", "-sb") == "## main\n"
    assert run(root, "log", "--decorate-refs=main") == main


def test_no_hook_that_the_config_itself_names_runs(newest_git, open_git, root, tmp_path):
    run(root, "config", "hook.watch.command", f"touch {tmp_path}/ran; true")
    run(root, "config", "hook.watch.event", "reference-transaction")
    git = open_git(fill(root, {"a.txt": "uno\n"}))
    git("switch", branch="next", create=True)
    git("commit", message="Second")
    assert not (tmp_path / "ran").exists()
    run(root, "branch", "plain")
    assert (tmp_path / "ran").exists(), "plain git does run it"
