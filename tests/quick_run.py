"""The pytest plugin of `make test`: leave out the tests that are slow or need a large program, and say so."""

from collections import Counter

import pytest

_left_out: Counter[str] = Counter()


def why_left_out(item):
    # A fixture with a parameter for each store asks for the server only as it runs, so the value has to tell.
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    on_postgres = any(isinstance(value, str) and value.split(" on ")[-1] == "postgres" for value in values)
    if "browser" in item.fixturenames:
        return "that need Chromium"
    if "postgres_server" in item.fixturenames or on_postgres:
        return "that need PostgreSQL"
    return "that are slow" if item.get_closest_marker("slow") else None


@pytest.hookimpl(trylast=True)  # After `-k` and `-m`, so that the counts are of what was asked for.
def pytest_collection_modifyitems(config, items):
    reasons = {item: why for item in items if (why := why_left_out(item))}
    items[:] = [item for item in items if item not in reasons]
    config.hook.pytest_deselected(items=list(reasons))
    _left_out.update(reasons.values())
    if hasattr(config, "workeroutput"):
        config.workeroutput["left out"] = dict(_left_out)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    if not _left_out:  # Every xdist worker collects, and leaves out, the same tests.
        _left_out.update(getattr(node, "workeroutput", {}).get("left out", {}))


def pytest_terminal_summary(terminalreporter):
    if _left_out:
        counts = ", ".join(f"{count} {why}" for why, count in sorted(_left_out.items()))
        terminalreporter.line(f"Tests left out: {counts}. `make test-all` runs them.", yellow=True)
