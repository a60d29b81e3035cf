"""What every adapter must do. Each framework's tests run it through that framework's own loop."""

import asyncio
import re
import runpy
import tempfile
import threading
import time
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from typing import ClassVar

import pydantic
import pytest
from drawn import png
from sessions import eventually, is_gone, records, server_pid
from stored_logs import read_records

from coderuntime import ConfigError, Limits, Policy

ROOT = Path(__file__).parents[2]
ANYTHING = Policy(allow=["tools.*"])


def shop():
    """Plain functions for each framework to make tools of, and the list of what they have done."""
    done = []

    def price(item: str, count: int = 1) -> int:
        """What some of an item cost.

        Args:
            item: Its name.
            count: How many.
        """
        return {"tea": 4, "jam": 7}[item] * count

    def refund(amount: int) -> str:
        """Pay money back.

        Args:
            amount: How much.
        """
        done.append(amount)
        return f"refunded {amount}"

    return [price, refund], done


def awkward(picture):
    """Tools of the kinds that go wrong in adapters. `picture` makes the framework's own type for an image."""

    class Bill(pydantic.BaseModel):
        total: Decimal
        due: date

    async def later() -> int:
        """Waits."""
        await asyncio.sleep(0)
        return 417

    def rows() -> object:
        """Yields."""
        yield from ({"n": n} for n in range(3))

    async def stream() -> object:
        """Waits and yields."""
        for n in range(3):
            yield {"n": n}

    def raw() -> bytes:
        """Gives bytes."""
        return b"raw"

    def when() -> object:
        """Gives dates."""
        return {"day": date(2030, 1, 2), "stay": timedelta(days=2)}

    def bill() -> object:
        """Gives a model."""
        return Bill(total="4.50", due="2030-01-02")

    def snap():
        """Gives an image."""
        return picture(png(1))

    def stuck() -> object:
        """Gives what can't cross."""
        return {"rows": [1, threading.Lock()]}

    def breaks() -> object:
        """Fails part-way."""
        yield 1
        raise KeyError("half way")

    def odd() -> str:
        """Has a name that is no Python name."""
        return "odd"

    odd.__name__ = "get-it"
    return [later, rows, stream, raw, when, bill, snap, stuck, breaks, odd]


def calls(folder):
    """Each logged call as (name, arguments, status), from logs whose chain holds."""
    found = []
    for log in sorted(folder.glob("*.jsonl")):
        list(read_records(log))
        ends = {each["call"]: each["status"] for each in records(log, "call.end")}
        found += [(each["name"], each["args"], ends[each["call"]]) for each in records(log, "call.start")]
    return found


def last_events(folder):
    return [records(log)[-1]["event"] for log in folder.glob("*.jsonl")]


def documented(heading, language="python"):
    """The first code block under a heading of the manual."""
    manual = "".join(
        (ROOT / "docs" / page).read_text() for page in ("integrations.md", "framework-approvals.md")
    )
    section = manual.partition(f"\n## {heading}\n")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run_documented(heading, **given):
    with tempfile.TemporaryDirectory() as folder:  # smolagents reads a tool's source.
        block = Path(folder, "block.py")
        block.write_text(documented(heading))
        return runpy.run_path(str(block), given)


@pytest.mark.usefixtures("offline")
class Contract:
    """A subclass gives `adapter(functions, **options)`, `converse(adapter, snippets)` and `picture(png)`.

    `converse` has a scripted model send the snippets in one conversation, and returns what it was shown.
    """

    def call(self, name, **args):
        return f"{name}({', '.join(f'{key}={value!r}' for key, value in args.items())})"

    @pytest.fixture(autouse=True)
    def _logs(self, tmp_path):
        self.logs = tmp_path / "logs"

    def make(self, functions=(), **options):
        return self.adapter(list(functions), **{"policy": ANYTHING, "audit": self.logs, **options})

    def test_steps_share_state_and_every_call_is_logged(self):
        functions, done = shop()
        with self.make(functions) as adapter:
            seen = self.converse(
                adapter,
                ["total = price('tea', 3)", "total += caps.tools.price(item='jam')", "print(refund(total))"],
            )
        assert "refunded 19" in seen[2]
        assert done == [19]
        assert calls(self.logs) == [
            ("tools.price", {"item": "tea", "count": 3}, "ok"),
            ("tools.price", {"item": "jam", "count": 1}, "ok"),
            ("tools.refund", {"amount": 19}, "ok"),
        ]
        assert last_events(self.logs) == ["session.end"]

    def test_the_model_sees_a_refusal_and_recovers(self):
        functions, done = shop()
        rule = {"decision": "allow", "calls": ["tools.refund"], "args": {"amount": {"maximum": 100}}}
        steps = [self.call("refund", amount=500), self.call("price", item="tea")]
        with self.make(functions, policy=Policy(rules=[rule])) as adapter:
            seen = self.converse(adapter, [*steps, self.call("refund", amount=100)])
        assert "PermissionDenied" in seen[0] and "tools.refund" in seen[0]
        assert "no rule allows tools.price" in seen[1]
        assert "refunded 100" in seen[2]
        assert done == [100]
        assert sorted(status for _, _, status in calls(self.logs)) == ["denied", "denied", "ok"]

    def test_nothing_happens_after_a_timeout(self):
        functions, done = shop()
        late = f"import time\ntry:\n    time.sleep(2)\nfinally:\n    {self.call('refund', amount=1)}"
        with self.make(functions, limits=Limits(wall_seconds=1)) as adapter:
            seen = self.converse(adapter, [late, self.call("refund", amount=2)])
            time.sleep(1.2)
        assert "TimeoutError" in seen[0]
        assert "refunded 2" in seen[1]
        assert done == [2]

    def test_tools_come_back_after_the_worker_is_killed(self):
        functions, done = shop()
        with self.make(functions, limits=Limits(cpu_seconds=0.2)) as adapter:
            seen = self.converse(adapter, ["sum(range(10**12))", self.call("refund", amount=3)])
        assert "variables are gone" in seen[0]
        assert done == [3]

    def test_an_approver_is_asked(self):
        functions, done = shop()
        options = {"policy": Policy(ask=["tools.refund"]), "approver": lambda ask: ask.args["amount"] < 5}
        with self.make(functions, **options) as adapter:
            seen = self.converse(adapter, [self.call("refund", amount=9), self.call("refund", amount=4)])
        assert "PermissionDenied" in seen[0]
        assert done == [4]

    def test_gathered_calls_keep_their_order(self):
        both = ", ".join(self.call("price", item=item).removeprefix("await ") for item in ("jam", "tea"))
        with self.make(shop()[0]) as adapter:
            (seen,) = self.converse(adapter, [f"import asyncio\nprint(await asyncio.gather({both}))"])
        assert re.findall(r"\d+", seen)[:2] == ["7", "4"]

    def test_wrong_arguments_do_not_reach_the_tool(self):
        functions, done = shop()
        with self.make(functions) as adapter:
            seen = self.converse(adapter, [self.call("refund", amount="all"), self.call("refund", sum=1)])
        assert all("InvalidCall" in each and "amount" in each for each in seen)
        assert done == []

    def test_a_tool_that_fails_is_logged_as_failing(self):
        with self.make(shop()[0]) as adapter:
            self.converse(adapter, [self.call("price", item="no such thing")])
        assert [status for _, _, status in calls(self.logs)] == ["error"]

    awkward_results: ClassVar = {
        "later": "417",
        "rows": "[{'n': 0}, {'n': 1}, {'n': 2}]",
        "stream": "[{'n': 0}, {'n': 1}, {'n': 2}]",
        "raw": "b'raw'",
        "when": "{'day': datetime.date(2030, 1, 2), 'stay': datetime.timedelta(days=2)}",
        "bill": "{'total': Decimal('4.50'), 'due': datetime.date(2030, 1, 2)}",
        "snap": "[Showed 1 image.]",
        "stuck": "result['rows'][1]: a value of type lock can't cross",
        "breaks": "Error",
        "get_it": "'odd'",
    }
    """What a snippet that prints each tool's result shows. A subclass changes what its framework does."""

    def test_awkward_tools_give_their_real_results_or_an_error_and_never_placeholder_text(self):
        snippets = [f"it = {self.call(name)}\nprint(repr(it)[:200])" for name in self.awkward_results]
        with self.make(awkward(self.picture)) as adapter:
            seen = dict(zip(self.awkward_results, map(str, self.converse(adapter, snippets)), strict=True))
        assert {
            name: seen[name] for name, text in self.awkward_results.items() if text not in seen[name]
        } == {}
        assert [text for text in seen.values() if " at 0x" in text] == []

    def test_two_conversations_share_no_variables(self):
        with self.make() as adapter:
            self.converse(adapter, ["secret = 'first user'"])
            (seen,) = self.converse(adapter, ["print(secret)"])
        assert "NameError" in seen

    def test_a_missing_policy_shows_the_line_to_add(self):
        with pytest.raises(ConfigError, match=re.escape('policy=Policy(allow=["tools.*"])')):
            self.adapter(shop()[0])

    def test_closing_ends_its_own_runtime(self):
        with self.make() as adapter:
            self.converse(adapter, ["1"])
            pid = server_pid(adapter.runtime)
        assert eventually(lambda: is_gone(pid))

    def test_a_borrowed_runtime_is_narrowed_and_stays_open(self, make_runtime):
        functions, done = shop()
        runtime = make_runtime(policy=ANYTHING)
        with self.adapter(functions, runtime=runtime, policy=Policy(allow=["tools.price"])) as adapter:
            seen = self.converse(adapter, [self.call("refund", amount=1), self.call("price", item="jam")])
        assert "PermissionDenied" in seen[0] and "7" in seen[1]
        assert done == []
        assert runtime.run("1 + 1").value == 2
