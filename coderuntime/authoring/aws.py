"""An operation of a boto3 client as an action, from the service model: the methods have no signatures."""

import inspect
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager
from io import IOBase
from typing import Any

from coderuntime.authoring.action import Options, checked_options, make_action
from coderuntime.authoring.aws_methods import NO_OPERATION
from coderuntime.authoring.aws_shapes import arguments_schema, first_sentence, result_schema
from coderuntime.authoring.callbacks import callbacks
from coderuntime.authoring.context import Context
from coderuntime.authoring.functions import function_action
from coderuntime.authoring.names import python_name, suggest
from coderuntime.core.binding.action import Action, Bound
from coderuntime.core.binding.arguments import Arguments
from coderuntime.core.binding.coercion import own_copy
from coderuntime.core.errors import CapabilityError, ConfigError, InvalidCall
from coderuntime.core.results import Effect

_PAGED = ".paginate"
_DEFAULT_MAX_ITEMS, _BLOCK = 10_000, 1 << 20
_CREDENTIALS = re.compile("Credential|Token|Password|Secret|Sign(ed|in)|Presign|Login|Auth|Session|Url")
_GRANTS = re.compile("credential|password|secret|(access|session|auth)token|url$", re.I)
_DYNAMODB_READS = {"GetItem", "BatchGetItem", "TransactGetItems", "Query", "Scan"}
_OTHER_S3_OBJECTS = {"CopySource", "Delete", "RenameSource"}
# Not StartingToken: botocore decodes it into arguments, which would replace those that the policy saw.
_PAGINATION = {
    "type": "object",
    "properties": {name: {"type": "integer", "minimum": 1} for name in ("MaxItems", "PageSize")},
    "additionalProperties": False,
}


def is_client(value: object) -> bool:
    """Not aiobotocore's, whose methods are awaited."""
    base: Any = getattr(sys.modules.get("botocore.client"), "BaseClient", ())
    return isinstance(value, base) and not inspect.iscoroutinefunction(value.close)


class _Operation(Action):
    """It is recorded as `method(**kwargs)`, which is what it is.

    AWS only adds optional parameters, and no default is filled in, so a recorded call means the same under a
    newer botocore. Earlier releases recorded it this way too, and a read as external.
    """

    def fingerprint_without(self, absent: Collection[str], effect: Effect) -> str:
        return function_action(self.name, lambda **_: None, {}, lenient=True).fingerprint_without((), effect)

    def accepts(self, fingerprint: str) -> bool:
        was_external = self.effect == "read" and fingerprint == self.fingerprint_without((), "external")
        return was_external or fingerprint == self.fingerprint


def operation_action(name: str, client: Any, path: str, shared: Options, own: Options) -> Action:
    """`path` is a method's name, with `.paginate` after it for all of its pages."""
    method, paged = path.removesuffix(_PAGED), path.endswith(_PAGED)
    operation = _operation(client, method)
    schema, returns = arguments_schema(operation), result_schema(operation)
    description, fields = first_sentence(operation.documentation), schema["properties"]
    if operation.service_model.service_name == "s3" and shared["resource"] and "resource" not in own:
        for other in _OTHER_S3_OBJECTS & fields.keys():
            raise ConfigError(
                f"it also acts on what {other} names, which the shared resource would leave out. "
                f'Name all of that with options={{"{path}": {{"resource": ...}}}}.'
            )
    options: Options = {"effect": effect_of(operation), **shared, **own}
    settings = checked_options(options, fields, False)
    # botocore's complaints quote the arguments. An author who lists them gets them as any listed error.
    complaint = sys.modules["botocore.exceptions"].ParamValidationError
    told = () if settings["sensitive_args"] or issubclass(complaint, settings["errors"]) else complaint
    if paged:
        if not client.can_paginate(method):
            raise ConfigError(f"{method} has no pages. Include it without {_PAGED}.")
        most = settings.pop("max_items") or _DEFAULT_MAX_ITEMS
        invoke = _paging(client.get_paginator(method), most, told)
        fields["PaginationConfig"], returns = _PAGINATION, {"type": "array", "items": returns}
        description = f"{description} Gives every page.".lstrip()
    else:
        invoke = _calling(getattr(client, method), told)
    order = sorted(fields, key=lambda key: key not in schema["required"])
    return make_action(
        kind=_Operation,
        name=name,
        description=description,
        arguments=Arguments(
            schema,
            {key: python_name(key, "arg") for key in order},
            positional=0,
            open_ended=False,
            sensitive=settings["sensitive_args"],
        ),
        returns=returns,
        invoke=invoke,
        is_async=False,
        **callbacks(options, fields, _copied, True),
        **settings,
    )


def _operation(client: Any, method: str) -> Any:
    # botocore removes the methods of operations that stream both ways.
    operations = {key: api for key, api in client.meta.method_to_api_mapping.items() if hasattr(client, key)}
    if method in operations:
        return client.meta.service_model.operation_model(operations[method])
    if hasattr(client, method.partition(".")[0]):
        raise ConfigError(NO_OPERATION)
    raise ConfigError(f"{type(client).__name__} has no {method!r}.{suggest(method, operations)}")


def effect_of(operation: Any) -> Effect:
    """A name alone is not enough: `GetSessionToken` makes credentials, and `GetActivityTask` takes a task."""
    verb = re.match("(List|Describe|Get|Head)[A-Z]|", operation.name)[1]  # type: ignore[index]
    if verb in ("List", "Describe"):
        return "read"
    if operation.service_model.service_name == "dynamodb" and operation.name in _DYNAMODB_READS:
        return "read"
    is_safe = verb and operation.http.get("method") in ("GET", "HEAD")
    gives = getattr(operation.output_shape, "members", ())
    may_grant = _CREDENTIALS.search(operation.name) or any(map(_GRANTS.search, gives))
    return "read" if is_safe and not may_grant else "external"


def _copied(args: Mapping[str, Any]) -> dict[str, Any]:
    return dict(own_copy(dict(args)))


@contextmanager
def _as_invalid(told: Any) -> Iterator[None]:
    """botocore checks more than the schema does, before it sends anything."""
    try:
        yield
    except told as error:
        raise InvalidCall(str(error)) from None


def _calling(method: Callable[..., dict[str, Any]], told: Any) -> Bound:
    def invoke(args: Mapping[str, Any], ctx: Context) -> dict[str, Any]:
        with _as_invalid(told):
            answer = method(**_copied(args))
        return {key: _read(each, ctx) if isinstance(each, IOBase) else each for key, each in answer.items()}

    return invoke


def _read(body: Any, ctx: Context) -> bytes:
    most, data = ctx.limits.value_bytes * 3 // 4, bytearray()  # Bytes cross as base64.
    with closing(body):
        while block := body.read(_BLOCK):
            data += block
            if len(data) > most:
                raise CapabilityError(
                    f"The call succeeded, but its body is over the {most:,} bytes that fit in value_bytes. "
                    'If it takes a Range, ask for a part, as in Range="bytes=0-999999".',
                    code="too_large",
                )
            if ctx.cancelled.is_set():
                raise CapabilityError("The call was abandoned while its body was read.")
            ctx.reserve(len(data))
    return bytes(data)


def _paging(paginator: Any, most: int, told: Any) -> Bound:
    def invoke(args: Mapping[str, Any], ctx: Context) -> Iterator[dict[str, Any]]:
        left = most
        with _as_invalid(told):
            for page in paginator.paginate(**_copied(args)):
                found = (key.search(page) for key in paginator.result_keys)
                if (left := left - sum(len(each) for each in found if isinstance(each, list | dict))) < 0:
                    raise CapabilityError(
                        f"The pages hold more than {most:,} items. Narrow the request, or take the first "
                        f'ones with PaginationConfig={{"MaxItems": {most}}}.',
                        code="too_many_items",
                    )
                yield page

    return invoke
