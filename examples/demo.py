"""The main job, start to finish, with no key and no network: `make demo`.

The three snippets are fixed text that stands in for what a model would write.

    python examples/demo.py [FOLDER]    (FOLDER keeps the workspace and the log)
"""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from coderuntime import Limits, Policy, Runtime
from coderuntime.capabilities import Files

PACKAGES = ["asyncio", "concurrent", "http", "multiprocessing", "urllib"]
POLICY = Policy(allow=["fs.read", "fs.write:reports/**"], deny=["fs.*:**/.env"])
AUDIT_TIMEOUTS = """\
from collections import Counter

hits = caps.fs.search("timeout", glob="src/**/*.py")
by_file = Counter(hit["path"] for hit in hits)
rows = [f"| {path} | {count} |" for path, count in by_file.most_common()]
head = ["# Timeouts", "", f"{len(hits)} lines in {len(by_file)} files.", "", "| File | Lines |", "|---|---|"]
caps.fs.write("reports/timeouts.md", "\\n".join(head + rows) + "\\n")
print(head[2], "The most are in", by_file.most_common(1)[0][0])
"""
STEPS = [
    ("One snippet does a whole job", AUDIT_TIMEOUTS, None),
    ("The policy refuses a secret", 'print(open(".env").read())\n', "denied"),
    (
        "A limit stops an endless loop",
        'print(len(hits), "hits are still here")\nwhile True:\n    pass\n',
        "timeout",
    ),
]


def make_workspace(root: Path) -> None:
    library = Path(sysconfig.get_path("stdlib"))
    for name in PACKAGES:
        shutil.copytree(library / name, root / "src" / name, ignore=shutil.ignore_patterns("__pycache__"))
    (root / ".env").write_text("API_TOKEN=made-up-for-the-demo\n")


def main(folder: Path) -> int:
    make_workspace(folder / "workspace")
    files, limits = Files(folder / "workspace"), Limits(cpu_seconds=1)
    with (
        Runtime([files], policy=POLICY, audit=folder / "logs", limits=limits) as runtime,
        runtime.session(labels={"job": "demo"}) as session,
    ):
        for title, code, expected in STEPS:
            print(f"\n== {title}\n\n{code}\n-- What the model reads next:")
            result = session.run(code)
            print(result.observation)
            if (result.error.kind if result.error else None) != expected:
                return 1
    for command in ("show", "verify"):
        print(f"\n== coderuntime audit {command} logs/{session.log.name}\n", flush=True)
        argv = [sys.executable, "-m", "coderuntime", "audit", command, f"logs/{session.log.name}"]
        if status := subprocess.run(argv, cwd=folder).returncode:
            return status
    return 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1] if sys.argv[1:] else scratch)))
