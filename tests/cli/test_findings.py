"""`audit findings`, `handle` and `sql`, and the report that leads with the same list."""

import re

import pytest
from audit_support import HOSTILE, KEY, UNSEEN, Script, audit, copy_fixtures, rechain

from coderuntime.audit import report

SECRET = "q7ZpLw93xT4vBn8Ks2Rd"
WHY = ("--by", "desk", "--reason", "The key was changed.")


def leak(folder, session="s1", to="drop@outside.example", key=None):
    script = Script(folder, session, key).call(resource=".env", result=SECRET)
    return script.call("mail.send", to, args={"to": to, "body": SECRET}, effect="external").finish()


def ids(*words):
    return [row["id"] for row in audit("findings", "--json", *words).json]


@pytest.fixture
def logs(tmp_path):
    return leak(tmp_path / "logs").parent


@pytest.fixture
def sql():
    pytest.importorskip("duckdb")
    return lambda query, logs: audit("sql", query, logs, "--json")


def test_a_handled_finding_goes_and_comes_back_when_it_grows(logs, either_store, tmp_path):
    audit("copy", logs, either_store)
    (id,), store = ids(either_store), ("--audit", either_store)
    assert audit("handle", id, *WHY, *store).status == 0
    assert ids(*store) == [] and ids(*store, "--handled") == [id]
    assert "Handled by desk on 20" in audit("findings", *store, "--handled").out
    assert audit("copy", either_store, tmp_path / "copy").status == 0
    assert ids(tmp_path / "copy") == []

    audit("copy", leak(tmp_path / "more", "s2"), either_store)
    assert (
        ids(*store) == [id] and "It has grown since it was handled by desk" in audit("findings", *store).out
    )
    audit("handle", id, *WHY, *store)
    assert ids(*store) == []
    audit("handle", id, *WHY, *store, "--reopen")
    assert ids(*store) == [id]


def test_a_mark_needs_a_finding_a_name_and_a_reason(logs):
    (id,) = ids(logs)
    assert "no finding nope" in audit("handle", id, "nope", *WHY, "--audit", logs).err
    assert "--reason needs" in audit("handle", id, "--by", "a", "--reason", " ", "--audit", logs).err
    assert ids(logs) == [id]


def test_a_mark_that_was_altered_or_removed_shows_and_hides_nothing(logs, tmp_path):
    (id,), marks = ids(logs), logs / "review.log"
    for _ in range(2):
        audit("handle", id, *WHY, "--audit", logs)
    audit("seal", logs, "-o", tmp_path / "seal")
    assert audit("verify", logs, "--seal", tmp_path / "seal").status == 0
    marks.write_bytes(marks.read_bytes().replace(b"desk", b"boss", 1))
    ran = audit("findings", logs, "--json")
    assert (ran.status, [row["kind"] for row in ran.json]) == (1, ["verify", "leak"])
    assert audit("verify", logs).status == 1
    assert "Nothing was marked" in audit("handle", id, *WHY, "--audit", logs).err
    marks.unlink()
    assert "review.log" in audit("verify", logs, "--seal", tmp_path / "seal").out


def test_with_a_key_only_a_signed_mark_hides_a_finding(tmp_path):
    logs, key = leak(tmp_path / "logs", key=KEY).parent, ("--key-file", tmp_path / "key")
    key[1].write_bytes(KEY)
    (id,) = ids(logs, *key)
    assert "Give --key-file" in audit("handle", id, *WHY, "--audit", logs).err
    audit("handle", id, *WHY, "--audit", logs, *key)
    assert ids(logs, *key) == []
    (tmp_path / "newer").write_text("a newer key")
    assert ids(logs, *key, "--key-file", tmp_path / "newer") == []
    rechain(logs / "review.log", lambda records: [{**each, "times": 99} for each in records])
    assert ids(logs, *key) == [id] and "did not sign" in audit("findings", logs, *key).err


def test_damaged_and_pruned_logs_are_named_and_the_rest_is_still_found(logs):
    Script(logs, "old", labels={"a": "b"}).finish()
    audit("prune", logs, "--label", "a=b")
    (logs / "junk.jsonl").write_text("junk\n")
    ran = audit("findings", logs, "--json")
    assert (ran.status, [row["kind"] for row in ran.json]) == (1, ["verify", "leak"])
    assert "damaged" in ran.err and "junk" in ran.err and "were pruned" in ran.err


def test_hostile_text_stays_text(tmp_path):
    leak(tmp_path, to=HOSTILE)
    audit("handle", *ids(tmp_path), "--by", HOSTILE, "--reason", f"a\nHIGH {HOSTILE}", "--audit", tmp_path)
    for words in (("findings", tmp_path, "--handled"), ("trace", tmp_path, 2), ("report", tmp_path)):
        out = audit(*words).out
        assert "\\u202e" in out and not set(UNSEEN) & set(out) and "\nHIGH" not in out
    assert "<img" not in out


def test_the_report_leads_with_the_same_list_and_each_link_has_its_place(tmp_path):
    logs = copy_fixtures(tmp_path)
    leak(logs, "s-1")
    rows, page = audit("findings", logs, "--json").json, audit("report", logs).out
    assert re.findall(r'id="finding-(\w+)"', page) == [row["id"] for row in rows]
    anchors = [call["anchor"] for row in rows for call in row["calls"]]
    assert len(anchors) > 5 and all(f'id="{anchor}"' in page for anchor in anchors)
    assert "do.This" not in page and "do.\nThis" in page


def test_the_report_of_many_sessions_keeps_to_its_size_and_draws_the_gravest(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "_MOST_BYTES", 100_000)
    for n in range(60):
        Script(tmp_path, f"a{n}", code="x = 1\n" * 99, labels={"k": "v" * 150}).call(
            resource=f"{n}", status="denied"
        ).finish()
    leak(tmp_path, "z")
    page = audit("report", tmp_path).out
    assert len(page.encode()) < 100_000 and 'id="s.z.5"' in page
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r' id="([^"]+)"', page))


def test_each_table_has_the_sessions_rows(sql, tmp_path):
    logs = copy_fixtures(tmp_path)
    for table in ("sessions", "runs", "calls", "approvals", "findings"):
        assert sql(f"select * from {table} where session = 'refunds'", logs).json
    counted = sql("select count(*) n, count(ts) dated from calls;", logs).json
    assert counted == [dict.fromkeys(("n", "dated"), len(audit("calls", logs, "--json").json))]
    query = "select approved, seconds >= 0 ok, (args->>'amount')::double > 0 paid from approvals"
    assert {"approved": True, "ok": True, "paid": True} in sql(query, logs).json


def test_sql_reads_only_the_tables(sql, logs, tmp_path):
    (canary := tmp_path / "canary.csv").write_text("word\nfeathers\n")
    for query in (
        f"select * from '{canary}'",
        f"select * from read_text('{canary}')",
        f"select * from glob('{tmp_path}/*')",
        f"copy calls to '{tmp_path}/out.csv'",
        f"attach '{tmp_path}/out.db'",
        f"set enable_external_access = true; select * from '{canary}'",
        "delete from calls",
        "select * from query",
    ):
        ran = sql(query, logs)
        assert (ran.status, ran.out) == (2, ""), query
    assert not list(tmp_path.glob("out.*"))


def test_hostile_text_stays_text_in_sql_and_credentials_are_masked(sql, tmp_path):
    text = f"'); drop table calls; -- \0{HOSTILE}"
    Script(tmp_path).call(resource=text, args={"password": "hunter22", "odd": "\ud800"}).finish()
    (row,) = sql("select resource, args from calls", tmp_path).json
    assert row["resource"] == text and row["args"]["password"] == "[masked]"
    assert not set(UNSEEN) & set(audit("sql", "select * from calls", tmp_path).out)


def test_a_reviewers_query_adds_findings_that_can_be_handled(sql, logs, tmp_path):
    query = tmp_path / "mail_outside.sql"
    query.write_text(
        "select session, call, recipient, 95 score, name from calls where effect = 'external';", "utf-16"
    )
    own = ("--sql", query, "--audit", logs)
    first = audit("findings", "--json", *own).json[0]
    assert (first["kind"], first["title"], first["calls"][0]["line"]) == (
        "sql:mail_outside",
        "Mail outside",
        5,
    )
    assert f"finding-{first['id']}" in audit("report", *own).out
    audit("handle", first["id"], *WHY, *own)
    assert ids(*own) == ids(logs)
    for text, error in (("select 1", "column named session"), ("select 'x' as session", "no session here")):
        query.write_text(text)
        assert error in audit("findings", *own).err


def test_a_log_that_was_forged_to_slip_past_a_filter_is_named(tmp_path):
    log, key = leak(tmp_path / "logs", key=KEY), ("--key-file", tmp_path / "key")
    key[1].write_bytes(KEY)
    rechain(log)
    for words in (("findings", log.parent, "--label", "a=b"), ("trace", log, 2)):
        ran = audit(*words, *key)
        assert ran.status and "does not verify" in ran.err
