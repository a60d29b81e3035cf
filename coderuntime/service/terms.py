"""What a request may ask for: less than the server allows, never more."""

import json
import keyword
import re
from dataclasses import replace
from typing import Any, NoReturn

from coderuntime import ConfigError, Limits, Policy
from coderuntime.api.options import as_timezone
from coderuntime.core.binding.schemas import rewrite
from coderuntime.core.wire.values import TooLarge, encode
from coderuntime.service.labels import Labelling, marks
from coderuntime.service.models import NewSession, NewTask
from coderuntime.service.refusals import BadField, Refusal
from coderuntime.service.uploads import PATHS_VARIABLE

_RULE_BYTES, _RULE_DEPTH = 4096, 12
_CONTEXT_BYTES, _CONTEXT_DEPTH, _CONTEXT_VALUES = 1 << 14, 8, 1000
"""Within these, every text of a context is looked for in a handler's errors."""
_MOST_SOURCES = 8
"""Of `vouched`. For each one, the host digests a whole result and keeps up to 50,000 values."""


def session_terms(body: NewSession, ceiling: Limits, labelling: Labelling, client: str) -> dict[str, Any]:
    """As columns of the session's row. The runtime lays them over its own, so they can only narrow."""
    (labels, chosen), policy = labelling.for_request(body.labels, client), _policy(body)
    stored = json.dumps(
        {
            "labels": labels,
            "set_by_request": chosen,
            "policy": policy and policy.to_data(),
            "limits": _limits(body, ceiling),
            **_timezone(body),
        }
    )
    return {"terms": stored, "marks": marks(labels, chosen), "client": client}


def session_keywords(stored: str, ceiling: Limits) -> dict[str, Any]:
    """What `session_terms` gave, as the keywords of `Runtime.session`."""
    terms = json.loads(stored)
    return {
        "labels": terms["labels"],
        "policy": Policy.from_data(terms["policy"]) if terms["policy"] else None,
        "limits": replace(ceiling, **terms["limits"]) if terms["limits"] else None,
        "timezone": terms.get("timezone"),
    }


def check_labels(stored: str, labelling: Labelling) -> None:
    """Before each task."""
    terms = json.loads(stored)
    labelling.check_stored(terms["labels"], terms.get("set_by_request"))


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
    if body.uploads and body.code and PATHS_VARIABLE in body.inputs:
        raise BadField("This variable holds the uploads' paths. Use another name.", "inputs", PATHS_VARIABLE)
    try:
        encode(body.inputs, ceiling.value_bytes, ceiling.depth + 1)
    except TooLarge as error:
        raise BadField(f"The inputs can't be passed: {error}.", "inputs") from None
    for name in (each for each in NewSession.model_fields if each != "context"):
        if body.session_id is not None and getattr(body, name) not in (None, {}):
            raise BadField(f"A session keeps the {name} that it was opened with. Leave this out.", name)


def check_context(body: NewSession) -> None:
    if body.context is None:
        return
    try:
        encode(body.context, _CONTEXT_BYTES, _CONTEXT_DEPTH)
        fits = _count_values(body.context) <= _CONTEXT_VALUES
    except TooLarge:
        fits = False
    if not fits:
        most = f"{_CONTEXT_BYTES:,} bytes, {_CONTEXT_VALUES:,} values and {_CONTEXT_DEPTH} levels"
        raise BadField(f"A context may have {most}. Send data as inputs.", "context")


def _count_values(value: Any) -> int:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(_count_values, parts))


def _policy(body: NewSession) -> Policy | None:
    policy = None
    if body.policy is not None:
        rules = body.policy.model_dump()
        for number, rule in enumerate(rules["rules"]):
            _check_rule(rule, number)
        if rules["allow"] is None:  # Beside `*`, the conditions of an allow rule would hold nothing back.
            rules["allow"] = [] if any(each.get("decision") == "allow" for each in rules["rules"]) else ["*"]
        policy = Policy()
        for verdict, patterns in rules.items():
            try:
                policy |= Policy(**{verdict: patterns})
            except ConfigError as error:
                raise BadField(str(error), "policy", verdict) from None
        if sum(len(layer.sources) for layer in policy._layers) > _MOST_SOURCES:
            problem = f"A request's rules may name {_MOST_SOURCES} results under vouched. Name fewer."
            raise BadField(problem, "policy", "rules")
    if body.capabilities is None:
        return policy
    for name in body.capabilities:
        if not re.fullmatch(r"[A-Za-z]\w*", name):
            raise BadField(f"{name!r} is not the name of a capability, such as fs.", "capabilities")
    only = Policy(allow=[f"{name}.*" for name in body.capabilities])
    return only if policy is None else policy.narrow(only)


def _check_rule(rule: dict[str, Any], number: int) -> None:
    """Before it is compiled, which for a regular expression is already work that the request chose."""

    def refuse(problem: str) -> NoReturn:
        raise BadField(problem, "policy", "rules", str(number))

    def check(schema: dict[str, Any]) -> dict[str, Any]:
        for name in schema.keys() & {"pattern", "patternProperties"}:
            refuse(f"A request can't use {name}, which the server would have to run. Use enum or resources.")
        return schema

    try:
        encode(rule, _RULE_BYTES, _RULE_DEPTH)
    except TooLarge:
        refuse(f"A rule may have {_RULE_BYTES:,} bytes, and {_RULE_DEPTH} levels. Split it, or simplify it.")
    if "per" in rule:
        refuse("A request can't use per, since other sessions share those counts. Leave it out.")
    try:
        for schema in rule.get("args", {}).values():
            rewrite(schema, check)
    except (AttributeError, TypeError):
        refuse('args must give a JSON Schema for each argument, as in {"amount": {"maximum": 100}}.')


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
