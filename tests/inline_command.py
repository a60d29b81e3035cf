"""The `coderuntime` command in the test's own process, where it starts a hundred times faster."""

import contextlib
import io
import json
from importlib.metadata import entry_points
from typing import NamedTuple

(ENTRY,) = entry_points(group="console_scripts", name="coderuntime")


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            ENTRY.load()(list(map(str, words)))
        except SystemExit as stop:
            return Ran(stop.code, out.getvalue(), err.getvalue())
