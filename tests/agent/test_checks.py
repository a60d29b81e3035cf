import pytest
from agent.scripts import code, last_seen

from coderuntime import ConfigError, Policy
from coderuntime.agent import Agent, CheckResult, ScriptedModel, command_check
from coderuntime.capabilities import Files


def test_a_failed_check_goes_back_to_the_model(runtime, refunded, records):
    model = ScriptedModel(["done", code("caps.shop.refund('a')"), "done now"])
    checks = {"refunded": lambda answer: (refunded == ["a"], "Order a is unpaid.")}
    result = Agent(runtime, model, verify=checks).run("Go.")
    assert "Check `refunded` failed. Order a is unpaid." in last_seen(model, 1)
    assert (result.answer, result.verified, result.ok) == ("done now", True, True)
    assert [r["outcome"] for r in records(runtime, result.session_id, "agent.check")] == ["failed", "passed"]


def test_a_check_that_cannot_be_made_is_no_pass(runtime):
    async def fine(answer):
        return True

    def broken(answer):
        raise OSError("no database")

    def silent(answer):
        return "yes"

    result = Agent(runtime, ScriptedModel(["done"]), verify=[fine, broken, silent]).run("Go.")
    assert [check.outcome for check in result.checks] == ["passed", "unchecked", "unchecked"]
    assert result.checks[1] == CheckResult("broken", "unchecked", "OSError: no database")
    assert (result.stop_reason, result.verified, result.ok) == ("finished", None, False)


def test_an_agent_that_stops_keeps_its_failures_but_no_stale_pass(runtime):
    def never(answer):
        raise AssertionError("Still wrong.")

    model = ScriptedModel(["done", code("1")])
    result = Agent(runtime, model, verify={"a": lambda _: True, "b": never}, max_steps=2).run("Go.")
    assert [check.outcome for check in result.checks] == ["unchecked", "failed"]
    assert (result.stop_reason, result.verified, result.answer) == ("max_steps", False, None)


def test_a_command_checks_the_root_and_reaches_nothing_else(make_runtime, tmp_path):
    (root := tmp_path / "work").mkdir()
    (canary := tmp_path / "canary").write_text("secret")
    runtime = make_runtime([Files(root)], policy=Policy(allow=["fs.*"]), audit=root / "logs")
    commands = ["cat out.txt && grep -q done", f"! cat {canary} && ! cat logs/*.jsonl", "no-such-program"]
    model = ScriptedModel(["done", code("caps.fs.write('out.txt', 'x')"), "done"])
    result = Agent(runtime, model, verify=[command_check(runtime, each) for each in commands]).run("Go.")
    assert "Exit status 1.\ncat: out.txt" in last_seen(model, 1)
    assert [check.outcome for check in result.checks] == ["passed", "passed", "unchecked"]


def test_a_command_needs_a_root_that_it_can_see(runtime, make_runtime, tmp_path):
    with pytest.raises(ConfigError, match="--root"):
        command_check(runtime, "true")
    with pytest.raises(ConfigError, match="staged"):
        command_check(make_runtime([Files(tmp_path, staged=True)]), "true")
