"""Whatever a log holds, each reader gives an answer or a typed error, in text that is safe to print."""

import contextlib
import io
import json
from dataclasses import asdict

import pytest
from audit_support import FIXTURES, HOSTILE, KEY, UNSEEN, copy_fixtures
from hypothesis import given
from hypothesis import strategies as st

from coderuntime import Policy
from coderuntime.audit.display import dump
from coderuntime.audit.export import write_csv
from coderuntime.audit.filters import Filter
from coderuntime.audit.prune import prune
from coderuntime.audit.redecide import redecide
from coderuntime.audit.report import render_report
from coderuntime.audit.seal import Seal
from coderuntime.audit.sessions import summarise
from coderuntime.audit.verify import verify_log
from coderuntime.cli.policy.attempts import Trials
from coderuntime.core.errors import AuditError, ConfigError
from coderuntime.core.journal.folder import LogFile

pytestmark = pytest.mark.stress

LOGS = {log.name: log.read_bytes() for log in sorted(FIXTURES.glob("*.jsonl"))}
KEYS = ["$type", "value", "$sha256", "files", "path", "diff", "layers", "after", "session", "message", "line"]
WORDS = [
    HOSTILE,
    "str",
    "bytes",
    "dict",
    "digest",
    "tuple",
    "call.start",
    "call.end",
    "run.end",
    "../x",
    "agent",
]
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
TREES = st.recursive(
    SCALARS | st.sampled_from([*WORDS, 10**400]) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return copy_fixtures(tmp_path_factory.mktemp("fuzz")) / "fuzzed.jsonl"


def read_every_way(log):
    damage = []
    out = io.StringIO()
    out.write(dump([asdict(summarise(LogFile(log))), asdict(verify_log(LogFile(log)))]) + render_report(log))
    write_csv(
        (call.row() for call in Filter(resources=["**"], calls=["*"]).select([LogFile(log)], damage.append)),
        out,
    )
    list(redecide([LogFile(log)], Policy(allow=["*"]), damage.append))
    with contextlib.suppress(AuditError):
        Trials([LogFile(log)]).judge(Policy(allow=["*"]))
    list(prune(LogFile(log).store, [LogFile(log)], labels={"customer": "c42"}, dry_run=True))
    with contextlib.suppress(AuditError):
        list(Filter().select([LogFile(log)]))
    assert set(out.getvalue()).isdisjoint(UNSEEN)
    assert "<img" not in render_report(log)


def places(tree):
    for key in list(tree) if type(tree) is dict else range(len(tree)):
        yield tree, key
        if type(tree[key]) in (dict, list) and key not in ("menu", "signatures", "limits"):
            yield from places(tree[key])


@pytest.mark.slow
@given(
    st.sampled_from(list(LOGS)), st.randoms(use_true_random=True), st.lists(TREES, min_size=1, max_size=12)
)
def test_fields_of_any_type(log, name, random, trees):
    records = [json.loads(line) for line in LOGS[name].splitlines()]
    for tree in trees:
        holder, key = random.choice(list(places(random.choice(records))))
        holder[key] = json.loads(json.dumps(tree))
    log.write_text("".join(json.dumps(each) + "\n" for each in records))
    read_every_way(log)


@given(st.sampled_from(list(LOGS)), st.floats(0, 0.999), st.integers(0, 300), st.binary(max_size=20))
def test_bytes_spliced_anywhere_never_verify_as_intact(log, name, where, length, junk):
    whole = LOGS[name]
    at = int(where * len(whole))
    log.write_bytes(spliced := whole[:at] + junk + whole[at + length :])
    read_every_way(log)
    assert (verify_log(LogFile(log), KEY).status == "intact") == (spliced == whole)


@pytest.mark.parametrize("depth", [150, 900, 100_000])
def test_deep_nesting(log, depth):
    deep = b"[" * depth + b"]" * depth
    log.write_bytes(
        LOGS["refunds.jsonl"].replace(b'"args":', b'"args":' + deep + b',"x":').replace(b'"c42"', deep)
    )
    read_every_way(log)


@given(
    st.binary(max_size=50)
    | TREES.map(lambda tree: json.dumps({"taken": "", "logs": {"a": {"digest": tree}}}).encode())
)
def test_junk_is_not_a_seal(log, data):
    log.with_name("seal").write_bytes(data)
    with pytest.raises(ConfigError):
        Seal.load(log.with_name("seal"))
