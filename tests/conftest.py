import os

import pytest
from hypothesis import HealthCheck, settings

# `make stress` sets CODERUNTIME_STRESS, which makes property tests long and unseeded.
settings.register_profile(
    "quick",
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("stress", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("stress" if os.environ.get("CODERUNTIME_STRESS") else "quick")


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Keep tests out of the user's state and config folders."""
    for name in ("COLUMNS", "LINES"):  # xdist sets these, and they would change where output wraps.
        monkeypatch.delenv(name, raising=False)
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home / "config"))


@pytest.fixture
def make_runtime(tmp_path):
    """Make runtimes that log to `tmp_path / "logs"` and close when the test ends."""
    from coderuntime import Runtime

    made = []

    def make(capabilities=(), **options):
        options.setdefault("audit", tmp_path / "logs")
        made.append(Runtime(capabilities, **options))
        return made[-1]

    yield make
    for runtime in made:
        runtime.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_a_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_a_skip((yield))


def _fail_a_skip(report):
    """CI installs what the optional tests need, so there a skip means that a test silently did not run."""
    needs_newer_python = "is new in Python" in str(report.longrepr)
    if report.skipped and os.environ.get("CODERUNTIME_NO_SKIPS") and not needs_newer_python:
        report.outcome, report.longrepr = (
            "failed",
            f"skipped, with CODERUNTIME_NO_SKIPS set: {report.longrepr[2]}",
        )
    return report
