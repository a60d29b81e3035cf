"""Which of a server's tools become actions, and with what options."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from coderuntime import Capability, ConfigError


class Offer:
    """The user's choices, applied to each list that the server gives."""

    def __init__(self, name: str, include: Any, effects: Any, options: Any, resource: Any) -> None:
        self._name, self._include, self._effects, self._options = name, include, effects, options or {}
        self._resource = [resource] if isinstance(resource, str) else resource or []
        if not isinstance(self._resource, list | tuple) or not all(type(x) is str for x in self._resource):
            raise ConfigError("resource must be the name of an argument, or a list of names.")
        self._owners: dict[str, str] = {}  # The tool that each Python name first stood for.
        self._resources: dict[str, set[str]] = {}  # The resource arguments that each tool has had.

    def check(self, listed: Mapping[str, Any], handler: Callable[..., Any]) -> None:
        """At the start, what the user named must be there, and work."""
        chosen = {*self._options, *(self._effects if isinstance(self._effects, Mapping) else ())}
        include = sorted(chosen) if self._include is None else self._include
        tools, options = list(listed.values()), self._options
        Capability.from_tools(
            self._name, tools, handler, include=include, effects=self._effects, options=options
        )
        arguments = (
            {name for tool in tools for name in self._arguments(tool, handler)} if self._resource else ()
        )
        if unused := [name for name in self._resource if name not in arguments]:
            raise ConfigError(f"MCP server {self._name}: resource names {unused[0]!r}, which no tool takes.")

    def actions(
        self, listed: Mapping[str, Any], handler: Callable[..., Any], taken: Collection[str]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        """The actions by their Python names, and the reason for each tool that is left out."""
        actions, skipped = {}, {}
        wanted = [name for name in listed if self._include is None or name in self._include]
        for name in sorted(wanted, key=lambda x: (x not in self._options, not x.isidentifier(), x)):
            try:
                short, action = self._action(listed[name], handler)
                # Otherwise a new `get_sum` would inherit the rules that were written for `get-sum`.
                if short in taken or self._owners.setdefault(short, name) != name:
                    raise ConfigError(
                        f"caps.{self._name}.{short} is taken. "
                        f'Give the tool {name!r} another name with options={{"{name}": {{"name": ...}}}}.'
                    )
                actions[short] = action
            except ConfigError as error:
                skipped[name] = str(error)
        return actions, skipped

    def _action(self, tool: Any, handler: Callable[..., Any]) -> tuple[str, Any]:
        options: Any = dict(self._options.get(tool.name, {}))
        if self._resource and "resource" not in options:
            arguments = self._arguments(tool, handler)
            if names := [name for name in self._resource if name in arguments]:
                options["resource"] = names[0] if len(names) == 1 else _all_of(names)
            self._keep_resources(tool.name, names)
        effect = self._effects.get(tool.name) if isinstance(self._effects, Mapping) else self._effects
        made = Capability.from_tools(
            self._name, [tool], handler, effects=effect, options={tool.name: options}
        )
        return next(iter(made.actions.items()))

    def _keep_resources(self, tool: str, names: list[str]) -> None:
        """Under another name, the argument would get past every rule on it."""
        had = self._resources.setdefault(tool, set())
        if lost := had.difference(names):
            raise ConfigError(
                f"The tool {tool!r} of caps.{self._name} no longer takes {min(lost)!r}, which rules match. "
                "Check that resource names its arguments as they are now, and start again."
            )
        had.update(names)

    def _arguments(self, tool: Any, handler: Callable[..., Any]) -> Collection[str]:
        try:
            (action,) = Capability.from_tools(self._name, [tool], handler).actions.values()
        except ConfigError:
            return ()  # Reported when the tool is offered.
        return action.parameters


def _all_of(names: list[str]) -> Callable[..., list[Any]]:
    def resources(**args: Any) -> list[Any]:
        given = [args[name] for name in names if args.get(name) is not None]
        values = [each for value in given for each in (value if isinstance(value, list) else [value])]
        return [str(each) if type(each) in (int, float) else each for each in values]

    return resources
