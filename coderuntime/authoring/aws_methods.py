"""Methods of boto3 that are not reached through a client: those of a resource, a transfer or a proxy."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

from coderuntime.authoring.scope import underlying
from coderuntime.core.errors import ConfigError, InvalidCall

_PACKAGES = ("boto3", "botocore", "s3transfer", "aioboto3", "aiobotocore")
# What only sends requests. Whatever else a later version adds is refused until it is listed.
_REQUESTS = re.compile(r"(aio)?boto3\.(resources|dynamodb|ec2)\.|(aio)?botocore\.waiter$")
NO_OPERATION = (
    "it is no operation of the service, and boto3's helpers reach this host's files and credentials. "
    'Include operations such as "put_object", or a client\'s "list_objects_v2.paginate" for all pages.'
)


def confined(method: Callable[..., Any], steps: list[tuple[Any, str]]) -> Callable[..., Any]:
    """The method, as a snippet may have it. `steps` has each object on the way to it, and the name taken."""
    written = underlying(method)
    module = str(getattr(written, "__module__", ""))
    if module.partition(".")[0] not in _PACKAGES or written.__qualname__.endswith("._api_call"):
        return method
    if not _REQUESTS.match(module):
        raise ConfigError(NO_OPERATION)
    own = _owner(method), written.__name__
    if not (fixed := {each for step in [*steps, own] for each in _identifying(*step)}):
        return method

    @functools.wraps(method)
    def call(*args: Any, **given: Any) -> Any:
        for each in sorted(fixed & given.keys()):
            raise InvalidCall(f"argument {each!r} is set by the object that this action is on. Leave it out.")
        return method(*args, **given)

    return call


def _owner(method: Any) -> Any:
    while isinstance(method := inspect.unwrap(method, stop=inspect.ismethod), functools.partial):
        method = method.func
    return getattr(method, "__self__", None)


def _identifying(owner: Any, name: str) -> set[str]:
    """The arguments that say which bucket, table or members these are. boto3 lets a caller replace them."""
    if any(each.__module__.endswith("boto3.resources.collection") for each in type(owner).__mro__):
        batches = [each.request for each in owner._model.batch_actions if each.name == name]
        filters = getattr(owner, "_params", {}).keys() - {"limit", "page_size"}
        return filters | _filled_in([owner._model.request, *batches])
    if (model := getattr(getattr(owner, "meta", None), "resource_model", None)) is None:
        return set()
    requests = [each.request for each in (*model.actions, *model.collections) if each.name == name]
    requests += [each for each in model.waiters if each.name == name]
    requests += [model.load.request] if model.load and name in ("load", "reload") else []
    return _filled_in(requests)


def _filled_in(requests: list[Any]) -> set[str]:
    fields = (
        each for request in requests for each in request.params if each.source in ("identifier", "data")
    )
    return {re.split(r"[.\[]", each.target)[0] for each in fields}
