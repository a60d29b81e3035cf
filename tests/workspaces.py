"""What the tests of fs, db and git share: a folder to work in, and calls through the real gate."""

import json
import os


def fill(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def snapshot(root):
    """Every entry under `root`: a file's bytes, a link's target, None for anything else."""
    return {
        path.relative_to(root).as_posix(): os.readlink(path)
        if path.is_symlink()
        else path.read_bytes()
        if path.is_file()
        else None
        for path in root.rglob("*")
    }


class Caller:
    """Calls the actions of one capability in a session."""

    def __init__(self, session, capability):
        self.session, self.capability = session, capability

    def attempt(self, action, **args):
        return self.session.call(f"{self.capability}.{action}", args)

    def __call__(self, action, **args):
        result = self.attempt(action, **args)
        assert result.ok, result.error
        return result.value

    def fails(self, action, **args):
        result = self.attempt(action, **args)
        assert not result.ok, result.value
        return result.error

    def refused(self, action, **args):
        error = self.fails(action, **args)
        assert error.kind == "denied", error
        return error.message

    def noted(self):
        """The file records of the last call."""
        records = map(json.loads, self.session.log.read_text().splitlines())
        return [record for record in records if record["event"] == "call.end"][-1]["details"]["files"]
