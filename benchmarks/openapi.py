"""How many operations of large OpenAPI documents load, and how well `help` finds GitHub's.

python benchmarks/openapi.py DOCUMENT... [--github api.github.com.json]
"""

import argparse
import time
from pathlib import Path

from coderuntime.capabilities import OpenApi
from coderuntime.worker.search import Index

QUESTIONS = Path(__file__).with_name("github_questions.tsv")


def load(path, base_url):
    start = time.process_time()
    api = OpenApi("api", path, base_url=base_url)
    seconds, total = time.process_time() - start, len(api.actions) + len(api.skipped)
    print(f"{path.name}: {len(api.actions)} of {total} operations load, in {seconds:.2f} s of CPU")
    for name, why in api.skipped.items():
        print(f"  {name}: {why}")
    return api


def search(api, halves):
    actions = {each.name: each for each in api.actions.values()}
    start = time.process_time()
    index = Index(
        {n: each.stub for n, each in actions.items()}, {n: each.area for n, each in actions.items()}
    )
    print(f"The index takes {time.process_time() - start:.2f} s of CPU to build")
    rows = [line.split("\t") for line in QUESTIONS.read_text().splitlines() if not line.startswith("#")]
    for half in halves:
        places = []
        for question, answers in rows[half == "held-out" :: 2]:
            found = [actions[name].tool_name for name in index.find(question)]
            places.append(
                next((at for at, name in enumerate(found) if name in answers.split()), len(actions))
            )
        counts = ", ".join(f"top {most}: {sum(at < most for at in places)}" for most in (1, 5, 12))
        print(f"{half}, of {len(places)} model-written questions: {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("documents", nargs="*", type=Path)
    parser.add_argument("--github", type=Path, help="generated/api.github.com.json of @octokit/openapi")
    parser.add_argument("--tuning", action="store_true", help="leave the held-out questions alone")
    args = parser.parse_args()
    for document in args.documents:
        load(document, "https://api.example")
    if args.github:
        search(load(args.github, None), ["tuning"] if args.tuning else ["tuning", "held-out"])
