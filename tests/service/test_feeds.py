import json
from itertools import takewhile

import pytest

from coderuntime.service.feeds import MOST_BYTES, MOST_EVENTS, PREVIEW_CHARS, Feed


def printed(events):
    return "".join(data["text"] for _, kind, data in events if kind == "stdout")


def test_events_arrive_while_the_task_runs_and_a_reader_can_reattach(served):
    task_id = served.submit("print('one'); caps.shop.wait('live'); print('two')")
    first = list(takewhile(lambda event: event[1] != "call.start", served.events(task_id)))
    assert printed(first) == "one\n"
    served.gate("live").set()
    rest = list(served.events(task_id, after=[id for id, _, _ in first if id][-1]))
    assert [kind for id, kind, _ in rest if id] == ["call.start", "call.end", "stdout"]
    assert (printed(rest), rest[-1][2]) == ("two\n", {"status": "done"})
    assert printed(served.events(task_id)) == "one\ntwo\n"


@pytest.mark.parametrize("kind", ["code", "task"])
def test_output_from_before_a_pause_is_not_sent_twice(served, kind):
    code = "# Twice.\nprint('a'); caps.shop.refund('1'); print('b'); caps.shop.refund('2'); print('c')"
    task_id, events = served.submit(**{kind: code}), []
    for event in served.events(task_id):
        events.append(event)
        if event[2] == {"status": "paused"} and (task := served.get(task_id))["pending"]:
            served.decide(task)
    ids = [int(id) for id, _, _ in events if id]
    assert printed(events) == "a\nb\nc\n" and ids == sorted(set(ids))


def test_a_reader_that_fell_behind_is_told_what_it_missed(served):
    task = served.run("for n in range(40): print(n, 'x' * 20_000, flush=True)\nprint('end')")
    events = list(served.events(task["task_id"], after=1))
    assert events[0][1] == "reset" and events[0][2]["dropped"] > 1
    assert printed(events).endswith("end\n") and len(printed(events)) <= MOST_BYTES
    assert len(task["stream_preview"]) == PREVIEW_CHARS


def test_a_feed_stays_within_its_size():
    feed = Feed.for_attempt(1, None, "")
    for n in range(3 * MOST_EVENTS):
        feed.add("text", f"{n}")
    entries, dropped = feed.after(0)
    assert (len(entries), dropped) == (MOST_EVENTS, 2 * MOST_EVENTS)
    assert feed.after(entries[0].id - 1) == (entries, None)
    feed.add("stdout", "\U0001f600" * 300_000)
    assert sum(len(each.data) for each in feed.after(0)[0]) <= MOST_BYTES


def test_an_id_from_before_a_crash_starts_the_reader_afresh():
    before = Feed.for_attempt(1, None, "")
    before.add("stdout", "lost")
    after = Feed.for_attempt(2, None, "")
    after.add("stdout", "again")
    entries, dropped = after.after(before.after(0)[0][-1].id)
    assert dropped == 0 and json.loads(entries[-1].data) == {"text": "again"}
