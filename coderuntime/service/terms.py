"""What a request may ask for: less than the server allows, never more."""

import json
import keyword
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from coderuntime import ConfigError, Limits, Policy
from coderuntime.api.options import as_timezone
from coderuntime.core.wire.values import TooLarge, encode
from coderuntime.service.models import NewSession, NewTask
from coderuntime.service.refusals import BadField, Refusal


def session_terms(body: NewSession, ceiling: Limits, labels: Mapping[str, str]) -> str:
    """As the store keeps them. The runtime lays them over its own, so they can only narrow."""
    for name in body.labels.keys() & labels.keys():
        if body.labels[name] != labels[name]:
            raise BadField(f"The server sets the label {name}. Leave it out.", "labels", name)
    policy = _policy(body)
    return json.dumps(
        {
            "labels": {**body.labels, **labels},
            "policy": policy and policy.to_data(),
            "limits": _limits(body, ceiling),
            **_timezone(body),
        }
    )


def session_keywords(stored: str, ceiling: Limits) -> dict[str, Any]:
    """What `session_terms` gave, as the keywords of `Runtime.session`."""
    terms = json.loads(stored)
    return {
        "labels": terms["labels"],
        "policy": Policy.from_data(terms["policy"]) if terms["policy"] else None,
        "limits": replace(ceiling, **terms["limits"]) if terms["limits"] else None,
        "timezone": terms.get("timezone"),
    }


def check_task(body: NewTask, ceiling: Limits, has_model: bool) -> None:
    if (body.code is None) == (body.task is None):
        raise BadField("Give either code, a snippet to run, or task, something for the model to do.", "code")
    if body.task is not None and not has_model:
        raise BadField(
            "This server has no model. Send code, or start it with --base-url and --model.", "task"
        )
    if body.task is not None and not body.task.strip():
        raise BadField("The task is empty. Say what the model should do.", "task")
    if (size := len((body.code or body.task or "").encode())) > ceiling.code_bytes:
        raise Refusal(413, f"The text has {size:,} bytes, over the limit of {ceiling.code_bytes:,}.")
    for name in body.inputs:
        if not name.isidentifier() or keyword.iskeyword(name) or name == "caps" or name.startswith("__"):
            raise BadField("An input needs a plain variable name other than caps.", "inputs", name)
    try:
        encode(body.inputs, ceiling.value_bytes, ceiling.depth + 1)
    except TooLarge as error:
        raise BadField(f"The inputs can't be passed: {error}.", "inputs") from None
    for name in NewSession.model_fields:
        if body.session_id is not None and getattr(body, name) not in (None, {}):
            raise BadField(f"A session keeps the {name} that it was opened with. Leave this out.", name)


def _policy(body: NewSession) -> Policy | None:
    policy = None
    if body.policy is not None:
        rules = body.policy.model_dump()
        if rules["allow"] is None:
            rules["allow"] = ["*"]
        policy = Policy()
        for verdict, patterns in rules.items():
            try:
                policy |= Policy(**{verdict: patterns})
            except ConfigError as error:
                raise BadField(str(error), "policy", verdict) from None
    if body.capabilities is None:
        return policy
    for name in body.capabilities:
        if not re.fullmatch(r"[A-Za-z]\w*", name):
            raise BadField(f"{name!r} is not the name of a capability, such as fs.", "capabilities")
    only = Policy(allow=[f"{name}.*" for name in body.capabilities])
    return only if policy is None else policy.narrow(only)


def _timezone(body: NewSession) -> dict[str, str | None]:
    try:
        return {} if body.timezone is None else {"timezone": as_timezone(body.timezone)}
    except ConfigError as error:
        raise BadField(str(error), "timezone") from None


def _limits(body: NewSession, ceiling: Limits) -> dict[str, Any]:
    wanted: dict[str, Any] = body.model_dump(include={"limits"}, exclude_none=True).get("limits", {})
    for name, value in wanted.items():
        if value > (most := getattr(ceiling, name)):
            raise BadField(f"The server's limit is {most}, and a request can only lower it.", "limits", name)
        try:
            replace(ceiling, **{name: value})
        except ConfigError as error:
            raise BadField(str(error), "limits", name) from None
    return wanted
