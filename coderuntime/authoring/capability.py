"""A named group of actions: what an author writes, and a snippet reaches as `caps.<name>`."""

import inspect
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Protocol, TypeVar, Unpack, overload

from coderuntime.authoring import aws, aws_methods
from coderuntime.authoring.action import Options, several
from coderuntime.authoring.context import Context
from coderuntime.authoring.functions import function_action
from coderuntime.authoring.names import blaming, check_name, python_name, refuse_unknown, suggest
from coderuntime.authoring.scope import underlying
from coderuntime.authoring.tools import ToolList, read_tools, tool_action
from coderuntime.core.binding.action import Action
from coderuntime.core.errors import ConfigError
from coderuntime.core.results import Effect, FileChange

F = TypeVar("F", bound=Callable[..., Any])
Effects = Effect | Mapping[str, Effect] | None


class Stage(Protocol):
    """Changes that a capability holds back until the application commits them."""

    def changes(self, ctx: Context) -> Sequence[FileChange]: ...

    def commit(self, ctx: Context) -> Sequence[FileChange]: ...

    def discard(self, ctx: Context) -> None: ...


class Capability:
    """Register functions with `action`, or start from `from_object` or `from_tools`.

    `settings` are defaults, which configuration may replace before the start hooks run.
    `concurrency` bounds how many of its handlers run at once, across all sessions.
    """

    def __init__(
        self,
        name: str,
        description: str = "",
        *,
        settings: Mapping[str, Any] | None = None,
        concurrency: int | None = None,
    ) -> None:
        self.name = check_name(name, "capability")
        if not isinstance(description, str):
            raise ConfigError(f"Capability {name}: the description must be a str.")
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise ConfigError(f"Capability {name}: concurrency must be 1 or more, not {concurrency!r}.")
        self.description = description
        self.settings: dict[str, Any] = dict(settings or {})
        self.slots = threading.Semaphore(concurrency) if concurrency else None
        self.stage: Stage | None = None
        self.root: Path | None = None
        self.sources: list[Path] = []
        self.secret_files: list[Path] = []
        self.actions_version = 0
        self.modules: Mapping[str, str] = {}
        self.start_hooks: list[Callable[..., Any]] = []
        self.close_hooks: list[Callable[..., Any]] = []
        self.restore_hooks: list[Callable[..., Any]] = []
        self.join_hooks: list[Callable[..., Any]] = []
        self._actions: dict[str, Action] = {}
        self._seen_files: set[str] = set()

    def __repr__(self) -> str:
        return f"<Capability {self.name}: {', '.join(self._actions) or 'no actions'}>"

    @property
    def actions(self) -> Mapping[str, Action]:
        return MappingProxyType(self._actions)

    @overload
    def action(self, function: F, /, **options: Unpack[Options]) -> F: ...

    @overload
    def action(self, /, **options: Unpack[Options]) -> Callable[[F], F]: ...

    def action(self, function: Any = None, /, **options: Unpack[Options]) -> Any:
        """Register a function, `def` or `async def`, and give it back unchanged.

        Args:
            name: What snippets call it, if not the function's own name.
            effect: "read", "write" or "external", the default.
            resource: The argument that rules match, or a function of the arguments that resolves it.
            timeout: Seconds after which a call is abandoned.
            retries: Further attempts, for an action that is a read or idempotent.
            idempotent: Whether repeating a call is harmless.
            sensitive: What stays out of the log: True, or argument names and "return".
            errors: Exception types that reach the snippet with their text. A library's come with a `code`.
            max_items: The most that an iterator in its result may give. More is an error.
            operations: Other action names that its resources carry.
            names_only: Whether it shows only what exists, which switches on no rule's `after`.
            preview: A function of the arguments that gives an approver the text to judge by.
            added: Optional parameters that came after a release, so that earlier sessions still resume.
            streams: A parameter for bytes that may get a large file's size and digest. See `ctx.sent_blocks`.
            brief: What the prompt says in place of the description, which `help` and tool lists keep.
            area: What an overview of a large menu counts it under, in place of the start of its name.
            unlisted: Optional parameters that stubs and tool lists leave out. A call may still pass them.
        """

        def register(function: F) -> F:
            self._add_function(function, options, lenient=False)
            return function

        return register if function is None else register(function)

    def on_start(self, hook: F) -> F:
        """Run `hook()` before the first call: the place to open connections.

        A hook with the keyword-only parameter `protected` is given the runtime's `Protected`.
        """
        return self._add_hook(self.start_hooks, hook, "on_start", ())

    def on_close(self, hook: F) -> F:
        """Run `hook()` when the capability is closed or replaced."""
        return self._add_hook(self.close_hooks, hook, "on_close", ())

    def on_restore(self, hook: F) -> F:
        """Run `hook(ctx, calls)` when a session resumes, to rebuild `ctx.state` from its earlier calls."""
        return self._add_hook(self.restore_hooks, hook, "on_restore", ("ctx", "calls"))

    def on_join(self, hook: F) -> F:
        """Run `hook(others)` with the capabilities beside this one. It raises ConfigError to refuse them."""
        return self._add_hook(self.join_hooks, hook, "on_join", ("others",))

    @staticmethod
    def from_object(
        name: str,
        client: object,
        *,
        include: Iterable[str],
        effects: Effects = None,
        resource: str | Callable[..., Any] | None = None,
        errors: type[Exception] | Iterable[type[Exception]] = (),
        concurrency: int | None = None,
        description: str = "",
        options: Mapping[str, Options] | None = None,
    ) -> "Capability":
        """Offer the methods named in `include`, and no others, so that an upgrade of the SDK grants nothing.

        A dotted name, `"orders.get"`, becomes `orders_get`. `effects` is one effect or one per method.
        `resource` and `errors` are for all methods, and `options` holds any keyword of `action` per method.
        A boto3 client's stubs and effects come from its service model.
        """
        capability = Capability(name, description, concurrency=concurrency)
        with blaming(f"Capability {name}"):
            names = _names(include)
            if not names:
                raise ConfigError("include is empty. List the methods that snippets may call.")
            chosen = _per_action(names, effects, options)
        shared: Options = {"errors": several(errors), "resource": resource}
        for path, given in chosen.items():
            own: Options = {"name": python_name(path, "action"), **given}
            with blaming(f"Capability {name}, method {path}"):
                found, rest = _attribute(client, path)
                if rest:
                    short = capability._free_name(own["name"], None)
                    capability._actions[short] = aws.operation_action(
                        f"{name}.{short}", found, rest, shared, own
                    )
                    continue
            capability._add_function(found, shared | own, lenient=True)
        return capability

    @staticmethod
    def from_tools(
        name: str,
        tools: ToolList,
        handler: Callable[..., Any],
        *,
        include: Iterable[str] | None = None,
        effects: Effects = None,
        concurrency: int | None = None,
        description: str = "",
        options: Mapping[str, Options] | None = None,
    ) -> "Capability":
        """Offer a tool list, or a JSON file of one, in OpenAI Chat, Responses, Anthropic or MCP shape.

        `handler(tool_name, args)`, sync or async, gets the names as the list has them. So do `include`,
        `effects` and `options`, which work as in `from_object`.
        """
        capability = Capability(name, description, concurrency=concurrency)
        capability.add_tools(tools, handler, include=include, effects=effects, options=options)
        return capability

    def add_tools(
        self,
        tools: ToolList,
        handler: Callable[..., Any],
        *,
        include: Iterable[str] | None = None,
        effects: Effects = None,
        options: Mapping[str, Options] | None = None,
    ) -> None:
        """As `from_tools`, on a capability that exists already."""
        with blaming(f"Capability {self.name}"):
            listed = read_tools(tools)
            names = list(listed) if include is None else _names(include)
            refuse_unknown(names, listed, "include names {}, which is not offered")
            chosen = _per_action(names, effects, options)
        for original, given in chosen.items():
            with blaming(f"Capability {self.name}, tool {original!r}"):
                short = self._free_name(given.get("name") or python_name(original, "tool"), original)
                self._actions[short] = tool_action(f"{self.name}.{short}", listed[original], handler, given)
        self._note_source(handler)

    def _replace_actions(self, actions: dict[str, Action]) -> None:
        """Runtimes take them up with their next run, if this was also called before they were made."""
        self._actions = actions
        self.actions_version += 1

    def _add_function(self, function: Any, options: Options, *, lenient: bool) -> None:
        own = getattr(function, "__name__", None) or getattr(
            getattr(function, "func", None), "__name__", None
        )
        with blaming(f"Capability {self.name}, function {own or options.get('name') or function!r}"):
            if not callable(function):
                raise ConfigError(
                    "that is not a function. Options go by keyword: action(name=..., effect=...)."
                )
            if not options.get("name") and own in (None, "<lambda>"):
                raise ConfigError("it has no name of its own. Pass name=.")
            short = self._free_name(options.get("name") or own, None)
            self._actions[short] = function_action(f"{self.name}.{short}", function, options, lenient=lenient)
        self._note_source(function)

    def _free_name(self, name: object, tool: str | None) -> str:
        short = check_name(name, "action")
        if short in self._actions:
            other = self._actions[short].tool_name
            fix = "name=" if tool is None else f'options={{"{tool}": {{"name": ...}}}}'
            raise ConfigError(
                f"caps.{self.name}.{short} is taken{f' by the tool {other!r}' if other else ''}. "
                f"Give this one another name with {fix}."
            )
        return short

    def _add_hook(self, hooks: list[Callable[..., Any]], hook: F, kind: str, takes: tuple[str, ...]) -> F:
        try:
            keywords = {"protected": None} if kind == "on_start" and wants_protected(hook) else {}
            inspect.signature(hook).bind(*takes, **keywords)
        except ValueError:
            pass  # Some built-in methods have no signature to read.
        except TypeError:
            raise ConfigError(
                f"Capability {self.name}, function {getattr(hook, '__name__', hook)!r}: "
                f"an {kind} hook must be callable as hook({', '.join(takes)})."
            ) from None
        hooks.append(hook)
        self._note_source(hook)
        return hook

    def _note_source(self, function: Any) -> None:
        file = getattr(getattr(underlying(function), "__code__", None), "co_filename", None)
        if file is not None and file not in self._seen_files:
            self._seen_files.add(file)
            if Path(file).is_file():
                self.sources.append(Path(file).resolve())


def wants_protected(hook: Callable[..., Any]) -> bool:
    try:
        wanted = inspect.signature(hook).parameters["protected"]
    except (ValueError, KeyError):
        return False
    return wanted.kind is wanted.KEYWORD_ONLY and wanted.default is wanted.empty


def _names(include: Any) -> list[str]:
    names = list(include) if isinstance(include, Iterable) and not isinstance(include, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"include must be a list of names, not {include!r}.")
    return sorted(names) if isinstance(include, (set, frozenset)) else names


def _per_action(
    names: list[str], effects: Effects, options: Mapping[str, Options] | None
) -> dict[str, Options]:
    if effects is not None and not isinstance(effects, Mapping):
        effects = dict.fromkeys(names, effects)
    effects, options = effects or {}, options or {}
    refuse_unknown(effects, set(names), "effects names {}, which is not offered")
    refuse_unknown(options, set(names), "options names {}, which is not offered")
    stated: dict[str, Options] = {name: {"effect": effect} for name, effect in effects.items()}
    return {name: stated.get(name, {}) | options.get(name, {}) for name in names}


def _attribute(client: object, path: str) -> tuple[Any, str]:
    """The method, or else a boto3 client on the way to it, and the rest of the path."""
    found, steps, taken = client, path.split("."), []
    for at, step in enumerate(steps):
        if step and aws.is_client(found):
            return found, ".".join(steps[at:])
        if step.startswith("_"):
            raise ConfigError("it is private. Wrap it in a function of your own.")
        if not hasattr(found, step):
            public = [each for each in dir(found) if not each.startswith("_")]
            raise ConfigError(f"{type(found).__name__} has no {step!r}.{suggest(step, public)}")
        taken.append((found, step))
        found = getattr(found, step)
    if not callable(found):
        raise ConfigError(f"it is a value of type {type(found).__name__}, not a method.")
    return aws_methods.confined(found, taken), ""
