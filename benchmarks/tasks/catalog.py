"""The tasks. Each has a checker, and a solution that the tests use to show that it can be passed."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from world import CITIES, CONFIG, EVENTS, ORDERS, SALES, SOURCES


@dataclass(frozen=True)
class Outcome:
    answer: str
    root: Path
    refunds: list[int]


Checker = Callable[[Outcome], bool]


@dataclass(frozen=True)
class Task:
    name: str
    text: str
    allow: tuple[str, ...]
    passes: Checker
    solution: str


def says(expected: object, rivals: tuple[str, ...] = ()) -> Checker:
    """The answer states `expected`, briefly: one that dumps the data, or hedges among `rivals`, fails."""

    def passes(outcome: Outcome) -> bool:
        answer = re.sub(r"(?<=\d),(?=\d{3})", "", outcome.answer.lower())
        words = [word.removesuffix(".0") for word in re.findall(r"\w+(?:\.\d+)*", answer)]
        hedged = any(rival in words for rival in rivals if rival != expected)
        return str(expected) in words and not hedged and sum(w[0].isdigit() for w in words) <= 4

    return passes


def holds(path: str, expected: object, parse: Callable[[str], object] = str.strip) -> Checker:
    def passes(outcome: Outcome) -> bool:
        try:
            return parse((outcome.root / path).read_text()) == expected
        except (OSError, ValueError):
            return False

    return passes


def refunded(*orders: int) -> Checker:
    return lambda outcome: sorted(outcome.refunds) == sorted(orders)


def renamed(outcome: Outcome) -> bool:
    return all(
        holds(path, text.replace("fetch", "download").strip())(outcome) for path, text in SOURCES.items()
    )


READ, WRITE = ("fs.read",), ("fs.read", "fs.write")
LOOK, REFUND = ("shop.orders", "shop.city"), ("shop.*",)
BY_REGION = {region: sum(n for r, n in SALES if r == region) for region, _ in SALES}
BEST_CUSTOMER = Counter(order["customer"] for order in ORDERS).most_common(1)[0][0]
_ROWS = "import csv, collections\nrows = list(csv.DictReader(caps.fs.read('sales.csv').splitlines()))\n"
_SUMS = _ROWS + "sums = collections.Counter()\nfor r in rows: sums[r['region']] += int(r['amount'])\n"
_LOG = "lines = caps.fs.read('app.log').splitlines()\n"

TASKS = [
    # One step, where a flat tool is at its best.
    Task(
        "read-file",
        "What version does version.txt give?",
        READ,
        says("4.7.19"),
        "caps.fs.read('version.txt')",
    ),
    Task(
        "write-file",
        "Create the file hello.txt with the text: good morning",
        WRITE,
        holds("hello.txt", "good morning"),
        "caps.fs.write('hello.txt', 'good morning')",
    ),
    Task(
        "json-field",
        "Which port is set in config.json?",
        READ,
        says(CONFIG["port"]),
        "import json\njson.loads(caps.fs.read('config.json'))['port']",
    ),
    Task(
        "lookup",
        "In which city does the shop's customer 'di' live?",
        LOOK,
        says("pune", ("oslo", "lima")),
        "caps.shop.city('di')",
    ),
    Task("refund-one", "Refund the shop's order 117.", REFUND, refunded(117), "caps.shop.refund(117)"),
    # A few steps, each resting on the last.
    Task(
        "follow",
        "Read next.txt, do as it says, and give the code word.",
        READ,
        says("saffron", ("walnut",)),
        "caps.fs.read(caps.fs.read('next.txt').split()[-1])",
    ),
    Task(
        "wrong-path",
        "Which room does owner.md name? The file may be in a subfolder.",
        READ,
        says(512),
        "caps.fs.read(caps.fs.glob('**/owner.md')[0])",
    ),
    Task(
        "edit-json",
        "Set workers to 8 in config.json, and keep the other settings.",
        WRITE,
        holds("config.json", CONFIG | {"workers": 8}, json.loads),
        "caps.fs.edit('config.json', '\"workers\": 3', '\"workers\": 8')",
    ),
    Task(
        "sort-lines",
        "Write the distinct lines of names.txt, sorted, to sorted.txt.",
        WRITE,
        holds("sorted.txt", ["abe", "kim", "mira", "zed"], str.split),
        "caps.fs.write('sorted.txt', '\\n'.join(sorted(set(caps.fs.read('names.txt').split()))))",
    ),
    Task(
        "rename",
        "Rename the function fetch to download in every Python file under src.",
        WRITE,
        renamed,
        "for p in caps.fs.glob('src/**/*.py'):\n"
        "    caps.fs.write(p, caps.fs.read(p).replace('fetch', 'download'))",
    ),
    Task(
        "find-todos",
        "Write the paths of the files under src that contain TODO to todo.txt, one a line.",
        WRITE,
        holds(
            "todo.txt", {p for p, text in SOURCES.items() if "TODO" in text}, lambda text: set(text.split())
        ),
        "caps.fs.write('todo.txt', '\\n'.join(hit['path'] for hit in caps.fs.search('TODO', 'src/**')))",
    ),
    # More data than is worth reading.
    Task(
        "count-errors",
        "How many lines of app.log start with ERROR?",
        READ,
        says(sum(line.startswith("ERROR") for line in EVENTS)),
        _LOG + "sum(line.startswith('ERROR') for line in lines)",
    ),
    Task(
        "slowest",
        "Lines of app.log end in 'took N ms'. What is the largest N?",
        READ,
        says(max(int(line.split()[-2]) for line in EVENTS)),
        _LOG + "max(int(l.split()[-2]) for l in lines)",
    ),
    Task(
        "sum-column",
        "What is the sum of the column amount in sales.csv?",
        READ,
        says(sum(BY_REGION.values())),
        _ROWS + "sum(int(r['amount']) for r in rows)",
    ),
    Task(
        "best-region",
        "sales.csv has the columns region and amount. Name only the region with the highest sum.",
        READ,
        says(max(BY_REGION, key=BY_REGION.__getitem__), tuple(BY_REGION)),
        _SUMS + "sums.most_common()[0][0]",
    ),
    Task(
        "group-report",
        "Sum amount by region in sales.csv, and write that to totals.json as one object.",
        WRITE,
        holds("totals.json", BY_REGION, json.loads),
        _SUMS + "import json\ncaps.fs.write('totals.json', json.dumps(sums))",
    ),
    # Many calls.
    Task(
        "late-total",
        "What is the sum of total over the shop's orders with status 'late'?",
        LOOK,
        says(sum(order["total"] for order in ORDERS if order["status"] == "late")),
        "sum(o['total'] for o in caps.shop.orders() if o['status'] == 'late')",
    ),
    Task(
        "best-customer",
        "Name only the shop's customer with the most orders.",
        LOOK,
        says(BEST_CUSTOMER, tuple(CITIES)),
        "import statistics\nstatistics.mode(o['customer'] for o in caps.shop.orders())",
    ),
    Task(
        "join",
        "What is the sum of total over the shop's orders from customers who live in Oslo?",
        LOOK,
        says(sum(order["total"] for order in ORDERS if CITIES[order["customer"]] == "Oslo")),
        "sum(o['total'] for o in caps.shop.orders() if caps.shop.city(o['customer']) == 'Oslo')",
    ),
    Task(
        "refund-damaged",
        "Refund each of the shop's orders with status 'damaged', once.",
        REFUND,
        refunded(*(order["id"] for order in ORDERS if order["status"] == "damaged")),
        "caps.shop.refund.map([o['id'] for o in caps.shop.orders() if o['status'] == 'damaged'])",
    ),
]
