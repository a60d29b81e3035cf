"""An author's options, checked and made into an Action."""

from collections.abc import Callable, Collection, Iterable
from typing import Any, TypedDict

from coderuntime.authoring.names import refuse_unknown
from coderuntime.authoring.refusals import write_refusal
from coderuntime.authoring.standard import export, shown, walk
from coderuntime.authoring.stubs import write_stub
from coderuntime.core.binding.action import Action as Action
from coderuntime.core.binding.arguments import Arguments
from coderuntime.core.errors import ConfigError
from coderuntime.core.policy.rules import EFFECTS
from coderuntime.core.results import Effect


class Options(TypedDict, total=False):
    """The keywords of `Capability.action`."""

    name: str | None
    effect: Effect
    resource: str | Callable[..., Any] | None
    timeout: float | None
    retries: int
    idempotent: bool
    sensitive: bool | str | Collection[str]
    errors: type[Exception] | Iterable[type[Exception]]
    max_items: int | None
    operations: str | Iterable[str]
    preview: Callable[..., str] | None
    added: str | Iterable[str]
    names_only: bool
    streams: str | None
    brief: str | None
    area: str | None
    unlisted: str | Iterable[str]


def make_action(
    arguments: Arguments, added: tuple[str, ...], kind: type[Action] = Action, **fields: Any
) -> Action:
    """An Action that words its own stub and refusals."""
    names, schema = list(arguments.spellings), arguments.schema
    refuse_unknown(added, names, "added names no argument {}")
    for name in added:
        if name in schema.get("required", ()):
            raise ConfigError(f"added names {name!r}, which earlier calls did not pass. Give it a default.")
        if any("$ref" in node for node in walk(schema["properties"][name])):
            raise ConfigError(f"added names {name!r}, whose type refers to a definition. Use a plain type.")
    refuse_unknown(fields["unlisted"], names, "unlisted names no argument {}")
    for name in fields["unlisted"]:
        if name in schema.get("required", ()):
            raise ConfigError(f"unlisted names {name!r}, which every call must pass. Give it a default.")
    ages = [added.index(name) if name in added else -1 for name in names[: arguments.positional]]
    if ages != sorted(ages):
        raise ConfigError(
            "an added parameter would take the place of an older one. Put it last, or make it keyword-only."
        )
    is_json = arguments.json_only and not arguments.binary
    return kind(
        arguments=arguments,
        added=added,
        write_schema=lambda _: shown(arguments) if is_json else export(shown(arguments)),
        write_stub=write_stub,
        write_refusal=write_refusal,
        **fields,
    )


def checked_options(options: Options, parameters: Collection[str], open_ended: bool) -> dict[str, Any]:
    """The fields of an Action that come straight from the author's options."""
    refuse_unknown(options, Options.__annotations__, "there is no option {}")
    effect, timeout = options.get("effect", "external"), options.get("timeout")
    retries, idempotent = options.get("retries", 0), options.get("idempotent", False)
    if effect not in EFFECTS:
        raise ConfigError(f"{effect!r} is no effect. Use 'read', 'write' or 'external'.")
    if timeout is not None and not (type(timeout) in (int, float) and 0 < timeout < float("inf")):
        raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if type(retries) is not int or retries < 0:
        raise ConfigError(f"retries must be a whole number, 0 or more, not {retries!r}.")
    if type(idempotent) is not bool:
        raise ConfigError(f"idempotent must be True or False, not {idempotent!r}.")
    if retries and effect != "read" and not idempotent:
        raise ConfigError(
            f"retries could repeat its {effect} effect. Add idempotent=True if that is safe, "
            "or effect='read' if it changes nothing."
        )
    names_only = options.get("names_only", False)
    if names_only is not False and (names_only is not True or effect != "read"):
        raise ConfigError("names_only takes True, and only for an action with effect='read'.")
    errors = several(options.get("errors", ()))
    for each in errors:
        if not (isinstance(each, type) and issubclass(each, Exception)):
            raise ConfigError(f"errors takes subclasses of Exception, such as KeyError, not {each!r}.")
    if (max_items := options.get("max_items")) is not None and (type(max_items) is not int or max_items < 1):
        raise ConfigError(f"max_items must be a whole number, 1 or more, not {max_items!r}.")
    operations = several(options.get("operations", ()))
    for each in operations:
        if not (isinstance(each, str) and each.count(".") == 1):
            raise ConfigError(f"operations takes names such as 'fs.read', not {each!r}.")
    sensitive = options.get("sensitive", False)
    if sensitive is True and open_ended:
        raise ConfigError("sensitive=True can't cover arguments that have no declared name. List the names.")
    hidden = {*parameters, "return"} if sensitive is True else set(several(sensitive or ()))
    refuse_unknown(hidden, {*parameters, "return"}, "sensitive names no argument {}")
    streams = options.get("streams")
    refuse_unknown([streams] if streams else [], parameters, "streams names no argument {}")
    if not isinstance(brief := options.get("brief"), str | None):
        raise ConfigError(f"brief must be text, or None for the whole description, not {brief!r}.")
    if not isinstance(area := options.get("area"), str | None):
        raise ConfigError(f"area must be text, not {area!r}.")
    return {
        "area": area,
        "brief": brief,
        "unlisted": several(options.get("unlisted", ())),
        "streams": streams,
        "effect": effect,
        "timeout": timeout,
        "retries": retries,
        "idempotent": idempotent,
        "errors": errors,
        "max_items": max_items,
        "operations": operations,
        "names_only": names_only,
        "added": several(options.get("added", ())),
        "sensitive_args": frozenset(hidden & set(parameters)),
        "sensitive_result": "return" in hidden,
    }


def several(given: Any) -> tuple[Any, ...]:
    one = isinstance(given, (str, type)) or not isinstance(given, Iterable)
    return (given,) if one else tuple(given)
