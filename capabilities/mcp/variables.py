"""The `${...}` that editors fill in."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from coderuntime import ConfigError

SECRET_NAME = re.compile("auth|cookie|credential|key|passw|secret|token", re.IGNORECASE)
# A shell's own forms, such as `${x%.*}` and `${x:1}`, are left for the shell.
_VARIABLE = re.compile(
    r"\$\{(?:(?:env:)?(?P<name>\w+|/)(?::-(?P<default>(?:\$\{[^{}]*\}|[^}])*+))?"
    r"|(?P<kind>input(?=:)|[a-zA-Z]+(?=:[a-zA-Z_./~])):(?P<rest>[^}]*))\}"
)


class Variables:
    """`declared` is the file's own list of inputs. `secrets` collects the credentials that were filled in."""

    def __init__(self, workspace: Path, declared: Any, given: Mapping[str, str]) -> None:
        listed = declared if isinstance(declared, list) else []
        self._declared = {str(each.get("id")): each for each in listed if isinstance(each, Mapping)}
        self._given = given
        self.secrets: list[str] = []
        self._known = {
            **dict.fromkeys(["workspaceFolder", "workspaceRoot"], str(workspace)),
            **dict.fromkeys(["pathSeparator", "/"], os.sep),
            "workspaceFolderBasename": workspace.name,
            "userHome": os.path.expanduser("~"),
        }

    def filled(self, value: Any) -> Any:
        """Numbers and booleans become text, as arguments and variables must be."""
        if isinstance(value, Mapping):
            return {key: self.filled(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.filled(item) for item in value]
        if isinstance(value, int | float):
            return json.dumps(value)
        return _VARIABLE.sub(self._value, value) if isinstance(value, str) else value

    def _value(self, found: re.Match[str]) -> str:
        name, default = found["name"], found["default"]
        if found["kind"] == "input":
            return self._input(found["rest"])
        if name is None:
            raise ConfigError(f"only an editor can fill in {found[0]}. Write its value, or ${{env:NAME}}.")
        if name in self._known:
            return self._known[name]
        if default is not None and not os.environ.get(name):
            return str(self.filled(default))
        if name not in os.environ:
            raise ConfigError(f"{found[0]} needs the environment variable {name}. Set it, or write a value.")
        self.secrets += [os.environ[name]] if SECRET_NAME.search(name) else []
        return os.environ[name]

    def _input(self, id: str) -> str:
        declared, variable = self._declared.get(id, {}), "CODERUNTIME_INPUT_" + re.sub(r"\W", "_", id).upper()
        value = self._given.get(id, os.environ.get(variable, declared.get("default")))
        if not isinstance(value, str):
            raise ConfigError(
                f"an editor would ask you for ${{input:{id}}}. Set the environment variable {variable}, "
                f"or give from_config inputs={{{id!r}: ...}}."
            )
        self.secrets += [value] if declared.get("password") or SECRET_NAME.search(id) else []
        return value
