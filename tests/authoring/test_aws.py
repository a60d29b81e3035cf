"""boto3 clients, against moto in this process. The credentials are made up, and nothing is sent anywhere."""

import re
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("moto", reason="needs boto3 and moto")

import boto3
import moto
from boto3.s3.transfer import S3Transfer
from botocore.exceptions import ClientError

from coderuntime import Capability, ConfigError, Limits, Policy, Runtime
from coderuntime.authoring.functions import function_action

KEYS = [f"logs/{n}" for n in range(5)]
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "made-up",
    "AWS_SECRET_ACCESS_KEY": "made-up",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
}


@pytest.fixture(scope="module", autouse=True)
def mocked():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("AWS_PROFILE", raising=False)
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with moto.mock_aws():
            yield


@pytest.fixture(scope="module")
def s3(mocked):
    client = boto3.client("s3")
    client.create_bucket(Bucket="docs")
    for key in [*KEYS, "private/pay"]:
        client.put_object(Bucket="docs", Key=key, Body=key)
    client.put_object(Bucket="docs", Key="large", Body=bytes(200_000))
    return client


def both_ends(Bucket, Key, CopySource):
    return [f"{Bucket}/{Key}", "{Bucket}/{Key}".format(**CopySource)]


@pytest.fixture(scope="module")
def session(s3, tmp_path_factory):
    own = Capability("own")

    @own.action(effect="read", errors=ClientError, max_items=3)
    def pages(bucket: str, size: int):
        paginator = s3.get_paginator("list_objects_v2")
        return paginator.paginate(Bucket=bucket, Prefix="logs/", PaginationConfig={"PageSize": size})

    capabilities = [
        own,
        Capability.from_object(
            "s3",
            s3,
            include=["get_object", "put_object", "copy_object", "list_objects_v2.paginate"],
            resource=lambda Bucket, Key="": f"{Bucket}/{Key}",
            errors=ClientError,
            options={"list_objects_v2.paginate": {"max_items": 5}, "copy_object": {"resource": both_ends}},
        ),
        Capability.from_object("quiet", s3, include=["get_object"]),
        Capability.from_object("db", boto3.client("dynamodb"), include=["create_table", "put_item", "scan"]),
    ]
    policy = Policy(allow=["own.*", "s3.*", "quiet.*", "db.*"], deny=["s3.*:docs/private/*"])
    options = {"audit": tmp_path_factory.mktemp("logs"), "limits": Limits(value_bytes=100_000)}
    with Runtime(capabilities, policy=policy, **options) as runtime, runtime.session() as opened:
        yield opened


def value(session, code):
    result = session.run(code)
    assert result.ok, result.error
    return result.value


def caught(session, call):
    return value(session, f"e = None\ntry:\n  {call}\nexcept CapabilityError as x:\n  e = x.code, str(x)\ne")


def action(service, method, **options):
    [found] = Capability.from_object(
        "aws", boto3.client(service), include=[method], **options
    ).actions.values()
    return found


def test_a_stub_has_names_types_what_is_required_and_a_first_sentence():
    signature, sentence, *notes = action("s3", "get_object").stub.split("\n")
    assert signature.startswith("caps.aws.get_object(*, Bucket: str, Key: str, IfMatch: str = ..., ")
    assert "IfModifiedSince: datetime = ..." in signature
    assert '-> {"Body"?: bytes, ' in signature
    assert sentence == "  Retrieves an object from Amazon S3."
    assert [note.split(":")[0].strip() for note in notes] == ["Bucket", "Key"]
    assert action("s3", "put_object").description == "Adds an object to a bucket."  # After several notices.


def test_an_object_is_written_copied_and_read(session, s3):
    value(session, r"caps.s3.put_object(Bucket='docs', Key='new', Body=b'\xff', Metadata={'by': 'me'})")
    value(session, "caps.s3.copy_object(Bucket='docs', Key='b', CopySource={'Bucket': 'docs', 'Key': 'new'})")
    got = value(session, "caps.s3.get_object(Bucket='docs', Key='b')")
    assert (got["Body"], got["Metadata"]) == (b"\xff", {"by": "me"})
    assert got["LastModified"] == s3.head_object(Bucket="docs", Key="b")["LastModified"]
    assert type(got["LastModified"]) is datetime


def test_values_nested_deeper_than_the_stub_goes_arrive_whole(session):
    item = {"id": {"S": "a"}, "m": {"M": {"l": {"L": [{"M": {"b": {"B": b"\0"}}}]}}}}
    code = f"""
caps.db.create_table(TableName="things", BillingMode="PAY_PER_REQUEST",
    KeySchema=[{{"AttributeName": "id", "KeyType": "HASH"}}],
    AttributeDefinitions=[{{"AttributeName": "id", "AttributeType": "S"}}])
caps.db.put_item(TableName="things", Item={item})
caps.db.scan(TableName="things")["Items"]"""
    assert value(session, code) == [item]


def test_a_rule_on_the_resource_refuses_a_write(session, s3):
    result = session.run("caps.s3.put_object(Bucket='docs', Key='private/pay', Body='0')")
    assert [(call.status, call.resources) for call in result.calls] == [("denied", ("docs/private/pay",))]
    assert s3.get_object(Bucket="docs", Key="private/pay")["Body"].read() == b"private/pay"


def test_a_misspelt_argument_is_invalid_before_anything_is_sent(session):
    result = session.run("caps.s3.get_object(Bucket='docs', Key='logs/0', range='bytes=0-1')")
    assert result.calls[0].status == "invalid"
    assert "Range" in result.error.message


def test_a_client_error_is_seen_only_where_it_is_listed(session):
    code, message = caught(session, "caps.s3.get_object(Bucket='docs', Key='none')")
    assert code == "NoSuchKey"
    assert "The specified key does not exist" in message
    hidden = caught(session, "caps.quiet.get_object(Bucket='docs', Key='none')")
    assert hidden == (None, "quiet.get_object failed with NoSuchKey.")


def test_a_body_that_is_too_large_is_an_error_that_points_to_a_range(session):
    code, message = caught(session, "caps.s3.get_object(Bucket='docs', Key='large')")
    assert (code, "Range=" in message) == ("too_large", True)
    assert value(
        session, "caps.s3.get_object(Bucket='docs', Key='large', Range='bytes=0-2')['Body']"
    ) == bytes(3)


def test_every_page_arrives_up_to_the_bound_on_items(session):
    call = "caps.s3.list_objects_v2_paginate(Bucket='docs', {})".format
    pages = value(session, call("Prefix='logs/', PaginationConfig={'PageSize': 2}"))
    assert [[each["Key"] for each in page["Contents"]] for page in pages] == [KEYS[:2], KEYS[2:4], KEYS[4:]]
    code, message = caught(session, call(""))
    assert code == "too_many_items"
    [page] = value(session, call(re.search("PaginationConfig=.*}", message)[0]))
    assert len(page["Contents"]) == 5


def test_a_starting_token_cannot_bring_in_other_arguments(session):
    from botocore.paginate import TokenEncoder

    config = {"StartingToken": TokenEncoder().encode({"Bucket": "docs"})}
    result = session.run(f"caps.s3.list_objects_v2_paginate(Bucket='other', PaginationConfig={config})")
    assert result.calls[0].status == "invalid"


def test_a_handler_may_return_a_paginator(session):
    assert [page["KeyCount"] for page in value(session, "caps.own.pages('docs', 2)")] == [2, 2, 1]
    assert caught(session, "caps.own.pages('docs', 1)")[0] == "too_many_items"
    result = session.run("caps.own.pages('none', 1)")
    assert (result.calls[0].status, "NoSuchBucket" in result.error.message) == ("error", True)


@pytest.mark.parametrize(
    "helper",
    ["upload_file", "download_file", "generate_presigned_url", "close", "get_paginator", "meta.events.emit"],
)
def test_a_helper_method_is_refused_however_the_client_is_reached(s3, helper):
    with pytest.raises(ConfigError, match="no operation of the service"):
        Capability.from_object("s3", s3, include=[helper])
    with pytest.raises(ConfigError, match="no operation of the service"):
        Capability.from_object("s3", boto3.resource("s3"), include=[f"meta.client.{helper}"])


class Proxy:
    def __init__(self, target):
        self._target = target

    def __getattr__(self, name):
        return getattr(self._target, name)


def test_a_helper_is_refused_on_whatever_object_has_it(s3):
    bucket = boto3.resource("s3").Bucket("docs")
    for owner, helper in [
        (bucket, "upload_file"),
        (bucket, "download_file"),
        (bucket.Object("a"), "upload_file"),
        (bucket.Object("a"), "copy"),
        (Proxy(s3), "download_file"),
        (Proxy(s3), "generate_presigned_url"),
        (SimpleNamespace(send=partial(s3.upload_file, Bucket="docs")), "send"),
        (S3Transfer(s3), "upload_file"),
        (boto3.Session(), "get_credentials"),
        (s3.get_paginator("list_objects_v2"), "paginate"),
    ]:
        with pytest.raises(ConfigError, match="no operation of the service"):
            Capability.from_object("s3", owner, include=[helper])
    assert list(Capability.from_object("s3", Proxy(s3), include=["get_object"]).actions) == ["get_object"]


def test_a_resources_action_stays_on_its_own_object(s3, make_runtime):
    s3.create_bucket(Bucket="drafts")
    bucket = Capability.from_object(
        "drafts", boto3.resource("s3").Bucket("drafts"), include=["delete_objects", "objects.delete"]
    )
    with make_runtime([bucket], policy=Policy(allow=["*"])).session() as session:
        s3.put_object(Bucket="drafts", Key="logs/0")
        named = "Delete={'Objects': [{'Key': 'logs/0'}]}"
        for call in (f"delete_objects(Bucket='docs', {named})", "objects_delete(Bucket='docs')"):
            assert "'Bucket' is set by the object" in session.run(f"caps.drafts.{call}").error.message
        assert value(session, f"caps.drafts.delete_objects({named})['Deleted']") == [{"Key": "logs/0"}]
    assert s3.head_object(Bucket="docs", Key="logs/0")


def test_a_collections_action_stays_on_its_own_members(s3, make_runtime):
    bucket = boto3.resource("s3").create_bucket(Bucket="mixed")
    for key in ("drafts/a", "kept"):
        bucket.put_object(Key=key)
    owners = SimpleNamespace(
        all=bucket.objects,
        drafts=bucket.objects.filter(Prefix="drafts/"),
        clear=partial(bucket.delete_objects),
    )
    both = Capability.from_object("s3", owners, include=["all.delete", "drafts.delete", "clear"])
    with make_runtime([both], policy=Policy(allow=["*"])).session() as session:
        for call in (
            "all_delete(Bucket='docs')",
            "drafts_delete(Bucket='docs')",
            "drafts_delete(Delete={'Objects': [{'Key': 'kept'}]})",
            "clear(Bucket='docs', Delete={'Objects': [{'Key': 'kept'}]})",
        ):
            assert "is set by the object" in str(session.run(f"caps.s3.{call}").error), call
        value(session, "caps.s3.drafts_delete()")
    assert [each.key for each in bucket.objects.all()] == ["kept"]


def test_a_table_and_its_client_take_and_give_plain_values(make_runtime):
    table = boto3.resource("dynamodb").create_table(
        TableName="plain",
        KeySchema=[{"AttributeName": "id", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "id", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    both = Capability.from_object("db", table, include=["get_item", "meta.client.put_item"])
    with make_runtime([both], policy=Policy(allow=["*"])).session() as session:
        item = {"id": "a", "data": b"x", "tags": {"kind": "b"}}
        value(session, f"caps.db.meta_client_put_item(TableName='plain', Item={item})")
        assert value(session, "caps.db.get_item(Key={'id': 'a'})['Item']") == item


def test_what_botocore_refuses_is_invalid_with_its_reason_unless_that_may_be_sensitive(s3, make_runtime):
    methods, hidden = ["get_object", "list_objects_v2.paginate", "head_object"], {"sensitive": "Bucket"}
    both = Capability.from_object("s3", s3, include=methods, options={"head_object": hidden})
    with make_runtime([both], policy=Policy(allow=["*"])).session() as session:
        for call in ("get_object(Bucket='my docs', Key='a')", "list_objects_v2_paginate(Bucket='my docs')"):
            result = session.run(f"caps.s3.{call}")
            assert (
                result.calls[0].status == "invalid"
                and 'Invalid bucket name "my docs"' in result.error.message
            )
        quiet = session.run("caps.s3.head_object(Bucket='my docs', Key='a')").error.message
        assert quiet == "s3.head_object failed with ParamValidationError."


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("get_objects", {}, "get_object"),
        ("get_object.paginate", {}, "has no pages"),
        ("list_buckets", {"resource": "Bucket"}, "resource names no argument 'Bucket'"),
        ("copy_object", {"resource": "Bucket"}, "also acts on what CopySource names"),
        ("delete_objects", {"resource": "Bucket"}, "also acts on what Delete names"),
    ],
)
def test_a_mistake_is_named_when_the_capability_is_made(method, options, words):
    with pytest.raises(ConfigError, match=words):
        action("s3", method, **options)


@pytest.mark.parametrize(
    ("service", "method", "effect"),
    [
        ("s3", "head_object", "read"),
        ("s3", "list_objects_v2.paginate", "read"),
        ("dynamodb", "query", "read"),
        ("dynamodb", "describe_table", "read"),
        ("s3", "delete_object", "external"),
        ("s3", "create_session", "external"),  # A GET.
        ("sqs", "receive_message", "external"),
        ("sts", "get_session_token", "external"),
        ("sso", "get_role_credentials", "external"),  # A GET.
        ("s3control", "get_data_access", "external"),  # A GET that gives credentials.
        ("stepfunctions", "get_activity_task", "external"),
        ("dynamodb", "execute_statement", "external"),
    ],
)
def test_only_what_surely_changes_nothing_is_a_read(service, method, effect):
    assert action(service, method).effect == effect


def test_the_authors_effects_come_first():
    assert action("s3", "get_object", effects="external").effect == "external"
    assert action("ssm", "get_parameter", effects={"get_parameter": "read"}).effect == "read"


def test_a_call_that_was_recorded_without_the_service_model_still_means_the_same(s3):
    recorded = function_action("aws.get_object", s3.get_object, {}, lenient=True).fingerprint
    assert action("s3", "get_object").accepts(recorded)
    read = action("s3", "get_object").fingerprint
    assert not action("s3", "get_object", effects="write").accepts(read)


def test_the_example_in_the_docs_prints_what_the_page_shows(capsys):
    page = (Path(__file__).parents[2] / "docs" / "sdks.md").read_text(encoding="utf-8")
    program, printed = re.search(r"```python\n(import boto3.*?)```\s*```text\n(.*?)```", page, re.S).groups()
    boto3.client("s3").create_bucket(Bucket="reports")
    exec(program, {})
    assert capsys.readouterr().out == printed
