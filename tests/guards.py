"""Switch off each guard in turn, in a copy of the tree, and confirm that a test fails.

Usage: python tests/guards.py [WORD ...]    (only the guards whose names hold a WORD)

It fails if no test notices a guard, or if a guard's text is not in the source exactly once. A guard whose
tests are skipped here, as without Ray or Chromium, is reported as not tried. guard_list.py has the guards.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil
from guard_list import GUARDS

ROOT = Path(__file__).parents[1]
AS_INSTALLED = {"coderuntime": "coderuntime", "capabilities": "coderuntime/capabilities", "tests": "tests"}
SECONDS_A_TEST = 30  # Without a guard on time, a test may never end.
UNSET = ("CODERUNTIME_STRESS", "CODERUNTIME_NO_SKIPS", "CI", "PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE")
PR_SET_CHILD_SUBREAPER = 36


class Switch(NamedTuple):
    """A file as it is without one guard, and the pytest ids of the tests that should notice."""

    file: Path
    source: str
    tests: list[str]


class Outcome(NamedTuple):
    test: str
    status: str
    why: str


def locate(tree: Path, guards: dict) -> dict[str, Switch]:
    """Exits, naming every guard that no longer fits the tree."""
    paths = [*tree.glob("coderuntime/**/*.py"), *tree.glob("coderuntime/service/assets/*.js")]
    sources = {path.relative_to(tree): path.read_text() for path in paths}
    homes: dict[str, list[Path]] = {}
    for path in tree.glob("tests/**/test_*.py"):
        for name in re.findall(r"^def (test_\w+)", path.read_text(), re.M):
            homes.setdefault(name, []).append(path.relative_to(tree))
    switches, stale = {}, []
    for name, (where, text, instead, *tests) in guards.items():
        nearby = [path for path in sources if path.is_relative_to(Path("coderuntime", where))]
        places = [path for path in nearby for _ in range(sources[path].count(text))]
        files = [homes.get(test.partition("[")[0], []) for test in tests]
        if len(places) != 1:
            stale.append(f"{name}: {text!r} is in {where} {len(places)} times, not once.")
        elif lost := [test for test, found in zip(tests, files, strict=True) if len(found) != 1]:
            stale.append(f"{name}: there is not exactly one test named {', '.join(lost)}.")
        else:
            ids = [f"{found[0]}::{test}" for test, found in zip(tests, files, strict=True)]
            switches[name] = Switch(places[0], sources[places[0]].replace(text, instead), ids)
    if stale:
        sys.exit("\n".join([*stale, "Bring tests/guard_list.py up to date."]))
    return switches


def run_tests(tree: Path, tests: list[str]) -> list[Outcome]:
    """Up to the first failure."""
    env = {**os.environ, **dict.fromkeys(UNSET, ""), "PYTHONPATH": str(tree)}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # Loading the others takes longer than most of these tests.
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "output"), "w+") as output:
        report = Path(scratch, "report.xml")
        options = ["-xq", "-p", "pytest_timeout", f"--timeout={SECONDS_A_TEST}", f"--junitxml={report}"]
        argv = [sys.executable, "-m", "pytest", *options, f"--basetemp={scratch}/tmp", *tests]
        subprocess.run(argv, cwd=tree, env=env, stdout=output, stderr=output)  # A stray holds a pipe open.
        end_strays()
        cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
        output.seek(0)
        return [outcome_of(case) for case in cases] or [Outcome("pytest", "error", output.read().strip())]


def outcome_of(case: ElementTree.Element) -> Outcome:
    for status in ("failure", "error", "skipped"):
        if (found := case.find(status)) is not None:
            why = (status == "skipped" and found.text) or found.get("message", "")
            why = re.sub(r".*Skipped: |.*\.py:\d+: ", "", why.partition("\n")[0])
            return Outcome(case.get("name", ""), status, why)
    return Outcome(case.get("name", ""), "passed", "")


def adopt_strays() -> None:
    """Without its guard, a process may outlive the test that started it. It then becomes our child."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def end_strays() -> None:
    strays = psutil.Process().children(recursive=True)
    for stray in strays:
        with suppress(psutil.NoSuchProcess):
            stray.kill()
    psutil.wait_procs(strays, timeout=5)


def run_without(tree: Path, switch: Switch) -> list[Outcome]:
    try:
        if switch.file.suffix == ".py":
            compile(switch.source, switch.file, "exec")  # A test would import it, and so seem to notice.
    except SyntaxError as error:
        return [Outcome("the switch", "error", str(error))]
    with tempfile.TemporaryDirectory(dir=tree.parent) as scratch:
        copy = shutil.copytree(tree, Path(scratch, "tree"), copy_function=os.link)
        (copy / switch.file).unlink()  # It is a hard link, and other copies share the original.
        (copy / switch.file).write_text(switch.source)
        return run_tests(copy, switch.tests)


def verdict(outcomes: list[Outcome]) -> tuple[str, str]:
    """Only a test's own failure counts. A misspelt name, or an error in a fixture, is the switch's."""
    for test, status, why in outcomes:
        if status in ("failure", "error"):
            broken = status == "error" or why.startswith("NameError")
            return "BROKEN" if broken else "noticed", f"{test}: {why[:100]}"
    if any(each.status == "passed" for each in outcomes):
        return "UNNOTICED", "no test failed"
    return "not tried", outcomes[0].why


def check(guards: dict, words: list[str]) -> int:
    lanes = min(len(os.sched_getaffinity(0)), 4)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(lanes, None, adopt_strays) as pool:
        tree = Path(scratch, "tree")
        for source, target in AS_INSTALLED.items():
            shutil.copytree(ROOT / source, tree / target, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", tree)
        found = locate(tree, guards).items()
        chosen = {name: switch for name, switch in found if not words or any(w in name for w in words)}
        if not chosen:
            sys.exit(f"No guard's name holds {' or '.join(words)}.")
        tests = sorted({test for switch in chosen.values() for test in switch.tests})
        files = sorted({test.partition("::")[0] for test in tests})
        shares = [[test for test in tests if test.startswith(f"{file}::")] for file in files]
        for outcomes in pool.map(run_tests, [tree] * len(shares), shares):
            for test, status, why in outcomes:
                if status in ("failure", "error"):
                    pool.shutdown(cancel_futures=True)
                    sys.exit(f"{test} fails with every guard on, so its failure would show nothing: {why}")
        counts: Counter[str] = Counter()
        trials = pool.map(run_without, [tree] * len(chosen), chosen.values())
        for name, (word, detail) in zip(chosen, map(verdict, trials), strict=True):
            counts[word] += 1
            print(f"{word:9}  {name}: {detail}", flush=True)
    print(", ".join(f"{count} {word}" for word, count in counts.items()))
    return 0 if counts.keys() <= {"noticed", "not tried"} else 1


if __name__ == "__main__":
    sys.exit(check(GUARDS, sys.argv[1:]))
