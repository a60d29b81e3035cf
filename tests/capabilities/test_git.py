import os
import shutil
import subprocess

import pytest
from workspaces import Caller, fill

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
