"""Run ordinary Python through smolagents' own executor and through ours, and print counts and timings.

Usage: python benchmarks/smolagents_cases.py FOLDER [--rounds 3] [--failures]

FOLDER holds `*.jsonl` files of cases (`id`, `cells`, `expect`, `stdout`), and perhaps HumanEval.jsonl.gz.
smolagents' executor runs them in this process, unconfined, so use only cases that you trust.
"""

import argparse
import builtins
import contextlib
import gzip
import io
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from harness import duration, machine, print_table
from smolagents import FinalAnswerTool
from smolagents.local_python_executor import BASE_PYTHON_TOOLS, LocalPythonExecutor

from coderuntime import Policy, Runtime
from coderuntime.adapters.smolagents import Executor

Case = dict[str, Any]
Make = Callable[[], Any]
OURS = "coderuntime"


def read_sets(folder: Path) -> Iterator[tuple[str, list[Case]]]:
    for path in sorted(folder.glob("*.jsonl")):
        yield path.stem, [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    if (path := folder / "HumanEval.jsonl.gz").exists():
        yield (
            "HumanEval",
            [as_case(json.loads(line)) for line in gzip.decompress(path.read_bytes()).splitlines()],
        )


def as_case(task: dict[str, str]) -> Case:
    cells = [task["prompt"] + task["canonical_solution"], task["test"], f"check({task['entry_point']})\nTrue"]
    return {"id": task["task_id"], "cells": cells, "expect": "True"}


def executors(runtime: Runtime) -> dict[str, Make]:
    missing = {
        name: value
        for name, value in vars(builtins).items()
        if callable(value) and not name.startswith("_") and name not in BASE_PYTHON_TOOLS
    }
    return {
        OURS: lambda: Executor(runtime=runtime),
        "smolagents, all imports": lambda: LocalPythonExecutor(["*"]),
        "smolagents, all imports and builtins": lambda: LocalPythonExecutor(
            ["*"], additional_functions=missing
        ),
    }


def attempt(make: Make, case: Case) -> tuple[str | None, float]:
    """What went wrong, if anything, and the seconds from making the executor to cleaning it up."""
    began, executor, printed = time.perf_counter(), make(), ""
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            executor.send_tools({"final_answer": FinalAnswerTool()})
            for cell in case["cells"]:
                output = executor(cell)
                printed += output.logs
        problem = None
        if repr(output.output) != case["expect"]:
            problem = f"wrong: the value is {output.output!r}"
        elif printed != case.get("stdout", printed):
            problem = f"wrong: it printed {printed!r}"
    except (Exception, SystemExit) as error:
        problem = f"error: {error}"
    finally:
        getattr(executor, "cleanup", lambda: None)()
    return problem, time.perf_counter() - began


def measure(name: str, cases: list[Case], makers: dict[str, Make], options: Any) -> Iterator[list[str]]:
    problems: dict[str, list[str | None]] = {who: [] for who in makers}
    seconds: dict[str, list[float]] = {who: [] for who in makers}
    for case in cases:  # In turns, so that all see the same machine.
        rounds = [{who: attempt(make, case) for who, make in makers.items()}]
        for who, (problem, _) in rounds[0].items():
            problems[who].append(problem)
        if not any(problem for problem, _ in rounds[0].values()):  # Only what all get right is timed.
            while len(rounds) < options.rounds:
                rounds.append({who: attempt(make, case) for who, make in makers.items()})
            for who in makers:
                seconds[who].append(statistics.median(each[who][1] for each in rounds))
    shared = seconds[OURS]
    for who, found in problems.items():
        failed = [(case["id"], problem) for case, problem in zip(cases, found, strict=True) if problem]
        wrong = sum(problem.startswith("wrong") for _, problem in failed)
        counts = [f"{len(cases) - len(failed)} of {len(cases)}", str(len(failed) - wrong), str(wrong)]
        times = ["", "", ""]
        if shared:
            ratio = sum(seconds[who]) / sum(seconds[OURS])
            times = [duration(statistics.median(seconds[who])), duration(sum(seconds[who])), f"{ratio:.2f}"]
        yield [name, who, *counts, str(len(shared)), *times]
        for id, problem in failed if options.failures else ():
            print(f"    {id}: {problem!r:.200}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=3, help="timings of each case; the median counts")
    parser.add_argument("--failures", action="store_true", help="list each case that fails")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    if not (sets := list(read_sets(options.folder))):
        parser.error(f"{options.folder} holds no *.jsonl and no HumanEval.jsonl.gz.")
    print(f"smolagents {version('smolagents')}; {machine()}\n")
    head = ["Cases", "Executor", "Right", "Error", "Wrong", "Timed", "Median", "Total", "Total / ours"]
    with (
        tempfile.TemporaryDirectory() as scratch,
        contextlib.chdir(scratch),
        Runtime(policy=Policy(), audit=Path(scratch, "logs")) as runtime,
    ):
        makers = executors(runtime)
        print_table(head, (row for name, cases in sets for row in measure(name, cases, makers, options)))


if __name__ == "__main__":
    main()
