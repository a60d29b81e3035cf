"""What every adapter that can pause must do. Each request below is served by a new process."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from sessions import records
from stored_logs import read_records

TWO_IN_A_ROW = "mail('a')\nprint(refund(1))\nmail('b')\nprint(refund(2))"


def amounts(reply):
    return [each["args"]["amount"] for each in reply["asked"]]


class Pausing:
    """A subclass names its `application` in apps/, and `by`: who the log says gave an answer."""

    by = "boss"

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls):
        script = Path(__file__).parent / "apps" / cls.application
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, script], **pipes) as process:
            yield process

    @pytest.fixture(autouse=True)
    def _place(self, server, tmp_path):
        self.process, self.folder = server, tmp_path
        (tmp_path / "effects").touch()

    def request(self, **request):
        """The reply, or None if its process died."""
        reply = self.folder / "reply"
        reply.unlink(missing_ok=True)
        print(json.dumps({"folder": str(self.folder), **request}), file=self.process.stdin, flush=True)
        assert self.process.stdout.readline()
        return json.loads(reply.read_text()) if reply.exists() else None

    def say(self, *turns, **options):
        return self.request(say=json.dumps([[t] if isinstance(t, str) else t for t in turns]), **options)

    def answer(self, reply, *answers, **options):
        given = dict(zip([each["id"] for each in reply["asked"]], answers, strict=False))
        return self.request(state=reply["state"], answers=given, **options)

    @property
    def effects(self):
        return (self.folder / "effects").read_text().splitlines()

    def logged(self, event):
        (log,) = (self.folder / "logs").glob("*.jsonl")
        list(read_records(log))
        return records(log, event)

    def test_approvals_in_a_row_repeat_no_effect_even_if_each_resume_comes_twice(self):
        first = self.say("n = 41", TWO_IN_A_ROW, "n + 1")
        assert (amounts(first), self.effects) == ([1], ["mail a"])
        assert (first["asked"][0]["name"], first["asked"][0]["source"]) == (
            "tools.refund",
            "print(refund(1))",
        )
        for _ in range(2):  # The second yes is for the first request, and must not count for the next.
            second = self.answer(first, True)
            assert (amounts(second), self.effects) == ([2], ["mail a", "refund 1", "mail b"])
        for _ in range(2):
            done = self.answer(second, True)
            assert (done["asked"], done["seen"][1:]) == ([], ["refund 1\nrefund 2", "42"])
        assert self.effects == ["mail a", "refund 1", "mail b", "refund 2"]
        decisions = [(each["id"], each["by"], each["channel"]) for each in self.logged("approval.decision")]
        assert decisions == [(each["asked"][0]["id"], self.by, self.channel) for each in (first, second)]

    def test_approvals_at_once_each_get_their_own_answer(self):
        asked = self.say("[type(each).__name__ for each in refund.map([1, 2, 3], return_exceptions=True)]")
        assert amounts(asked) == [1, 2, 3]
        rest = self.answer(asked, True, False)
        assert (amounts(rest), self.effects) == ([3], [])
        assert self.answer(rest, True)["seen"] == ["['str', 'PermissionDenied', 'str']"]
        assert sorted(self.effects) == ["refund 1", "refund 3"]

    def test_a_refusal_reaches_the_model_with_what_has_happened_and_keeps_the_variables(self):
        refused, later = self.answer(self.say("n = 41", TWO_IN_A_ROW, "n + 1"), False)["seen"][1:]
        assert all(text in refused for text in ("PermissionDenied", "too much", "tools.mail, 1 call"))
        assert (later, self.effects) == ("42", ["mail a"])
        assert [(each["approved"], each["by"]) for each in self.logged("approval.decision")] == [
            (False, self.by)
        ]

    def test_parallel_tool_calls_each_run_once(self):
        reply, shown = self.say(["mail('a')\nrefund(1)", "mail('b')\nrefund(2)", "mail('c')"]), []
        for _ in range(2):
            shown += amounts(reply)
            reply = self.answer(reply, True)
        assert (sorted(shown), reply["asked"]) == ([1, 2], [])
        assert sorted(reply["seen"]) == ["'mail c'", "'refund 1'", "'refund 2'"]
        assert sorted(self.effects) == ["mail a", "mail b", "mail c", "refund 1", "refund 2"]

    def test_a_new_message_cancels_the_snippet_and_a_late_yes_does_nothing(self):
        asked = self.say("n = 3", TWO_IN_A_ROW)
        instead = self.say("mail('c')", "refund(n)", state=asked["state"])
        assert all(
            text in instead["seen"][-1] for text in ("was cancelled", "tools.mail, 1 call", "'mail c'")
        )
        assert "raised" not in self.answer(asked, True)
        assert self.effects == ["mail a", "mail c"]
        assert self.answer(instead, True)["seen"][-1] == "'refund 3'"
        assert self.effects == ["mail a", "mail c", "refund 3"]

    def test_the_same_snippet_after_a_new_message_goes_on_where_it_was(self):
        asked = self.say("mail('a')\nrefund(1)")
        again = self.say("mail('a')\nrefund(1)", state=asked["state"])
        assert again["asked"] == asked["asked"]
        assert self.answer(again, True)["seen"] == ["'refund 1'"]
        assert self.effects == ["mail a", "refund 1"]

    def test_a_resume_that_finds_another_store_runs_nothing_and_can_be_made_again(self):
        asked = self.say("mail('a')\nrefund(1)")
        assert "log does not have" in self.answer(asked, True, audit="elsewhere")["raised"]
        assert self.effects == ["mail a"]
        assert self.answer(asked, True)["seen"] == ["'refund 1'"]
        assert self.effects == ["mail a", "refund 1"]

    def test_a_process_that_dies_while_it_resumes_repeats_nothing(self):
        asked = self.say("refund(1)\nmail('crash')")
        assert self.answer(asked, True) is None
        assert "OutcomeUnknown" in self.answer(asked, True)["seen"][0]
        assert self.effects == ["refund 1", "mail crash"]

    def test_a_conversation_goes_on_in_another_process_for_its_own_user_and_agent_alone(self):
        self.say("n = 41")
        assert "NameError" in self.say("n", user="bob")["seen"][-1]
        assert "NameError" in self.say("n", agent="another")["seen"][-1]
        assert self.say("n + 1")["seen"][-1] == "42"
