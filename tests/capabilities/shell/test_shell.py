import shutil
import threading
import time

import pytest

from coderuntime import ConfigError, Limits, Policy
from coderuntime.capabilities import Files, Shell


def test_rules_match_the_command_word_by_word(root, make_runtime):
    (root / "a").mkdir()
    (root / "a/keep").touch()
    (root / "echo").write_text("#!/bin/sh\nrm a/keep\n")
    (root / "echo").chmod(0o755)
    runtime = make_runtime([Shell(root)], policy=Policy(allow=["shell.run:echo", "shell.run:ls -a"]))
    with runtime.session() as session:
        allowed = session.call("shell.run", {"argv": [shutil.which("echo", path="/bin"), "a b/c"]})
        assert allowed.value["stdout"] == "a b/c\n" and allowed.calls[0].resources == ("echo 'a b/c'",)
        assert session.run("caps.shell.run(['ls', '-a'], cwd='a')['stdout']").value == ".\n..\nkeep\n"
        for argv in (["./echo"], ["a/../echo"], [str(root / "echo")], ["ls"], ["rm", "a/keep"], ["ls -a"]):
            assert session.call("shell.run", {"argv": argv}).error.kind == "denied", argv
        for argv in ([], "echo hi", ["echo", "\0"]):
            assert session.call("shell.run", {"argv": argv}).error.kind == "invalid_call", argv
    assert (root / "a/keep").exists()


def test_a_deny_holds_however_the_program_is_spelled(root, make_runtime):
    (root / "keep").touch()
    runtime = make_runtime([Shell(root)], policy=Policy(allow=["shell.*"], deny=["shell.run:rm"]))
    with runtime.session() as session:
        for program in ("rm", "/bin/rm", "/bin/../bin/rm"):
            assert session.call("shell.run", {"argv": [program, "./keep"]}).error.kind == "denied"
        assert session.call("shell.run", {"argv": ["no-such-program"]}).error.type == "FileNotFoundError"
    assert (root / "keep").exists()


def test_the_log_and_the_policy_inside_the_root_are_covered(root, make_runtime):
    rules = '[[rule]]\ndecision = "allow"\ncalls = ["shell.run"]\n'
    (root / "policy.toml").write_text(rules)
    runtime = make_runtime([Shell(root)], policy=Policy.load(root / "policy.toml"), audit=root / "logs")
    result = runtime.run(
        "caps.shell.run(['sh', '-c', 'cat logs/*; rm -r logs; echo > policy.toml; echo ran'])"
    )
    assert result.value["stdout"] == "ran\n"
    assert (root / "policy.toml").read_text() == rules and list((root / "logs").glob("*.jsonl"))


@pytest.mark.parametrize("how", ["deadline", "cancel"])
def test_the_program_ends_with_its_run(root, make_runtime, how):
    limits = Limits(wall_seconds=1 if how == "deadline" else 60)
    runtime = make_runtime([Shell(root)], policy=Policy(allow=["shell.run"]), limits=limits)

    def cancel():
        while how == "cancel" and not (root / "beats").exists():
            time.sleep(0.01)
        if how == "cancel":
            session.cancel()

    with runtime.session() as session:
        threading.Thread(target=cancel, daemon=True).start()
        result = session.run("caps.shell.run(['sh', '-c', 'while :; do echo >> beats; sleep .01; done'])")
    assert result.error.kind == "cancelled" if how == "cancel" else result.error or result.value["timed_out"]
    sizes = []
    while len(sizes) < 2 or sizes[-1] != sizes[-2]:
        assert len(sizes) < 50
        sizes.append(sum(path.stat().st_size for path in root.iterdir()))
        time.sleep(0.15)


def test_refuses_a_staged_root(root, tmp_path, make_runtime):
    (root / "sub").mkdir()
    (tmp_path / "other").mkdir()
    for staged, own in ((root, root), (root, root / "sub"), (root / "sub", root)):
        with pytest.raises(ConfigError, match="staged"):
            make_runtime([Files(staged, staged=True), Shell(own)])
    make_runtime([Files(tmp_path / "other", staged=True), Shell(root)])


@pytest.mark.parametrize(
    "settings",
    [
        {"network": "no"},
        {"timeout": 0},
        {"env": {"A": 1}},
        {"readable": "/opt"},
        {"root": "/"},
        {"root": "nowhere"},
    ],
)
def test_wrong_settings_are_named(tmp_path, settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        Shell(**{"root": tmp_path, **settings})


def test_the_roots_other_name_gets_round_no_rule(root, make_runtime):
    runtime = make_runtime(policy=Policy(allow=["*"]))
    (root / "go").write_text("#!/bin/sh\ntouch ran\n")
    (root / "go").chmod(0o755)
    policy = Policy(allow=["shell.run"], deny=["shell.run:./go"])
    with runtime.session(capabilities=[Shell(root)], policy=policy) as session:
        assert session.call("shell.run", {"argv": ["/usr/../workspace/go"]}).error.kind == "denied"
    assert not (root / "ran").exists()


def test_env_takes_only_the_names_that_the_host_allows(root, make_runtime):
    runtime = make_runtime(policy=Policy(allow=["*"]))
    asked = []
    shell, policy = Shell(root, allow_env=["MODE", "PATH"]), Policy(ask=["shell.run"])
    with runtime.session(
        capabilities=[shell], policy=policy, approver=lambda request: not asked.append(request.args["env"])
    ) as session:
        error = session.call("shell.run", {"argv": ["touch", "x"], "env": {"A": ""}}).error
        assert error.kind == "denied" and "'A'. Allowed: MODE, PATH." in error.message
        (root / "printenv").write_text("#!/bin/sh\n: > x\n")
        (root / "printenv").chmod(0o755)
        env = {"MODE": "quick-one", "PATH": str(root)}
        result = session.call("shell.run", {"argv": ["printenv", "MODE"], "env": env})
    assert (result.value["stdout"], asked) == ("quick-one\n", [env])
    assert '"MODE":"quick-one"' in session.log.read_text() and not (root / "x").exists()
    with runtime.session(capabilities=[Shell(root)]) as session:
        assert "Allowed: none" in session.call("shell.run", {"argv": ["true"], "env": env}).error.message
    for wrong in ("CI", ["A=1"], ["APP_*"]):
        with pytest.raises(ConfigError, match="allow_env"):
            Shell(root, allow_env=wrong)
