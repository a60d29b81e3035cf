"""A session's time zone is its snippets' local time, live, resumed and replayed."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest
from sessions import EVERYTHING, records
from worker.cpython import WITHOUT_LANDLOCK

from coderuntime import Capability, ConfigError, Context, Runtime, SessionError
from coderuntime.audit.replay import replay
from coderuntime.core.journal.folder import FolderStore

HOUR = "from datetime import datetime\ndatetime.fromtimestamp(0).hour"
LOCAL = """import sqlite3, time
from datetime import datetime
sql = sqlite3.connect(':memory:').execute("select datetime(?, 'unixepoch', 'localtime')", [at])
moment = datetime.fromtimestamp(at)
texts = {str(moment), time.strftime('%F %T', time.localtime(at)), sql.fetchone()[0]}
[texts, moment.timestamp(), time.mktime(moment.timetuple()), moment.astimezone().tzname() in time.tzname]"""


@pytest.fixture(scope="module", params=[None, WITHOUT_LANDLOCK], ids=["all layers", "no Landlock"])
def runtime(request, tmp_path_factory):
    with Runtime(audit=tmp_path_factory.mktemp("logs"), _layers=request.param) as runtime:
        yield runtime


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu"])
@pytest.mark.parametrize("at", [1_736_900_000, 1_752_500_000], ids=["January", "July"])
def test_python_and_native_code_agree_on_local_time(runtime, zone, at):
    there = datetime.fromtimestamp(at, ZoneInfo(zone)).replace(tzinfo=None)
    assert runtime.run(LOCAL, inputs={"at": at}, timezone=zone).value == [{str(there)}, at, at, True]


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "Etc/GMT+12"])  # One is always not on UTC's day.
def test_today_is_the_zones_today(runtime, zone):
    source = "from datetime import date, datetime\ndate.today(), datetime.today(), datetime.now()"
    before = datetime.now(ZoneInfo(zone)).replace(tzinfo=None)
    day, *moments = runtime.run(source, timezone=zone).value
    after = datetime.now(ZoneInfo(zone)).replace(tzinfo=None)
    assert day in (before.date(), after.date())
    assert all(before <= moment <= after for moment in moments)


def test_one_sessions_zone_is_not_the_next_ones(runtime):
    source = "import time\ntime.tzname, time.timezone"
    assert runtime.run(source, timezone=ZoneInfo("Asia/Tokyo")).value == (("JST", "JST"), -9 * 3600)
    assert runtime.run(source).value == (("UTC", "UTC"), 0)


@pytest.mark.parametrize(
    ("zone", "hour"), [("Asia/Tokyo", 9), (":Asia/Tokyo", 9), ("EST+05EDT", 19), ("", 0)]
)
def test_a_snippet_can_change_its_zone(runtime, zone, hour):
    source = f"import os, time\nos.environ['TZ'] = zone\ntime.tzset()\n{HOUR}, -time.timezone // 3600 % 24"
    assert runtime.run(source, inputs={"zone": zone}, timezone="Asia/Dubai").value == (hour, hour)


@pytest.mark.parametrize("zone", ["Mars/Base", "/etc/localtime", "../zones", "Asia"])
def test_a_snippet_that_names_no_zone_is_told_and_keeps_its_own(runtime, zone):
    with runtime.session(timezone="Asia/Tokyo") as session:
        error = session.run(f"import os, time\nos.environ['TZ'] = {zone!r}\ntime.tzset()").error
        assert error.type == "ValueError" and f"unknown time zone {zone!r}" in error.message
        assert session.run(HOUR).value == 9


@pytest.mark.parametrize(
    ("zone", "words"),
    [
        ("Asia/Tokio", "Did you mean 'Asia/Tokyo'"),
        ("asia/tokyo", "Did you mean 'Asia/Tokyo'"),
        ("New York", "America/New_York"),
        ("+09:00", "such as 'Asia/Tokyo'"),
        ("", "such as 'Asia/Tokyo'"),
        (9, "must be a name"),
    ],
)
def test_an_unknown_zone_is_refused_before_anything_is_logged(make_runtime, zone, words):
    runtime = make_runtime()
    for attempt in (make_runtime, runtime.session, lambda **given: runtime.conversation("c", **given)):
        with pytest.raises(ConfigError, match=words):
            attempt(timezone=zone)
    assert not list(runtime.audit.rglob("*.jsonl"))


def test_the_prompt_names_a_zone_that_was_set(make_runtime):
    plain, zoned = make_runtime(), make_runtime(timezone="Asia/Tokyo")
    assert "Local time" not in plain.describe()
    assert "Asia/Tokyo" in zoned.describe()
    with zoned.session(timezone="Europe/Oslo") as session:
        assert "Europe/Oslo" in session.describe()


@pytest.mark.parametrize(("zone", "hour"), [("Asia/Tokyo", 9), (None, 0)])
def test_a_resume_and_a_replay_take_the_zone_from_the_log(make_runtime, zone, hour):
    with make_runtime(timezone=zone).session() as session:
        now = session.run(
            "from datetime import date, datetime\nnow = date.today(), datetime.now()\nnow"
        ).value
    assert records(session.log, "session.start")[0].get("timezone") == zone
    elsewhere = make_runtime(timezone="America/Lima")
    with elsewhere.resume(session.id) as resumed:
        assert (resumed.timezone, resumed.run("now").value, resumed.run(HOUR).value) == (zone, now, hour)
        resumed.reset()
        assert resumed.run(HOUR).value == hour
    assert replay(FolderStore(elsewhere.audit).log(session.id)).runs == 4


def test_a_child_has_its_parents_zone_unless_given_another(make_runtime):
    helper = Capability("helper")

    @helper.action(effect="read")
    def hour(ctx: Context, zone: str | None = None) -> int:
        return runtime.run(HOUR, parent=ctx, timezone=zone).value

    runtime = make_runtime([helper], policy=EVERYTHING, timezone="America/Lima")
    source = "caps.helper.hour(), caps.helper.hour('Asia/Dubai')"
    assert runtime.run(source, timezone="Asia/Tokyo").value == (9, 4)


def test_a_conversation_keeps_its_zone(make_runtime):
    runtime = make_runtime()
    for given in ("Asia/Tokyo", "Asia/Tokyo", None):
        with runtime.conversation("c", timezone=given) as session:
            assert session.run(HOUR).value == 9
    with pytest.raises(SessionError, match="timezone"), runtime.conversation("c", timezone="UTC"):
        pass
