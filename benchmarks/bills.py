"""The four bills of flat tool calling: the menu, round trips, intermediate results and corrections.

    python benchmarks/bills.py

One task, the timeout audit, goes through the real agent loop, gate and sandbox in `json` and `code` mode.
The models are scripts that make the same mistake, a wrong path. So this measures the structure of each mode,
not any model's skill. Every character of every Chat Completions request body is counted.
"""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coderuntime import Agent, Capability, Limits, Policy, Runtime
from coderuntime.agent import Request, ScriptedModel, ToolCall
from coderuntime.agent.endpoint import chat
from coderuntime.agent.endpoint.wire import RequestOptions
from coderuntime.capabilities import Files

TASK = "Find every timeout under src, group the hits by file, and write them to reports/timeouts.md."
TOOLS = 12
SOURCE_FILES = 6
SNIPPET = """\
by_file = {}
for hit in caps.fs.search("timeout", glob="FOLDER/**/*.py"):
    by_file.setdefault(hit["path"], []).append(f"- {hit['line']}: {hit['text']}\\n")
assert by_file, caps.fs.list(".")
caps.fs.write("reports/timeouts.md", "".join(f"## {p}\\n" + "".join(ls) for p, ls in by_file.items()))
caps.fs.stat("reports/timeouts.md")"""
ANSWER = "The report is in reports/timeouts.md."


@dataclass(frozen=True)
class Bill:
    """Characters over all requests. `menu` is the system prompts and tools, and `prompt` one copy."""

    requests: int
    prompt: int
    menu: int
    messages: int
    total: int


def call(tool: str, **arguments: Any) -> ToolCall:
    return ToolCall(tool, json.dumps(arguments))


def report(hits: Sequence[dict[str, Any]]) -> str:
    by_file = defaultdict(list)
    for hit in hits:
        by_file[hit["path"]].append(f"- {hit['line']}: {hit['text']}\n")
    return "".join(f"## {path}\n{''.join(lines)}" for path, lines in by_file.items())


def leanest_json_script() -> list[Any]:
    """The fewest steps with flat tools: the mistake, a look round, the search, the write, the answer."""

    def write(request: Request) -> ToolCall:
        hits = json.loads(request.messages[-1].content)
        return call("fs_write", path="reports/timeouts.md", content=report(hits))

    search = [call("fs_search", pattern="timeout", glob=f"{folder}/**/*.py") for folder in ("source", "src")]
    return [search[0], call("fs_list", path="."), search[1], write, ANSWER]


def json_script() -> list[Any]:
    """The same, but it confirms that the report is there before it says so, as the code script does."""
    return [*leanest_json_script()[:-1], call("fs_stat", path="reports/timeouts.md"), ANSWER]


def code_script() -> list[Any]:
    return [*(call("run_python", code=SNIPPET.replace("FOLDER", f)) for f in ("source", "src")), ANSWER]


def discovering_script() -> list[Any]:
    """With a menu too long to show, the model first searches it."""

    def first_try(request: Request) -> ToolCall:
        assert "caps.fs.search(" in request.messages[-1].content, "help() did not find the action"
        return call("run_python", code=SNIPPET.replace("FOLDER", "source"))

    return [call("run_python", code='help(caps, "search files")'), first_try, *code_script()[1:]]


def other_actions(count: int) -> list[Capability]:
    """Actions that the task has no use for, 25 to a capability, as a few MCP servers would bring."""
    made: list[Capability] = []
    for n in range(count):
        if n % 25 == 0:
            made.append(Capability(f"tracker{n // 25 or ''}", "An issue tracker."))

        def find(query: str, limit: int = 20) -> list[str]:
            """Find the titles of the tickets that match a query."""
            return []

        made[-1].action(name=f"find_tickets_{n % 25}", effect="read")(find)
    return made


def measure(mode: str, script: Callable[[], list[Any]], matches: int = 18, actions: int = TOOLS) -> Bill:
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "work")
        (root / "src").mkdir(parents=True)
        hits = []
        for n in range(SOURCE_FILES):
            lines = [f"reply = session.get(url, timeout={s + 1})" for s in range(matches // SOURCE_FILES)]
            (root / f"src/client{n}.py").write_text("\n".join(lines) + "\n")
            hits += [{"path": f"src/client{n}.py", "line": at, "text": t} for at, t in enumerate(lines, 1)]
        files, model = Files(root), ScriptedModel(script())
        with Runtime(
            [files, *other_actions(actions - len(files.actions))],
            policy=Policy(allow=["fs.*", "tracker*.*"]),
            audit=Path(scratch, "logs"),
            # Flat tools can do the job only if the model sees every hit. Both modes get this limit.
            limits=Limits(observation_chars=1_000_000),
        ) as runtime:
            result = Agent(runtime, model, mode=mode).run(TASK)
        if not result.ok or (root / "reports/timeouts.md").read_text() != report(hits):
            sys.exit(f"The {mode} run did not write the right report: {result.error}")
    return bill(model.requests)


def bill(requests: Sequence[Request]) -> Bill:
    def size(value: Any) -> int:
        return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")))

    bodies = [
        chat.body(request, RequestOptions("scripted", "openai", True, None, None, None))
        for request in requests
    ]
    prompts = [size(body["messages"][0]) + size(body["tools"]) for body in bodies]
    messages = sum(size(body["messages"][1:]) for body in bodies)
    return Bill(len(bodies), prompts[0], sum(prompts), messages, sum(map(size, bodies)))


def bills() -> dict[str, Bill]:
    return {
        "json, 18 matches": measure("json", json_script),
        "json, 18 matches, not confirming": measure("json", leanest_json_script),
        "code, 18 matches": measure("code", code_script),
        "json, 1,800 matches": measure("json", json_script, matches=1800),
        "code, 1,800 matches": measure("code", code_script, matches=1800),
        "json, 500 actions": measure("json", json_script, actions=500),
        "code, 500 actions": measure("code", discovering_script, actions=500),
    }


def goals(found: dict[str, Bill]) -> list[tuple[str, float, float]]:
    """Each goal for code mode: its name, the figure, and the most that it may be."""
    code = found["code, 18 matches"]
    return [
        ("requests", code.requests, 3),
        ("characters, as a share of json mode's", code.total / found["json, 18 matches"].total, 1 / 3),
        ("characters for 1,800 matches over 18", found["code, 1,800 matches"].total / code.total, 1.1),
        ("prompt for 500 actions over 12", found["code, 500 actions"].prompt / code.prompt, 2),
    ]


def main() -> None:
    found = bills()
    print("Scripted models: this measures the structure of each mode, not a model's skill.\n")
    print(
        "| Run | Requests | One prompt | All prompts | Messages | All characters |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, b in found.items():
        print(f"| {name} | {b.requests} | {b.prompt:,} | {b.menu:,} | {b.messages:,} | {b.total:,} |")
    print("\n| Code mode | Measured | At most | |\n|---|--:|--:|---|")
    for name, figure, most in goals(found):
        print(f"| {name} | {figure:.3g} | {most:.3g} | {'met' if figure <= most else 'MISSED'} |")
    sys.exit(any(figure > most for _, figure, most in goals(found)))


if __name__ == "__main__":
    main()
