"""Time `audit verify` and `audit calls` on a million events, beside a plain loop over the same file.

    python benchmarks/audit_scale.py [--events N] [--logs N] [--rounds N]

Each figure is a whole process, start-up included. The commands take turns, and medians are reported.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from coderuntime.core.journal.folder import LogFile
from coderuntime.core.journal.writer import LogWriter
from coderuntime.core.wire.values import encode

KEY = b"benchmark key"
PLAIN_LOOP = """
import glob, hashlib, json, sys
for path in glob.glob(sys.argv[1] + "/*.jsonl"):
    with open(path, "rb") as file:
        for line in file:
            json.loads(line)
            hashlib.sha256(line[:-1]).hexdigest()
"""


def write_log(path, events, key):
    """A log in the real format, by the real writer. One call in a hundred is refused."""
    log = LogWriter.create(LogFile(path), key)
    log.append({"event": "session.start", "labels": {"customer": path.stem}, "keyed": key is not None})
    log.append({"event": "run.start", "run": 1}, {"code": encode("caps.fs.read.map(paths)")})
    for call in range(1, events // 2 - 1):
        name, refused = f"src/package{call % 97}/module{call}.py", call % 100 == 0
        start = {"event": "call.start", "call": call, "run": 1, "name": "fs.read", "resources": [name]}
        start |= {"line": 1, "effect": "read", "request": f"{call:024x}"}
        start |= {"decision": "deny" if refused else "allow", "rule": None if refused else "allow fs.read"}
        log.append(start, {"args": encode({"path": name, "encoding": None})})
        end = {
            "event": "call.end",
            "call": call,
            "status": "denied" if refused else "ok",
            "duration_ms": 0.04,
        }
        log.append(end, {} if refused else {"result": encode("import os\n" * 8)})
        if call % 5000 == 0:
            log.commit()
    log.append({"event": "run.end", "run": 1, "status": "ok"})
    log.append({"event": "session.end"})
    log.commit()
    log.release()


def measure(command):
    """CPU seconds and peak resident megabytes of a command, which must succeed."""
    child = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{command[2:]} exited with {child.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (1 << (20 if sys.platform == "darwin" else 10))


def compare(title, folder, commands, rounds):
    audit = ["-c", "from coderuntime.cli.main import main; main()", "audit"]
    runs = {"json.loads + sha256 loop": ["-c", PLAIN_LOOP, folder]}
    runs |= {name: [*audit, *words, folder] for name, words in commands.items()}
    samples = {name: [] for name in runs}
    for _ in range(rounds):
        for name, command in runs.items():
            samples[name].append(measure(command))
    size = sum(path.stat().st_size for path in folder.iterdir()) >> 20
    print(f"\n{title}, {size} MB\n{'':28}{'CPU s':>9}{'x loop':>9}{'peak MB':>9}")
    medians = {name: statistics.median(seconds for seconds, _ in each) for name, each in samples.items()}
    for name, median in medians.items():
        ratio, peak = median / medians["json.loads + sha256 loop"], max(mb for _, mb in samples[name])
        print(f"{name:28}{median:9.2f}{ratio:9.2f}{peak:9.0f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--logs", type=int, default=5_000, help="how many logs the folder case has")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        one, many, key = Path(scratch, "one"), Path(scratch, "many"), Path(scratch, "key")
        one.mkdir()
        many.mkdir()
        key.write_bytes(KEY)
        write_log(one / "large.jsonl", options.events, KEY)
        commands = {
            "verify": ["verify"],
            "verify --key-file": ["verify", "--key-file", key],
            "calls --decision deny": ["calls", "--decision", "deny"],
            "calls": ["calls"],
            "calls --json": ["calls", "--json"],
        }
        compare(f"One log of {options.events:,} events", one, commands, options.rounds)
        for number in range(options.logs):
            write_log(many / f"c{number}.jsonl", 40, KEY)
        commands = {
            "verify": ["verify"],
            "list": ["list"],
            "calls --label": ["calls", "--label", "customer=c0"],
        }
        compare(f"{options.logs:,} logs of 40 events", many, commands, options.rounds)


if __name__ == "__main__":
    main()
