"""The flags that choose a model and bound an agent, for `agent`, `resume` and `serve`."""

import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coderuntime.cli.flags import as_argv
from coderuntime.cli.logs import log_named
from coderuntime.cli.options import Command, Flag, with_flags
from coderuntime.config import Settings
from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.folder import FolderStore

if TYPE_CHECKING:
    from coderuntime.agent import Agent, Model
    from coderuntime.api.runtime import Runtime

_MODEL, _AGENT = "Model", "Agent"
# The key under [model], or the field of ModelFlags, and its flag.
_FLAGS: dict[str, Flag] = {
    "base_url": ("--base-url", str, "URL", _MODEL, "The endpoint, as in http://127.0.0.1:8080/v1."),
    "name": ("--model", str, "NAME", _MODEL, "The model's name at the endpoint."),
    "protocol": ("--protocol", str, "NAME", _MODEL, "chat (the default), responses or messages."),
    "dialect": ("--dialect", str, "NAME", _MODEL, "For chat: openai, deepseek, vllm, ollama or llama.cpp."),
    "effort": ("--effort", str, "LEVEL", _MODEL, "One of none, minimal, low, medium, high, xhigh, max."),
    "max_tokens": ("--max-tokens", int, "N", _MODEL, "The longest reply."),
    "temperature": ("--temperature", float, "N", _MODEL, "The sampling temperature."),
    "stream": ("--stream/--no-stream", bool, None, _MODEL, "Stream replies, which is the default."),
    "timeout": ("--timeout", float, "N", _MODEL, "Seconds without output before a request fails."),
    "retries": ("--retries", int, "N", _MODEL, "Further attempts after a failure that may pass."),
    "key_env": ("--api-key-env", str, "NAME", _MODEL, "The variable with the key, if not the usual one."),
    "key_file": ("--api-key-file", Path, "FILE", _MODEL, "Read the key from this file for each request."),
    "proxy": ("--proxy", str, "URL", _MODEL, "An HTTP proxy, if not that of HTTPS_PROXY."),
    "debug": ("--debug", bool, None, _MODEL, "Save the raw exchange in the folder of the logs."),
    "recorded": ("--recorded", Path, "LOG", _MODEL, "Let the replies in this log stand in as the model."),
    "mode": ("--mode", str, "code|json|tags", _AGENT, "How the model acts. The default is code."),
    "fenced": ("--fenced/--no-fenced", bool, None, _AGENT, "Take code from fences, and offer no tool."),
    "force_tool": ("--force-tool", bool, None, _AGENT, "Require a call to run_python in every reply."),
    "instructions": ("--instructions", str, "TEXT", _AGENT, "Add this to the system prompt."),
    "verify": ("--verify", list[str], "COMMAND", _AGENT, "Done only once this exits 0, confined in --root."),
    "max_steps": ("--max-steps", int, "N", _AGENT, "The most replies for a task. The default is 30."),
    "token_budget": ("--token-budget", int, "N", _AGENT, "The most tokens for a task and its sub-agents."),
    "max_seconds": ("--max-seconds", float, "N", _AGENT, "The longest that a task may take."),
    "context_tokens": ("--context-tokens", int, "N", _AGENT, "The model's window, to compact in time."),
    "max_depth": ("--max-depth", int, "N", _AGENT, "How deep sub-agents may nest. The default is 2."),
}  # fmt: skip
_AGENT_KEYS = [key for key, flag in _FLAGS.items() if flag[3] == _AGENT]


@dataclass(frozen=True, slots=True)
class ModelFlags:
    """The flags that are no part of the configuration. `debug` is the file for the raw exchange."""

    verify: tuple[str, ...] = ()
    debug: Path | None = None
    recorded: Path | None = None


def model_flags(command: Command) -> Command:
    """Give a command these flags in place of its parameter `model: ModelFlags`. Goes under runtime_flags."""
    return with_flags(command, "model", _FLAGS, _settle)


def _settle(given: dict[str, Any], values: dict[str, Any]) -> None:
    settings = values["settings"]
    argv = (*settings.argv, *as_argv({_FLAGS[key][0]: value for key, value in given.items()}))
    debug = settings.audit_folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.debug"
    if given.get("debug"):
        if settings.audit_values == "encrypted":
            raise ConfigError("--debug would save the model's words in clear. Leave it out, or the secret.")
        FolderStore(settings.audit_folder).make()
    verify, recorded = tuple(given.pop("verify", ())), given.pop("recorded", None)
    values["model"] = ModelFlags(verify, debug if given.pop("debug", False) else None, recorded)
    values["settings"] = replace(settings, argv=argv).with_model(**given)


def has_model(settings: Settings, model: ModelFlags) -> bool:
    """Whether the user chose a model, if only in part."""
    return bool(model.recorded or settings.model.keys() & {"name", "base_url"})


def make_model(settings: Settings, model: ModelFlags) -> "Model":
    from coderuntime.agent import Endpoint, RecordedModel

    if model.recorded:
        return RecordedModel(log_named(str(model.recorded), settings))
    options = {key: value for key, value in settings.model.items() if key not in _AGENT_KEYS}
    if missing := [key for key in ("base_url", "name") if not options.get(key)]:
        flags = " and ".join(f"{_FLAGS[key][0]} {_FLAGS[key][2]}" for key in missing)
        raise ConfigError(f"Choose a model: give {flags}, or set {' and '.join(missing)} under [model].")
    return Endpoint(options.pop("base_url"), options.pop("name"), debug=model.debug, **options)


def make_agent(runtime: "Runtime", settings: Settings, model: ModelFlags, **overrides: Any) -> "Agent":
    """`overrides` are Agent's own options, and win."""
    from coderuntime.agent import Agent, command_check

    options = {key: value for key, value in settings.model.items() if key in _AGENT_KEYS}
    options["verify"] = {command: command_check(runtime, command) for command in model.verify}
    return Agent(runtime, make_model(settings, model), **options | overrides)
