import pytest

from coderuntime import ConfigError
from coderuntime.service.tokens import Caller, load_tokens


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_approvers_come_from_the_environment_a_file_and_generation(tmp_path, encoding):
    file = tmp_path / "approvers"
    file.write_bytes('# On call\r\n\r\nZoë Ng = "c2VjcmV0=="\r\n'.encode(encoding))
    environ = {"CODERUNTIME_TOKEN": "mine\n", "CODERUNTIME_APPROVERS": "ann=one, bob@example.com=two"}
    tokens, made = load_tokens(environ, file, ["eve"])
    held = ["one", "two", "c2VjcmV0==", made.pop("Approver eve")]
    names = ["ann", "bob@example.com", "Zoë Ng", "eve"]
    assert [tokens.caller(f"Bearer {each}") for each in held] == [Caller("approver", name) for name in names]
    assert (tokens.caller("bearer mine"), made) == (Caller("client", "client", ""), {})


def test_an_empty_variable_is_no_token():
    tokens, made = load_tokens({"CODERUNTIME_TOKEN": ""})
    assert tokens.caller("Bearer ") is None and tokens.caller(f"Bearer {made['Client']}")


@pytest.mark.parametrize(
    ("approvers", "message"),
    [
        ("ann=s3cret", "client and ann have the same token"),
        ("ann=x,bob=x", "ann and bob have the same token"),
        ("ann=x,s3cret", "entry 2, is not NAME=TOKEN"),
        ("s3cret==", "entry 1"),
        ("ann=", "entry 1"),
        ("ann=s3cret # hers", "entry 1"),
    ],
)
def test_a_wrong_entry_is_named_without_its_token(approvers, message):
    with pytest.raises(ConfigError, match=message) as caught:
        load_tokens({"CODERUNTIME_TOKEN": "s3cret", "CODERUNTIME_APPROVERS": approvers})
    assert "s3cret" not in str(caught.value)


def test_named_clients_need_no_single_token_and_an_approver_may_have_limits():
    environ = {
        "CODERUNTIME_CLIENTS": "acme=one, acme = 'two'\r\nzeta=three,",
        "CODERUNTIME_APPROVERS": "Ann Ng [client=acme desk='pay roll' client=zeta] = four",
    }
    tokens, made = load_tokens(environ, generate=["eve[desk=tax]"])
    assert [tokens.caller(f"Bearer {each}").client for each in ("one", "two", "three")] == [
        "acme",
        "acme",
        "zeta",
    ]
    limits = (("client", ("acme", "zeta")), ("desk", ("pay roll",)))
    assert tokens.caller("Bearer four") == Caller("approver", "Ann Ng", labels=limits)
    assert [tokens.caller(f"Bearer {each}").labels for each in made.values()] == [(("desk", ("tax",)),)]


@pytest.mark.parametrize(
    ("variable", "entries"),
    [
        *(
            ("CLIENTS", each)
            for each in ("../a=s3cret", "a b=s3cret", "a[x=y]=s3cret", "a=x,A=s3cret", "client=x")
        ),
        *(
            ("APPROVERS", f"ann[{each}]=s3cret")
            for each in ("", "client", "client=", "=a", "a='b", "a=b,c=d")
        ),
        *(("APPROVERS", each) for each in ("ann=s3cret[client=a]", "ann=s3cret client=a", "ann[a=b=s3cret")),
    ],
)
def test_a_bad_client_or_limit_stops_the_server(variable, entries):
    with pytest.raises(ConfigError) as caught:
        load_tokens({f"CODERUNTIME_{variable}": entries})
    assert "s3cret" not in str(caught.value)
