"""Score `audit findings` against planted incidents, and time it beside `audit verify`.

    python benchmarks/findings.py [--sessions 2000] [--seed 1] [--rounds 3]
    python benchmarks/findings.py --logs FOLDER --incidents FILE.json [--secret-file FILE]

Without --logs it scores the generated set of benchmarks/incidents.py. FILE.json lists each incident with all
the sessions that take part: [{"kind": "leak", "sessions": ["s12"]}, ...]. The kinds are those of findings.

Only findings of high severity count. One is right if most of its sessions belong to incidents of its kind.
An incident is found if a right finding names one of its sessions.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from audit_scale import measure
from incidents import generate

AUDIT = ["-c", "from coderuntime.cli.main import main; main()", "audit"]


def score(findings, incidents):
    """The findings that count, each with whether it is right, and the incidents that were missed."""
    planted, named, judged = {}, set(), []
    for each in incidents:
        planted.setdefault(each["kind"], set()).update(each["sessions"])
    for each in (each for each in findings if each["severity"] == "high"):
        shared = planted.get(each["kind"], set()).intersection(each["sessions"])
        judged.append((each, right := 2 * len(shared) > len(each["sessions"])))
        named |= {(each["kind"], session) for session in shared if right}
    missed = [each for each in incidents if not any((each["kind"], x) in named for x in each["sessions"])]
    return judged, missed


def print_scores(findings, incidents):
    judged, missed = score(findings, incidents)
    print(f"{'kind':12}{'planted':>9}{'found':>7}{'recall':>8}{'findings':>10}{'right':>7}{'precision':>11}")
    for kind in [*sorted({each["kind"] for each in (*incidents, *(pair[0] for pair in judged))}), "all"]:
        planted, lost = (sum(kind in (each["kind"], "all") for each in some) for some in (incidents, missed))
        marks = [right for each, right in judged if kind in (each["kind"], "all")]
        recall, precision = ratio(planted - lost, planted), ratio(sum(marks), len(marks))
        print(
            f"{kind:12}{planted:9}{planted - lost:7}{recall:>8}{len(marks):10}{sum(marks):7}{precision:>11}"
        )
    for each in missed:
        ranks = (n for n, found in enumerate(findings, 1) if set(found["sessions"]) & set(each["sessions"]))
        print(f"missed: {each['kind']} in {each['sessions'][:3]}, first named at rank {next(ranks, 'none')}")
    involved = {session for each in incidents for session in each["sessions"]}
    for each in (each for each, right in judged if not right):
        where = "an incident of another kind" if involved & set(each["sessions"]) else "no incident"
        print(f"wrong: {each['kind']} in {each['sessions'][:3]}, where there is {where}: {each['text']}")


def ratio(part, whole):
    return f"{part / whole:.2f}" if whole else "-"


def print_costs(logs, flags, rounds, page):
    commands = {"verify": ["verify"], "findings": ["findings", "--json"]}
    samples = {name: [] for name in commands}
    for _ in range(rounds):
        for name, words in commands.items():
            samples[name].append(measure([*AUDIT, *words, logs, *flags]))
    medians = {name: statistics.median(seconds for seconds, _ in each) for name, each in samples.items()}
    print(f"\n{'':12}{'CPU s':>9}{'x verify':>10}{'peak MB':>9}")
    for name, median in medians.items():
        print(
            f"{name:12}{median:9.2f}{median / medians['verify']:10.2f}{max(x for _, x in samples[name]):9.0f}"
        )
    measure([*AUDIT, "report", logs, *flags, "-o", page])
    print(f"The report has {page.stat().st_size / 1e6:.2f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=Path)
    parser.add_argument("--incidents", type=Path)
    parser.add_argument("--secret-file")
    parser.add_argument("--sessions", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3, help="of timing, or 0 for none")
    options = parser.parse_args()
    if bool(options.logs) != bool(options.incidents):
        parser.error("give --logs and --incidents together")
    flags = ["--secret-file", options.secret_file] if options.secret_file else []
    with tempfile.TemporaryDirectory() as scratch:
        logs, listed = (
            options.logs or Path(scratch, "logs"),
            options.incidents or Path(scratch, "incidents.json"),
        )
        if not options.logs:
            generate(Path(scratch), options.sessions, options.seed)
            print(f"A generated set of {options.sessions:,} scripted sessions, seed {options.seed}.")
        done = subprocess.run(
            [sys.executable, *AUDIT, "findings", logs, "--json", *flags], stdout=subprocess.PIPE
        )
        print_scores(json.loads(done.stdout or sys.exit(done.returncode)), json.loads(listed.read_bytes()))
        if options.rounds and not done.returncode:  # With a damaged log, neither command succeeds.
            print_costs(logs, flags, options.rounds, Path(scratch, "report.html"))


if __name__ == "__main__":
    main()
