"""The bodies of requests and responses, from which the OpenAPI document is made."""

import re
from typing import Annotated, Any, Literal, get_type_hints

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, create_model

from coderuntime import Limits
from coderuntime.service.rows import Status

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


class NewTask(NewSession):
    """Either `code` or `task`. With `session_id`, the labels, policy, limits and zone are that session's."""

    code: Text | None = Field(default=None, description="A snippet to run.", examples=["1 + 1"])
    task: Text | None = Field(default=None, description="Something for the server's model to do.")
    inputs: dict[Name, Any] = Field(default={}, description="Variables to set first.")
    session_id: Name | None = None


class Decision(RequestBody):
    approved: bool
    reason: Annotated[str, StringConstraints(max_length=2000)] = ""


class Commit(RequestBody):
    digest: Name = Field(description="That of the changes as they were reviewed.")


class NewView(RequestBody):
    path: Text | None = Field(
        default=None, description="A file that the task wrote. Without it, the audit report."
    )


class Accepted(BaseModel):
    task_id: str


class _Facts(BaseModel):
    task_id: str
    session_id: str
    kind: Literal["code", "task"]
    status: Status
    created_at: str
    started_at: str | None
    finished_at: str | None
    staged: int = Field(description="How many of its session's files wait for review.")


class Task(_Facts):
    text: str = Field(description="The snippet or the task.")
    labels: dict[str, str]
    stream_preview: str = Field(description="The end of what was printed and of what the model said.")
    result: dict[str, Any] | None = Field(description="As `run --json` or `agent --json` prints it.")
    pending: list[dict[str, Any]] = Field(description="The requests that a paused task waits on.")
    error: str | None = Field(description="Why a task that stopped has no result.")
    cancelled_by: str | None


class TaskSummary(_Facts):
    summary: str


class TaskPage(BaseModel):
    tasks: list[TaskSummary]
    next_cursor: int | None


class Session(BaseModel):
    session_id: str
    open: bool = Field(description="Whether it takes more tasks.")
    labels: dict[str, str]
    created_at: str
    staged: int


class StagedFile(BaseModel):
    path: str
    before: str | None
    after: str | None
    diff: str


class Review(BaseModel):
    outcome: Literal["committed", "discarded"]
    by: str
    at: str
    files: int


class Changes(BaseModel):
    files: list[StagedFile]
    digest: str
    review: Review | None = Field(description="What became of the last changes, until there are new ones.")


class WrittenFile(BaseModel):
    path: str
    sha256: str
    previewable: bool


class WrittenFiles(BaseModel):
    files: list[WrittenFile]


class View(BaseModel):
    url: str = Field(description="Needs no token, and lasts a minute.")


class Health(BaseModel):
    status: Literal["ok"]
    version: str
    queued: int
    running: int
    paused: int


class Me(BaseModel):
    role: Literal["client", "approver"]
    name: str
    model: bool = Field(description="Whether the server takes `task` as well as `code`.")


class Problem(BaseModel):
    detail: str


class FieldFault(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Malformed(BaseModel):
    detail: list[FieldFault]
