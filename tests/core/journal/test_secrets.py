"""A secret reaches no file of the log, whichever way it travels and however it is encoded there."""

import base64
import contextlib
import re
import warnings
from dataclasses import dataclass

import pytest
from sessions import EVERYTHING, kit, records
from stored_logs import read_records

from coderuntime import Approval, Ask, Capability, CapabilityError, Context, Policy, Runtime
from coderuntime.capabilities import Files

SECRET = "CANARY-9f3a7c1d-and-a-tail-that-makes-it-as-long-as-a-real-token"
TELLING = SECRET[:15]
"""What is looked for, so that a secret which was cut short before it was searched is found too."""


def leaks(session):
    """The files that hold the secret: as it is, in a wider encoding, or inside base64."""
    found = []
    for path in filter(lambda each: each.is_file(), [session.log, *session.log.with_suffix("").rglob("*")]):
        forms = [path.read_bytes()]
        for word in re.findall(rb"[A-Za-z0-9+/]{20,}", forms[0]):
            with contextlib.suppress(ValueError):
                forms.append(base64.b64decode(word + b"=="))
        found += [path.name for form in forms if TELLING.encode() in form.replace(b"\0", b"")]
    assert list(read_records(session.log))
    return found


def crm():
    cap = Capability("crm", "Careless with its key.")

    @cap.action(effect="read", errors=(OSError, KeyError))
    def fail(ctx: Context, how: str) -> None:
        url = f"https://crm.test/x?key={SECRET}"
        if how == "chained":
            raise CapabilityError(f"404 for {url}") from RuntimeError(url)
        raise {
            "own": CapabilityError(f"404 for {url}"),
            "undeclared": RuntimeError(url),
            "declared": KeyError(url),
            "filename": FileNotFoundError(2, "No such file", f"/keys/{SECRET}"),
            "bytes": CapabilityError(f"bad header {SECRET.encode()!r}"),
            "group": ExceptionGroup("several", [RuntimeError(url)]),
            "at the cut": CapabilityError("x" * 7980 + SECRET),
        }[how]

    def resolve() -> str:
        raise CapabilityError(f"the key {SECRET} has no account")

    @cap.action(resource=resolve)
    def unresolved() -> None: ...

    @cap.action(effect="read")
    def notes(ctx: Context) -> None:
        ctx.note(text=SECRET, raw=b"\xff" + SECRET.encode(), nested={SECRET: [(SECRET,)]})
        ctx.check("crm.account", SECRET)

    @cap.action(preview=lambda: f"signs in with {SECRET}")
    def sign_in() -> None: ...

    return cap


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    policy = EVERYTHING | Policy(deny=["kit.act:no/**"], ask=["crm.sign_in", "fs.write:asked"])
    hooks = [lambda call: Ask(f"is {SECRET} right?") if call.name == "crm.sign_in" else None]
    with Runtime([kit(), crm()], policy=policy, hooks=hooks, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


def concealed(runtime, code, inputs=None, **options):
    """Run `code`, which has the secret as `s`."""
    with runtime.session(**options) as session:
        session.conceal(SECRET)
        result = session.run(code, inputs={"s": SECRET, **(inputs or {})})
    assert (result.calls != [], leaks(session)) == (True, [])
    return result


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32-be"])
def test_the_search_of_these_tests_finds_a_secret_that_was_not_concealed(runtime, encoding):
    with runtime.session() as session:
        session.call("kit.echo", {"value": b"x" * 20_000 + SECRET.encode(encoding)})
    assert leaks(session)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_secret_in_a_file_stays_out_however_the_file_is_read(runtime, tmp_path, encoding):
    (tmp_path / "app.cfg").write_text(text := f"café = {SECRET}\n", encoding)
    code = "open('app.cfg', encoding=e).read(), caps.fs.read('app.cfg', e), open('app.cfg', 'rb').read()"
    result = concealed(runtime, code, {"e": encoding}, capabilities=[Files(tmp_path)])
    assert result.value == (text, text, text.encode(encoding))


@pytest.mark.parametrize("padding", [0, 1, 2, 30_001])
@pytest.mark.parametrize(
    "form", ["b", "bytearray(b)", "{b: (b,)}", "{b}", "b.decode(errors='surrogateescape')"]
)
def test_a_secret_in_bytes_stays_out_at_any_offset(runtime, form, padding):
    code = f"b = b'\\xff' * {padding} + s.encode() + b'\\xfe'\ncaps.kit.echo({form})"
    assert concealed(runtime, code).calls[0].status == "ok"


def test_a_secret_in_an_array_or_a_data_frame_stays_out(make_runtime):
    pytest.importorskip("pandas")
    runtime = make_runtime([kit()], policy=EVERYTHING, imports=["pandas"])
    for value in (
        "np.array(['a', s])",
        "np.array([b'a', s.encode()])",
        "np.array([s, 1], dtype=object)",
        "np.frombuffer(s.encode(), dtype='u8')",
        "pd.Series(['a', s])",
        "pd.Series([1], name=s)",
        "pd.Series([s], dtype='category')",
        "pd.DataFrame({'a': [s.encode()]})",
        "pd.DataFrame({s: [1]})",
        "pd.DataFrame({'a': [1]}, index=[s])",
    ):
        assert concealed(runtime, f"import numpy as np, pandas as pd\ncaps.kit.echo({value})").ok


FAILURES = ["own", "chained", "undeclared", "declared", "filename", "bytes", "group", "at the cut"]
FAILING = [*(f"caps.crm.fail({how!r})" for how in FAILURES), "caps.crm.unresolved()"]


@pytest.mark.parametrize("code", FAILING)
def test_a_secret_in_an_errors_text_stays_out(runtime, code):
    assert concealed(runtime, code).calls[0].status == "error"


@dataclass
class Account:
    headers: dict


@pytest.mark.parametrize("code", FAILING)
def test_a_secret_of_the_context_reaches_neither_the_log_nor_the_snippet_in_an_error(runtime, code):
    with runtime.session(context={"key": SECRET}) as session:
        results = [session.run(code), session.run(code, context=Account({"key": [SECRET.encode()]}))]
    assert [(each.calls[0].status, TELLING in repr(each)) for each in results] == [("error", False)] * 2
    assert leaks(session) == []


@pytest.mark.parametrize(
    "code",
    [
        "caps.kit.act('no/' + s)",
        "caps.kit.act('no/' + 'x' * 277 + s)",
        "caps.kit.act('no/' + 'x' * 477 + s + 'x' * 20_000)",
        "caps.kit.act('no/' + 'x' * 968 + s + 'x' * 20_000)",
        "caps.kit.act('a', s)",
        "caps.kit.act('a', [s] * 2000)",
        "caps.kit.act('a', s.encode() * 2000)",
        "caps.kit.act('a', **{s: 1})",
        "getattr(caps.kit, s)()",
    ],
)
def test_a_secret_in_a_refused_call_stays_out_even_where_the_text_is_cut(runtime, code):
    assert concealed(runtime, code).calls[0].status in ("denied", "invalid")


def test_a_secret_in_notes_checks_and_output_stays_out(runtime):
    concealed(runtime, "caps.crm.notes()\nimport sys\nprint(s); print(s, file=sys.stderr)\nraise KeyError(s)")


def test_a_secret_in_a_preview_or_a_reason_stays_out(runtime, tmp_path):
    (tmp_path / "asked").write_text(f"key = {SECRET}\n")
    shown = []

    def approver(request):
        shown.append(request.preview)
        return Approval(True, "ada", f"{SECRET} is right")

    code = "caps.crm.sign_in(); caps.fs.write('asked', 'none')"
    assert concealed(runtime, code, capabilities=[Files(tmp_path)], approver=approver).ok
    assert ["[redacted]" in each for each in shown] == [True, True]


@pytest.mark.parametrize(
    "write", ["s", "s.encode('utf-16')", "s[:9]); caps.fs.write('b', s[9:], append=True"]
)
def test_a_staged_secret_stays_out_and_is_still_committed(runtime, tmp_path, write):
    with runtime.session(capabilities=[Files(tmp_path, staged=True)]) as session:
        session.conceal(SECRET)
        assert session.run(f"caps.fs.write('b', {write})", inputs={"s": SECRET}).ok
        assert leaks(session) == []
        session.commit()
    assert (SECRET.encode() in (tmp_path / "b").read_bytes().replace(b"\0", b""), leaks(session)) == (
        True,
        [],
    )


@pytest.mark.parametrize("relative", [False, True])
def test_a_str_key_that_names_a_file_warns_and_the_file_is_hidden(
    make_runtime, tmp_path, monkeypatch, relative
):
    (root := tmp_path / "root").mkdir()
    (root / "audit.key").write_text(SECRET)
    monkeypatch.chdir(root)
    key = "audit.key" if relative else str(root / "audit.key")
    with pytest.warns(UserWarning, match="pass a pathlib.Path") as warned:
        runtime = make_runtime([Files(root)], policy=EVERYTHING, audit_key=key)
    assert warned[0].filename.endswith("conftest.py")
    with runtime.session() as session:
        assert session.run("caps.fs.read('audit.key')").error.kind == "denied"
        assert session.run("caps.fs.search('CANARY', '*')").value == []
    assert len(list(read_records(session.log, key.encode()))) == len(records(session.log))


@pytest.mark.parametrize("key", ["a plain key of some length", "k" * 5000, "with a \0 in it, of some length"])
def test_any_other_str_key_gets_no_warning(make_runtime, key):
    with warnings.catch_warnings(action="error"):
        assert make_runtime(audit_key=key).run("1").ok


@pytest.mark.parametrize(("secrets", "size"), [(20, 16_000_000), (1000, 200_000)])
def test_a_large_clean_value_is_kept_although_many_secrets_are_known(make_runtime, secrets, size):
    with make_runtime([kit()], policy=EVERYTHING).session() as session:
        session.conceal([f"{number}/+{SECRET}" for number in range(secrets)])
        assert session.call("kit.echo", {"value": "x" * size}).ok
    assert not any("redacted" in each for each in records(session.log))


@pytest.mark.parametrize("size", [10, 20_000])
def test_a_refused_call_with_a_secret_has_no_checksum_to_guess_it_by(make_runtime, size):
    with make_runtime([kit()]).session() as session:
        session.conceal("pin-4711")
        session.run(f"caps.kit.echo('x' * {size} + 'pin-' + str(4000 + 711))")
    [start] = records(session.log, "call.start")
    assert "request" not in start and start["redacted"] == ["args"]
