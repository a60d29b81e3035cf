import gc
import os
import shutil
import tempfile
from contextlib import closing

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


@pytest.fixture(scope="session")
def homes(tmp_path_factory):
    return tmp_path_factory.mktemp("homes")


@pytest.fixture(autouse=True)
def private_home(homes, monkeypatch):
    """Keep tests out of the user's state and config folders."""
    for name in ("COLUMNS", "LINES"):  # xdist sets these, and they would change where output wraps.
        monkeypatch.delenv(name, raising=False)
    home = tempfile.mkdtemp(dir=homes)  # `mktemp` would list the folders of all the tests so far.
    monkeypatch.setenv("XDG_STATE_HOME", f"{home}/state")
    monkeypatch.setenv("XDG_CONFIG_HOME", f"{home}/config")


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


@pytest.fixture(scope="module")  # While Playwright runs, its thread can start no other event loop.
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on PATH")
    quiet = ["gpu", "quic", "background-networking", "component-update"]
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=[f"--disable-{each}" for each in quiet])


@pytest.fixture(scope="session")
def postgres_server():
    """One for each test process. A test may `stop` it, and the next finds it running."""
    import postgres_server as real

    pytest.importorskip("psycopg_pool", reason="needs the extra `postgres`")
    if not (programs := real.find_programs()):
        pytest.skip("needs PostgreSQL's server, from Debian or conda-forge")
    with closing(real.Server(programs)) as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The URL of an empty database."""
    postgres_server.start()
    return postgres_server.new_database()


@pytest.fixture
def postgres_proxy(postgres_server, postgres):
    from postgres_server import Proxy

    with closing(Proxy(postgres_server, postgres)) as proxy:
        yield proxy


@pytest.fixture(params=["folder", "postgres"])
def either_store(request, tmp_path):
    """Run a test on both stores: give this as `audit=`."""
    return tmp_path / "logs" if request.param == "folder" else request.getfixturevalue("postgres")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collecting makes stays to the end. Scanning it would stall a test for up to a second at a time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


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
