import importlib
import sys
from pathlib import Path

import pytest
from agent.scripts import code, fence

from coderuntime import Policy
from coderuntime.agent import Agent, ScriptedModel
from coderuntime.capabilities import Files


@pytest.fixture
def tasks(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks/tasks")
    names = ("run", "catalog", "world")
    yield [importlib.import_module(name) for name in names]
    for name in names:
        del sys.modules[name]


def test_each_checker_passes_its_solution_and_fails_an_empty_claim(tasks, make_runtime, tmp_path):
    _, catalog, world = tasks
    runtime = make_runtime(policy=Policy(allow=["*"]))
    assert len(catalog.TASKS) == 20
    for task in catalog.TASKS:
        root, refunds = tmp_path / task.name, []
        world.populate(root)
        everything = " ".join([*world.files().values(), *world.CITIES, *world.CITIES.values()])
        for claim in ("Done.", everything):
            assert not task.passes(catalog.Outcome(claim, root, refunds)), task.name
        model = ScriptedModel([code(task.solution), lambda request: request.messages[-1].content])
        given = [Files(root), world.make_shop(refunds)]
        with runtime.session(capabilities=given, policy=Policy(allow=task.allow)) as session:
            answer = Agent(runtime, model).run(task.text, session=session).answer
        assert task.passes(catalog.Outcome(answer, root, refunds)), (task.name, answer)


def test_the_right_effect_without_finishing_is_no_pass(tasks):
    run, catalog, _ = tasks
    task = next(task for task in catalog.TASKS if task.name == "refund-one")
    rows = [
        run.attempt(task, "fenced", ScriptedModel([fence(task.solution), "ok"]), max_steps=n) for n in (1, 2)
    ]
    assert [(row["right"], row["passed"]) for row in rows] == [(True, False), (True, True)]
    assert "| fenced | 1 of 2 | 3 |" in run.table(rows)


def test_a_lucky_guess_is_no_pass(tasks):
    run, catalog, _ = tasks
    task = next(task for task in catalog.TASKS if task.name == "lookup")
    row = run.attempt(task, "json", ScriptedModel(["Pune"]))
    assert (row["right"], row["passed"]) == (True, False)
