import sys

import pytest
from inline_command import Ran

from coderuntime.cli import main


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys, tmp_path_factory):
    """Run the command in this process, in `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(main, "_prestart", lambda argv: None)  # An unclaimed server would outlive the test.
    typed = tmp_path_factory.mktemp("stdin") / "typed"

    def run(*argv, stdin=b""):
        typed.write_bytes(stdin)
        capsys.readouterr()
        with open(typed) as file, pytest.raises(SystemExit) as ended:
            monkeypatch.setattr(sys, "stdin", file)
            main.main([str(each) for each in argv])
        return Ran(ended.value.code, *capsys.readouterr())

    return run
