"""Compare the agent's modes on success, requests and tokens, at any endpoint.

    python benchmarks/tasks/run.py --base-url http://127.0.0.1:8080/v1 --model NAME

The model never sees a checker's verdict. A task is passed if the agent finished, the checker agrees, and at
least one call succeeded, since an answer given without looking is a guess.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from catalog import TASKS, Outcome, Task
from world import make_shop, populate

from coderuntime import Agent, CodeRuntimeError, Limits, Policy, Runtime
from coderuntime.agent import Endpoint, Model
from coderuntime.capabilities import Files

MODES: dict[str, dict[str, Any]] = {
    "code": {"mode": "code"},
    "fenced": {"mode": "code", "fenced": True},
    "json": {"mode": "json"},
    "tags": {"mode": "tags"},
}


def attempt(
    task: Task,
    mode: str,
    model: Model,
    audit: Path | None = None,
    max_steps: int = 12,
    observation_chars: int = 8000,
) -> dict[str, Any]:
    """One task in a fresh world."""
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "work")
        populate(root)
        refunds: list[int] = []
        with Runtime(
            [Files(root), make_shop(refunds)],
            policy=Policy(allow=task.allow),
            audit=audit or Path(scratch, "logs"),
            limits=Limits(observation_chars=observation_chars),
        ) as runtime:
            started = time.monotonic()
            agent = Agent(runtime, model, max_steps=max_steps, **MODES[mode])
            events = list(agent.stream(task.text, labels={"task": task.name, "mode": mode}))
        result = events[-1].result
        assert result is not None
        calls = sum(
            event.kind == "call.end" and event.call is not None and event.call.status == "ok"
            for event in events
        )
        right = task.passes(Outcome(result.answer or "", root, refunds))
    row = {"task": task.name, "mode": mode, "passed": result.ok and right and calls > 0, "right": right}
    return row | {"calls": calls, "seconds": round(time.monotonic() - started, 1)} | result.to_data()


def table(rows: list[dict[str, Any]]) -> str:
    lines = [
        "| Mode | Passed | Requests | Tokens in | Tokens out | Stop reasons |",
        "|---|--:|--:|--:|--:|---|",
    ]
    for mode in dict.fromkeys(row["mode"] for row in rows):
        own = [row for row in rows if row["mode"] == mode]
        used = [
            sum(row["usage"][key] for row in own) for key in ("requests", "input_tokens", "output_tokens")
        ]
        about = "~" * any(row["usage"]["estimated"] for row in own)
        stops = ", ".join(f"{n} {why}" for why, n in Counter(row["stop_reason"] for row in own).most_common())
        passed = f"{sum(row['passed'] for row in own)} of {len(own)}"
        lines.append(f"| {mode} | {passed} | {used[0]} | {about}{used[1]:,} | {about}{used[2]:,} | {stops} |")
    return "\n".join(lines)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--protocol", default="chat")
    parser.add_argument("--dialect")
    parser.add_argument("--effort")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--max-steps", type=int, default=12)
    parser.add_argument("--observation-chars", type=int, default=8000)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["code", "json", "tags"])
    parser.add_argument("--tasks", nargs="+", choices=[task.name for task in TASKS], metavar="NAME")
    parser.add_argument("--audit", type=Path, help="keep the logs in this folder")
    parser.add_argument("--output", type=Path, help="append a JSON line for each attempt")
    return parser.parse_args()


def main() -> None:
    options = arguments()
    settings = {
        key: getattr(options, key) for key in ("protocol", "dialect", "effort", "max_tokens", "temperature")
    }
    model = Endpoint(options.base_url, options.model, **settings)
    rows: list[dict[str, Any]] = []
    for mode in options.modes:
        for task in TASKS:
            if options.tasks and task.name not in options.tasks:
                continue
            row = attempt(task, mode, model, options.audit, options.max_steps, options.observation_chars)
            if not rows and not row["steps"]:
                sys.exit(row["error"])  # An endpoint that never answered has no score.
            rows.append(row)
            verdict = "pass" if row["passed"] else "FAIL"
            print(
                f"{verdict} {mode:<7}{task.name:<16}{row['stop_reason']:<12}{row['seconds']} s",
                file=sys.stderr,
            )
            if options.output:
                with options.output.open("a") as file:
                    print(json.dumps(row), file=file)
    print(table(rows))


if __name__ == "__main__":
    try:
        main()
    except CodeRuntimeError as error:
        sys.exit(str(error))
