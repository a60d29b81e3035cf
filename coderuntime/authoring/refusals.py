"""What the model is told when its arguments don't fit. A Mismatch holds nothing of a sensitive argument."""

from typing import Any

from coderuntime.authoring.names import suggest
from coderuntime.authoring.stubs import LIMITS, Writer, literal
from coderuntime.core.binding.action import Action
from coderuntime.core.binding.arguments import Arguments, Misfit, Mismatch, UnknownArgument
from coderuntime.core.spelling import sentence

_MOST_SHOWN = 1500
_TOLD_BY_TYPE = ("type", "enum", "const", "anyOf", "$ref", "additionalProperties", None)


def write_refusal(action: Action, mismatch: Mismatch) -> str:
    def cut(text: str) -> str:
        """An SDK's types can run to many pages."""
        return (
            text if len(text) <= _MOST_SHOWN else f"{text[:_MOST_SHOWN]} ... (see help(caps.{action.name}))"
        )

    if isinstance(mismatch, UnknownArgument):
        listed = [each for key, each in action.arguments.spellings.items() if key not in action.unlisted]
        hint = suggest(mismatch.name, listed)
        problem = f"there is no argument {_brief(mismatch.name)}.{hint}"
    elif isinstance(mismatch, Misfit):
        problem = _misfit(action.arguments, mismatch)
    else:
        problem = str(mismatch)
    return f"{action.name}: {sentence(cut(problem))} Signature: {cut(action.signature)}"


def _misfit(arguments: Arguments, misfit: Misfit) -> str:
    path, (key, schema, found, _, of_key) = misfit.path, misfit.flaw
    where = f"argument {arguments.spellings.get(path[0], path[0])!r}" if path else "the call"
    if path[1:]:
        where = f"part of {where}" if misfit.secret else where + "".join(f"[{_brief(at)}]" for at in path[1:])
    if of_key:
        where = f"each key of {where}"
    if key == "required":
        return f"{where} lacks the key {found!r}"
    if key == "additionalProperties" and not misfit.secret:
        known = schema.get("properties", {})
        extra = next(each for each in found if each not in known)
        return f"{where} has the unknown key {_brief(extra)}.{suggest(extra, known)}"
    if key in LIMITS:
        wanted = LIMITS[key].format(schema[key])
    elif key in _TOLD_BY_TYPE and path:
        wanted = Writer(arguments.schema).annotation(schema)
    else:
        return f"{where} must satisfy the schema's {key}: {str(schema[key] if key else None)[:300]}"
    kind = "None" if misfit.kind is type(None) else misfit.kind.__name__
    shown = f" {_brief(found)}" if type(found) in (str, int, float, bool) else ""
    return f"{where} must be {wanted}, got {kind}{shown}"


def _brief(value: Any) -> str:
    if type(value) is str:
        return repr(value[:60]) + "..." * (len(value) > 60)
    if type(value) is int and value.bit_length() > 200:
        return "(huge)"
    return literal(value) if type(value) in (int, float, bool) else f"of type {type(value).__name__}"
