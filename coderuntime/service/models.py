"""The bodies of the requests that the service acts on, and what any request's fields are made of."""

import re
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, create_model

from coderuntime import Limits

Name = Annotated[str, StringConstraints(min_length=1, max_length=200)]
Rules = Annotated[
    list[Annotated[str, StringConstraints(min_length=1, max_length=500)]], Field(max_length=100)
]
Text = Annotated[str, StringConstraints(min_length=1)]


def _spelled(pattern: str) -> BeforeValidator:
    """For a number in a query or a header, where pydantic would also take `+1`, `1_0` and the like."""

    def check(value: object) -> object:
        if isinstance(value, str) and not re.fullmatch(pattern, value):
            raise ValueError("write it in plain digits")
        return value

    return BeforeValidator(check)


WHOLE, DECIMAL = _spelled("[0-9]+"), _spelled(r"[0-9]+(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class RequestBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Narrowing(RequestBody):
    """Rules which a call must pass as well as the server's. Where none of them allows, `allow` is `*`."""

    allow: Rules | None = None
    ask: Rules = []
    deny: Rules = []
    rules: Annotated[list[dict[str, Any]], Field(max_length=100)] = Field(
        default=[], description="Whole rules, as in a policy file, but without `per` or a `pattern`."
    )


_LIMITS: dict[str, Any] = {
    name: (kind | None, Field(default=None, ge=0)) for name, kind in get_type_hints(Limits).items()
}
LowerLimits = create_model(
    "LowerLimits", __base__=RequestBody, __doc__="None may pass the server's.", **_LIMITS
)


class NewSession(RequestBody):
    labels: Annotated[
        dict[Name, Annotated[str, StringConstraints(max_length=1000)]], Field(max_length=50)
    ] = {}
    policy: Narrowing | None = None
    capabilities: Annotated[list[Name], Field(max_length=100)] | None = Field(
        default=None, description="The only capabilities that may be called."
    )
    limits: LowerLimits | None = None  # type: ignore[valid-type]
    timezone: Name | None = Field(default=None, description="The user's.", examples=["Asia/Tokyo"])
    # Any key will do, since a refusal would name the one that did not.
    context: dict[Any, Any] | None = Field(
        default=None, repr=False, description="For handlers, as `ctx.context`. No reply or log has it."
    )


class NewTask(NewSession):
    """Either `code` or `task`. With `session_id`, the labels, policy, limits and zone are that session's."""

    code: Text | None = Field(default=None, description="A snippet to run.", examples=["1 + 1"])
    task: Text | None = Field(default=None, description="Something for the server's model to do.")
    inputs: dict[Name, Any] = Field(default={}, description="Variables to set first.")
    uploads: list[Name] = Field(default=[], description="Ids from POST /api/uploads. They are written first.")
    upload_folder: Annotated[Text, StringConstraints(max_length=1000)] | None = Field(
        default=None, description="Where they go, with {client} and {task} for those names."
    )
    session_id: Name | None = None


class Decision(RequestBody):
    approved: bool
    reason: Annotated[str, StringConstraints(max_length=2000)] = ""
