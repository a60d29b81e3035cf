import json
import socket
import threading
from typing import Annotated

import pytest
from web_server import Site

from coderuntime import ConfigError, InvalidCall, Policy, Runtime
from coderuntime.capabilities import OpenApi
from coderuntime.cli.flags import settings_from
from coderuntime.config import load_settings

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
FORM = "application/x-www-form-urlencoded"


def document(paths, **schemas):
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}


def ref(name):
    return {"$ref": f"#/components/schemas/{name}"}


def op(name, *parameters, body=None, kind="application/json", **more):
    content = {"requestBody": {"required": True, "content": {kind: {"schema": body}}}} if body else {}
    return {"operationId": name, "parameters": list(parameters), **content, **more}


def param(name, place="query", schema=None, **more):
    return {"name": name, "in": place, "schema": schema or {}, **more}


def load(spec, **settings):
    return OpenApi("api", spec, **{"base_url": "https://api.example"} | settings)


LIST, RECORD = ["a b", "c,d"], {"R": 1, "G": True}
STYLES = [
    ("path", "simple", False, "a%20b,c%2Cd", "R,1,G,true"),
    ("path", "simple", True, "a%20b,c%2Cd", "R=1,G=true"),
    ("path", "label", False, ".a%20b,c%2Cd", ".R,1,G,true"),
    ("path", "label", True, ".a%20b.c%2Cd", ".R=1.G=true"),
    ("path", "matrix", False, ";v=a%20b,c%2Cd", ";v=R,1,G,true"),
    ("path", "matrix", True, ";v=a%20b;v=c%2Cd", ";R=1;G=true"),
    ("query", "form", False, "x?v=a%20b,c%2Cd", "x?v=R,1,G,true"),
    ("query", "form", True, "x?v=a%20b&v=c%2Cd", "x?R=1&G=true"),
    ("query", "spaceDelimited", False, "x?v=a%20b%20c%2Cd", "x?v=R%201%20G%20true"),
    ("query", "pipeDelimited", False, "x?v=a%20b%7Cc%2Cd", "x?v=R%7C1%7CG%7Ctrue"),
    ("query", "deepObject", True, "x?v%5B0%5D=a%20b&v%5B1%5D=c%2Cd", "x?v%5BR%5D=1&v%5BG%5D=true"),
]
SPEC = document(
    {
        "/pets/{id}": {
            "parameters": [param("id", "path", TEXT)],
            "get": op(
                "get-pet",
                tags=["pets"],
                responses={200: {"content": {"application/json": {"schema": ref("Pet")}}}},
            ),
            "put": op("putPet", body=ref("Pet")),
            "delete": {},
            "head": op("probe"),
        },
        "/pets/mine": {"get": op("mine")},
        "/form": {
            "post": op("form", body={"properties": {"amount": NUMBER, "extra": {}}}, kind=FORM),
            "put": op("latin", body=TEXT, kind="text/plain; charset=iso-8859-1"),
        },
        "/upload": {"post": op("upload", body={"type": "object"}, kind="multipart/form-data")},
        "/vault": {"get": op("vault")},
        "/files/{name}": {"get": op("file", param("name", "path", TEXT, **{"x-multi-segment": True}))},
        "/files/{name}/acl": {"get": op("acl", param("name", "path", TEXT, **{"x-multi-segment": True}))},
        "/echo": {
            "get": op(
                "echo",
                param("X-Trace", "header"),
                param("X-Key", "header", required=True),
                param("theme", "cookie"),
                param("sid", "cookie"),
                param("limit", schema=NUMBER | {"default": 5}),
                param("filter"),
                {"name": "where", "in": "query", "content": {"application/json": {}}},
            ),
            "put": op("raw", body={"type": "string", "format": "binary"}, kind="image/png"),
            "post": op("either", body={"oneOf": [ref("Cat"), ref("Dog"), {"type": "array"}]}),
        },
        **{
            f"/s{at}/{'{v}' if place == 'path' else 'x'}": {
                "get": op(f"s{at}", param("v", place, style=style, explode=explode))
            }
            for at, (place, style, explode, *_) in enumerate(STYLES)
        },
    },
    Base={"required": ["made", "name"], "properties": {"made": TEXT | {"readOnly": True}, "name": TEXT}},
    Pet={
        "allOf": [
            ref("Base"),
            {
                "properties": {
                    "id": NUMBER,
                    "age": NUMBER | {"minimum": 0, "exclusiveMinimum": True, "default": 1},
                    "mood": {"type": "string", "enum": ["calm"], "nullable": True},
                    "mother": {"allOf": [ref("Pet")], "nullable": True},
                    "pin": TEXT | {"writeOnly": True},
                }
            },
        ]
    },
    Animal={"oneOf": [ref("Cat"), ref("Dog")], "properties": {"kind": TEXT}, "required": ["kind"]},
    Cat={"allOf": [ref("Animal")], "type": "object"},
    Dog={"allOf": [ref("Animal")], "type": "object"},
)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with Site() as site:
        secrets = {"X-Key": "key-for-the-api", "Cookie": "sid=the-hosts-session"}
        api = load(SPEC, base_url=f"{site.url}/v1", credentials=secrets)
        policy = Policy(allow=["api.*", "http.get"], deny=["api.vault", "api.*:/pets/a@b c"])
        with (
            Runtime([api], policy=policy, audit=tmp_path_factory.mktemp("logs")) as runtime,
            runtime.session() as session,
        ):
            yield site, session


@pytest.fixture
def site(served):
    served[0].seen.clear(), served[0].canned.clear()
    return served[0]


@pytest.fixture
def run(served):
    return lambda code: served[1].run(f"caps.api.{code}")


def test_operations_have_typed_stubs_and_effects():
    actions = load(SPEC).actions
    pet = actions["get_pet"].signature
    assert (
        pet.startswith('caps.api.get_pet(id: str) -> {"made": str, "name": str, "id"?: int')
        and "pin" not in pet
    )
    assert actions["putPet"].signature.startswith(
        "caps.api.putPet(id: str, name: str, body_id: int = ..., age"
    )
    assert [actions[name].effect for name in ("get_pet", "putPet", "delete_pets_id")] == [
        "read",
        "external",
        "external",
    ]
    assert actions["get_pet"].area == "pets"
    assert actions["raw"].schema["properties"]["body"]["type"] == "string"


@pytest.mark.parametrize("at", range(len(STYLES)))
def test_each_style_is_spelled_as_the_standard_has_it(run, at):
    for value, spelled in zip((LIST, RECORD), STYLES[at][3:], strict=True):
        assert run(f"s{at}({value!r})").value["path"] == f"/v1/s{at}/{spelled}"


def test_a_body_has_only_what_was_given(run, site):
    assert run("putPet('7', name='Rex', body_id=8, mood=None, mother={'name': 'Ma', 'mother': None})").ok
    sent = {"name": "Rex", "id": 8, "mood": None, "mother": {"name": "Ma", "mother": None}}
    assert (site.seen[0]["path"], json.loads(site.seen[0]["body"])) == ("/v1/pets/7", sent)
    assert run("either({'kind': 'cat'})").value["body"] == '{"kind": "cat"}'
    assert run(r"raw(b'\xff\0')").value["body"] == "\xff\0"
    for wrong in ("age=0", "made='now'", "mother={}", "mood='odd'"):
        assert run(f"putPet('7', name='Rex', {wrong})").error.kind == "invalid_call"
    assert len(site.seen) == 3


def test_a_key_in_a_form_cannot_stand_in_for_another_argument(run, site):
    for wrong in ("amount=1, extra={'amount': 900}", "extra={'amount': 900}"):
        assert "argument of its own" in run(f"form({wrong})").error.message
    assert not site.seen
    assert run("form(amount=1, extra={'a': 2})").value["body"] == "amount=1&a=2"


def test_text_is_sent_in_the_charset_that_the_document_names(run, site):
    assert run("latin('é')").value["body"].encode("latin-1") == b"\xe9"
    assert run("latin('€')").error.kind == "invalid_call" and len(site.seen) == 1


def test_headers_and_cookies_go_beside_the_hosts_credentials(run, site):
    result = run("echo(X_Trace=[1, 2], theme='a;b', sid='mine', where={'a': 1})")
    sent = site.seen[0]
    assert sent["path"] == "/v1/echo?where=%7B%22a%22%3A1%7D"
    assert [sent["headers"][name] for name in ("x-trace", "x-key", "cookie")] == [
        "1,2", "key-for-the-api", "sid=the-hosts-session; theme=a%3Bb",
    ]  # fmt: skip
    assert "key-for-the-api" not in result.observation
    for wrong in (r"X_Trace='a\r\nb: c'", "filter={'limit': 9}"):
        assert run(f"echo({wrong})").error.kind == "invalid_call"
    assert len(site.seen) == 1


def test_a_parameter_cannot_change_the_route(run, site):
    for value in ("..", ".", "", " ", "a/b", "../vault", "..;x", "a\\b", "a\n", "mine", "MINE"):
        assert run(f"get_pet({value!r})").error.kind == "invalid_call", value
    for value in ("a/../b", "a//b", "/a", "a/acl", "a/b/acl"):
        assert run(f"file({value!r})").error.kind == "invalid_call", value
    assert run("probe('mine')").error.kind == "invalid_call"
    assert run("s2('.')").error.kind == "invalid_call"
    assert "Call caps.api.mine" in run("get_pet('mine')").error.message
    assert not site.seen
    for value, sent in (("%2F", "%252F"), ("%2e%2e", "%252e%252e"), ("a?b#c", "a%3Fb%23c"), ("é", "%C3%A9")):
        result = run(f"get_pet({value!r})")
        assert (result.value["path"], [*result.calls[0].resources]) == (
            f"/v1/pets/{sent}",
            [f"/pets/{value}"],
        )
    assert run("probe('7')").ok
    assert run("acl('a/b')").value["path"] == "/v1/files/a/b/acl"


def test_a_parameter_cannot_reach_an_operation_that_is_left_out():
    file = load(SPEC, include=["file"]).actions["file"]
    assert file.resolve({"name": "a/b"}, None)[0].name == "/files/a/b"
    with pytest.raises(InvalidCall, match=r"would reach GET /files/\S+/acl"):
        file.resolve({"name": "a/b/acl"}, None)


def test_rules_refuse_by_the_filled_path(run, site):
    assert run("delete_pets_id('a@b c')").error.kind == "denied"
    assert not site.seen


@pytest.mark.parametrize(
    ("status", "kind", "body", "value"),
    [
        (204, "application/json", b"", None),
        (200, "application/problem+json", b"[1]", [1]),
        (200, "application/json", b"null", None),
        (200, "text/plain", b"[1]", "[1]"),
        (200, "text/csv; charset=latin-1", b"\xe9", "é"),
        (200, "application/octet-stream", b"\xef\xbb\xbfabc", b"\xef\xbb\xbfabc"),
    ],
)
def test_a_success_gives_the_parsed_body(run, site, status, kind, body, value):
    site.canned["/v1/pets/mine"] = [(503, {"retry-after": "0"}, b""), (status, {"content-type": kind}, body)]
    result = run("mine()")
    assert result.ok and result.value == value


def test_a_failure_raises_with_its_status_and_body(served, site):
    site.canned["/v1/pets/7"] = 404, {}, b'{"detail": "no such pet"}'
    code = (
        "try:\n    caps.api.get_pet('7')\nexcept CapabilityError as e:\n    found = [e.code, str(e)]\nfound"
    )
    assert served[1].run(code).value == ["404", 'GET /v1/pets/7 answered 404: {"detail": "no such pet"}']


def test_a_redirect_needs_the_rules_of_where_it_leads(run, site):
    site.canned["/v1/pets/mine"] = [(302, {"location": to}, b"") for to in ("/v1/pets/7", "/v1/vault")]
    assert run("mine()").value["path"] == "/v1/pets/7"
    assert run("mine()").error.kind == "denied"
    assert "/v1/vault" not in [each["path"] for each in site.seen]
    with Site() as other:
        site.canned["/v1/pets/mine"] = 302, {"location": other.url}, b""
        assert not {"x-key", "cookie"} & run("mine()").value["headers"].keys()


@pytest.mark.parametrize(
    "path",
    [
        *("/v1//vault", "/v1/vault;x", "/v1/vault%3Bx", "/v1/vault//", "/v1/%5Cvault", "/v1/pets/..;/vault"),
        *("//v1/vault", "/v1;x/vault", "/other/..;/v1/vault", "/v1/pets;x/a@b%20c", "/v1/pets/a@b%20c;x"),
    ],
)
def test_a_redirect_cannot_pass_a_deny_by_another_spelling(run, site, path):
    site.canned["/v1/pets/mine"] = [(302, {"location": site.url + to}, b"") for to in (path, "/v1/pets/7;x")]
    assert run("mine()").error.kind == "denied" and len(site.seen) == 1
    assert run("mine()").value["path"] == "/v1/pets/7;x"


def test_a_multipart_body_that_lists_no_fields_takes_files(run, site):
    fields = {"a": b"\xff", "b": [{"filename": "b.txt", "content": "hi"}], "c": {"content": "x"}, "n": 5}
    sent = run(f"upload({fields!r})").value["body"]
    for part in ('filename="a"', "\r\n\xff\r\n", 'filename="b.txt"', '{"content":"x"}', '"n"\r\n\r\n5'):
        assert part in sent
    for wrong in ({"a": {"deep": b"x"}}, {"a": [b"x", 5]}, {"a": {"filename": 5, "content": b""}}, {1: b"x"}):
        assert run(f"upload({wrong!r})").error.kind == "invalid_call", wrong
    assert len(site.seen) == 1


def test_a_document_cannot_choose_who_gets_credentials_or_a_private_address(site, tmp_path):
    server = {"url": "http://127.0.0.1:{port}/v2", "variables": {"port": {"default": site.server_port}}}
    spec = document({"/a": {"get": op("a")}, "/b": {"get": op("b", servers=[server])}}) | {
        "servers": [server]
    }
    with pytest.raises(ConfigError, match="credentials need base_url"):
        OpenApi("api", spec, credentials={"X-Key": "secret-key"})
    elsewhere = load(spec | {"servers": []}, credentials={"X-Key": "secret-key"})
    assert list(elsewhere.actions) == ["a"] and "not by base_url" in elsewhere.skipped["b"]
    named = OpenApi("named", spec, credentials={site.url: {"X-Key": "secret-key"}})
    relative = OpenApi("relative", spec | {"servers": [{"url": "/v3"}]}, base_url=site.url)
    apis = [OpenApi("api", spec), named, relative]
    with Runtime(apis, policy=Policy(allow=["*"]), audit=tmp_path) as runtime, runtime.session() as session:
        refused = session.call("api.a", {}).error
        assert refused.kind == "denied" and "base_url" in refused.message and not site.seen
        assert [session.call(name, {}).value["path"] for name in ("named.a", "relative.a")] == [
            "/v2/a",
            "/v3/a",
        ]


def test_one_bad_operation_leaves_the_rest_and_no_reference_is_fetched(site):
    spec = document(
        {
            "/good": {
                "get": op("same"),
                "post": op("same", param("q", schema=TEXT | {"pattern": "(", "minLength": "1"})),
            },
            "/remote": {"post": op("remote", body={"$ref": f"{site.url}/pet.json"})},
            "/broken": {
                "get": op("lost", param("q", schema=ref("No"))),
                "put": 5,
                "post": op("odd", param("q", "body")),
            },
            "/loop": {"$ref": "#/paths/~1loop"},
        }
    )
    api = load(spec)
    assert list(api.actions) == ["same_get_good", "same_post_good"]
    assert api.skipped.keys() == {"remote", "lost", "odd", "PUT /broken", "/loop"}
    assert "never fetched" in api.skipped["remote"] and not site.seen
    with pytest.raises(ConfigError, match="lost can't be loaded"):
        load(spec, include=["lost"])


def test_include_effects_and_options_go_by_operation_id():
    api = load(
        SPEC, include=["get-pet", "either"], effects={"either": "read"}, options={"get-pet": {"name": "pet"}}
    )
    assert {name: each.effect for name, each in api.actions.items()} == {"pet": "read", "either": "read"}
    with pytest.raises(ConfigError, match="Did you mean 'get-pet'"):
        load(SPEC, include=["getpet"])


def test_shared_references_do_not_blow_up():
    def fanning(at):
        below = ref(f"S{(at + 1) % 2000}")
        return {"allOf": [{"properties": {"a": below, "b": {"allOf": [below, below]}}}]}

    reply = {"200": {"content": {"application/json": {"schema": ref("S0")}}}}
    paths = {"/x": {"post": op("x", body=ref("S0"), responses=reply)}}
    assert (
        len(load(document(paths, **{f"S{at}": fanning(at) for at in range(2000)})).actions["x"].stub) < 20_000
    )


YAML = """\
openapi: 3.1.0
x-common: &common {in: query, name: replaced}
paths:
  /lamp:
    put:
      parameters:
        - {<<: *common, name: on, schema: {enum: [yes, no, 2024-01-31, 12:30, 007, 1.5, true, ~]}}
      responses:
        200: {content: {text/plain: {}}}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_its_author_meant_it(tmp_path, encoding):
    (path := tmp_path / "lamp.yaml").write_text(YAML, encoding, newline="\r\n")
    api = load(path)
    choices = '"yes" | "no" | "2024-01-31" | "12:30" | "007" | 1.5 | True | None'
    assert api.actions["put_lamp"].signature == f"caps.api.put_lamp(on: {choices} = ...) -> str"
    assert path in api.sources


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"swagger": "2.0"}', "Swagger 2"),
        ('{"openapi": "3.0.0",}', "line 1, column"),
        ("openapi: 4.0.0", "not supported"),
        ("", "no OpenAPI document"),
        ("a: [\nb: }", "line 2"),
        ("a: &a [*a]", "names nothing"),
        ("a: " + "[" * 5000, "nest"),
        (
            "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "aliases repeat",
        ),
    ],
    ids=range(8),
)
def test_a_file_that_cannot_be_used_names_the_cause(tmp_path, text, cause):
    (tmp_path / "spec").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path / "spec")


def test_a_live_fastapi_application(tmp_path):
    fastapi, uvicorn, pydantic = map(pytest.importorskip, ("fastapi", "uvicorn", "pydantic"))
    app = fastapi.FastAPI()

    class Item(pydantic.BaseModel):
        name: str
        price: float = 1.0

    @app.patch("/items/{item_id}", operation_id="change")
    def change(
        item_id: int, item: Item | None = None, tag: Annotated[list[str] | None, fastapi.Query()] = None
    ):
        return [item_id, item and item.model_dump(exclude_unset=True), tag]

    @app.post("/login", operation_id="login")
    def login(user: Annotated[str, fastapi.Form()], roles: Annotated[list[str], fastapi.Form()]):
        return [user, roles]

    @app.post("/upload", operation_id="upload")
    def upload(one: fastapi.UploadFile, more: list[fastapi.UploadFile], note: Annotated[str, fastapi.Form()]):
        return [note, *([each.filename, each.file.read().hex()] for each in (one, *more))]

    @app.get("/keys/{key:path}", operation_id="key")
    def key(key: str):
        return key

    code = r"""
[caps.api.change(1, name="a", tag=["x", "y"]), caps.api.change(2), caps.api.login("é &", ["a", "b"]),
 caps.api.upload(b"\xff\0", [{"filename": "a.txt", "content": "a"}], "hi"), caps.api.key("a/b")]"""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as port:
        api = load(app.openapi(), base_url=f"http://127.0.0.1:{port.getsockname()[1]}", encode_slashes=True)
        (thread := threading.Thread(target=server.run, args=([port],))).start()
        try:
            with Runtime([api], policy=Policy(allow=["api.*"]), audit=tmp_path) as runtime:
                result = runtime.run(code)
        finally:
            server.should_exit = True
            thread.join()
    assert result.value == [
        [1, {"name": "a"}, ["x", "y"]], [2, None, None], ["é &", ["a", "b"]],
        ["hi", ["one", "ff00"], ["a.txt", "61"]], "a/b",
    ], result.observation  # fmt: skip


def test_the_command_line_and_the_config_load_a_document(site, tmp_path, monkeypatch):
    (tmp_path / "api.json").write_text(json.dumps(SPEC))
    config = f'[openapi.pets]\nspec = "api.json"\nbase_url = "{site.url}"\ninclude = ["mine"]\n'
    (tmp_path / "coderuntime.toml").write_text(config)
    home = {"XDG_CONFIG_HOME": str(tmp_path / "home")}
    assert load_settings(folder=tmp_path, environ=home).capabilities() == []  # It is not trusted.
    trusted = load_settings(folder=tmp_path, environ=home, config=tmp_path / "coderuntime.toml")
    assert [(each.name, [*each.actions]) for each in trusted.capabilities()] == [("pets", ["mine"])]
    monkeypatch.chdir(tmp_path / "..")
    given = {"--openapi": [f"zoo={tmp_path.name}/api.json"], "--set": [f"openapi.zoo.base_url={site.url}"]}
    settings = settings_from(given)
    assert [each.name for each in settings.capabilities()] == ["zoo"]
    assert f"zoo={tmp_path / 'api.json'}" in settings.argv
