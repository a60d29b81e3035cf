"""The search for certain mistakes: its false alarms and its catches on public programs, and its cost.

Usage: python benchmarks/mistakes.py [CASES]

CASES is a folder with HumanEval.jsonl.gz, BigCodeBench.jsonl.gz and language.jsonl. With it the programs are
tried, and a false alarm makes the exit status 1. Without it the cost is measured.
"""

import ast
import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness import COLUMNS, cells, compare, machine, print_table, timed

from coderuntime import Capability, Policy, Result, Runtime
from coderuntime.capabilities import Files
from coderuntime.worker.source import unwrap

IMPORTS = "pandas matplotlib scipy sklearn seaborn statsmodels sympy PIL bs4 lxml yaml openpyxl docx dateutil"
RUN_TESTS = "unittest.defaultTestLoader.loadTestsFromTestCase(TestCases).run(unittest.TestResult())"
JOB = """
rows = [{"id": n, "total": n * 2.5} for n in range(20)]
late = sorted((row for row in rows if row["total"] > 10), key=lambda row: row["id"])
caps.probe.act()
for row in late[:2]:
    print(f"{row['id']}: {row['total']:.2f}")
summary = {"late": len(late), "sum": sum(row["total"] for row in late)}
summary["late"]
"""
probe = Capability("probe")


@probe.action
def act(end: bool = False) -> None:
    """An effect. With `end` it fails, which spares running a program whose search is over."""
    if end:
        raise ValueError


def programs(folder: Path) -> Iterator[tuple[str, list[str]]]:
    for line in (folder / "language.jsonl").read_bytes().splitlines():
        yield "ordinary Python", json.loads(line)["cells"]
    for line in gzip.decompress((folder / "HumanEval.jsonl.gz").read_bytes()).splitlines():
        task = json.loads(line)
        yield "HumanEval", ["{prompt}{canonical_solution}\n{test}\ncheck({entry_point})".format(**task)]
    for line in gzip.decompress((folder / "BigCodeBench.jsonl.gz").read_bytes()).splitlines():
        code = "{complete_prompt}{canonical_solution}\n{test}".format(**json.loads(line))
        yield "BigCodeBench", [f"{code}\nimport unittest\n{RUN_TESTS}"]


def behind_a_call(code: str) -> str:
    lines = unwrap(code).split("\n")
    futures = (
        each for each in ast.parse("\n".join(lines)).body if getattr(each, "module", "") == "__future__"
    )
    lines.insert(max((each.end_lineno or 0 for each in futures), default=0), "caps.probe.act(end=True)")
    return "\n".join(lines)


def was_stopped(result: Result) -> bool:
    if result.error is None or result.error.kind == "syntax":
        raise SystemExit(f"The call in front did not end the run: {result.observation}")
    return not result.calls


def try_programs(folder: Path, scratch: Path) -> int:
    counts: dict[str, list[int]] = {}
    options = {"policy": Policy(allow=["*"]), "imports": IMPORTS.split(), "audit": scratch / "logs"}
    (work := scratch / "work").mkdir()
    with Runtime([probe, Files(work)], **options) as runtime:
        for source, runs in programs(folder):
            tally = counts.setdefault(source, [0, 0, 0, 0])
            with runtime.session() as session:
                for at, code in enumerate(runs, 1):
                    alarm = was_stopped(result := session.run(behind_a_call(code)))
                    caught = was_stopped(session.run(f"{behind_a_call(code)}\nprint(a_typo)"))
                    is_false = alarm and session.run(code).ok
                    tally[:] = map(
                        sum, zip(tally, (1, alarm and not is_false, is_false, caught), strict=True)
                    )
                    if alarm:
                        print(f"{source}: {result.observation}")
                    elif at < len(runs):
                        session.run(code)
    columns = [
        "Programs",
        "Snippets",
        "Stopped, and do fail",
        "False alarms",
        "Stopped with a typo added at the end",
    ]
    print_table(columns, [[source, *map(str, tally)] for source, tally in counts.items()])
    return int(any(tally[2] for tally in counts.values()))


def measure(scratch: Path) -> None:
    """Beside the same snippet in a session whose `__name__` is changed, which switches the search off."""
    rows = []
    with Runtime([probe], policy=Policy(allow=["*"]), audit=scratch) as runtime:
        for name, code, value in (
            ("one call with effects", "caps.probe.act()", None),
            ("a short job", JOB, 15),
        ):
            with runtime.session() as searched, runtime.session() as plain:
                plain.run("__name__ = 0")
                sides = [
                    timed(lambda s=s, code=code: s.run(code).value, value, times=200)
                    for s in (searched, plain)
                ]
                rows.append(cells(compare(name, "no search", *sides, 1.1, 15)))
    print(machine())
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(try_programs(Path(sys.argv[1]), Path(folder)) if sys.argv[1:] else measure(Path(folder)))
