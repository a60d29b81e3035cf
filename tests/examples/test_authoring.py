import os
import re
import runpy
import shlex
import subprocess
import sys
from doctest import ELLIPSIS, OutputChecker
from pathlib import Path

import pytest

from coderuntime import Hook, Policy

ROOT = Path(__file__).parents[2]
PAGE = "".join((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("authoring.md", "sdks.md"))
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```$", PAGE, re.M | re.S)
FILES = {found[1]: text for _, text in BLOCKS if (found := re.match(r"# (\w+\.py)\n", text))}
PROGRAMS = [
    (text, BLOCKS[at + 1][1] if BLOCKS[at + 1][0] == "text" else "")
    for at, (language, text) in enumerate(BLOCKS)
    if language == "python" and text not in FILES.values() and "boto3" not in text  # See test_aws.py.
]
COMMANDS = [
    step.split("\n", 1) for language, text in BLOCKS if language == "console" for step in text.split("$ ")[1:]
]


def assert_prints(expected, printed):
    assert OutputChecker().check_output(expected.strip(), printed.strip(), ELLIPSIS), printed


@pytest.mark.parametrize(("command", "expected"), COMMANDS, ids=range(len(COMMANDS)))
def test_the_tutorials_commands_print_what_the_page_shows(tmp_path, command, expected):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    program, *words = shlex.split(command)
    start = {"python": [sys.executable], "coderuntime": [sys.executable, "-m", "coderuntime"]}[program]
    done = subprocess.run(
        [*start, *words], cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True,
        env={**os.environ, "NO_COLOR": "1"},
    )  # fmt: skip
    assert_prints(expected, done.stdout)


@pytest.mark.parametrize(("program", "expected"), PROGRAMS, ids=range(len(PROGRAMS)))
@pytest.mark.filterwarnings("error:The rule")
def test_the_references_programs_print_what_the_page_shows(tmp_path, capsys, program, expected):
    (tmp_path / "program.py").write_text(program)
    runpy.run_path(str(tmp_path / "program.py"))
    assert_prints(expected, capsys.readouterr().out)


@pytest.mark.filterwarnings("error:The rule")
def test_the_author_example_keeps_a_snippet_away_from_one_teams_tickets(capsys):
    example = runpy.run_path(str(ROOT / "examples" / "author.py"))
    example["main"]()
    assert_prints(
        "...[1, 2]...closed...PermissionDenied...billing/3...must be int...", capsys.readouterr().out
    )
    assert [ticket.status for ticket in example["QUEUE"].values()] == ["open", "closed", "open"]


@pytest.fixture
def refunds():
    return runpy.run_path(str(ROOT / "examples" / "refund_hook.py"))


def test_the_refund_hook_asks_only_once_the_total_is_over_100(refunds, capsys):
    refunds["main"]()
    assert re.findall("Asked.*", capsys.readouterr().out) == [
        "Asked about A-3: This session's refunds would total 105."
    ]
    assert refunds["paid"] == [("A-1", 60), ("A-2", 40)]


def test_neither_concurrent_nor_negative_refunds_get_past_the_hook(refunds, make_runtime):
    runtime = make_runtime(
        [refunds["shop"]], policy=Policy(allow=["shop.*"]), hooks=[Hook(before=refunds["ask_over_limit"])]
    )
    result = runtime.run("caps.shop.refund.map([('A', -500)] + [('A', 30)] * 10, return_exceptions=True); 0")
    assert [call.status for call in result.calls].count("denied") == 7
    assert refunds["paid"] == [("A", 30)] * 3
