"""The programs that the benchmarks run. Each ends in an expression, which both sides must agree on."""

COMPUTE = {
    "loops": """
def run():
    total = 0
    for i in range(1500):
        for j in range(600):
            total += (i * j) % 7
    return total
run()
""",
    "recursion": """
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)
fib(28)
""",
    "dict records": """
def run():
    totals = {}
    for _ in range(20):
        rows = [{"id": i, "team": f"t{i % 50}", "score": i % 97} for i in range(8000)]
        for row in rows:
            totals[row["team"]] = totals.get(row["team"], 0) + row["score"]
    return sorted(totals.items())[:3]
run()
""",
    "text": """
import re
from collections import Counter
def run():
    counts = Counter()
    for i in range(25000):
        line = "Order {} shipped to Depot-{}, weight {:.1f} kg".format(i, i % 31, i / 7)
        counts.update(word.lower() for word in re.findall(r"[A-Za-z]+", line))
        counts[line.split(",")[0][-2:].strip("-")] += 1
    return counts.most_common(3)
run()
""",
    "JSON": """
import json
def run():
    document = [{"id": i, "tags": ["a", "b"], "at": {"x": i / 3, "y": None}} for i in range(200)]
    return sum(len(json.loads(json.dumps(document))) for _ in range(150))
run()
""",
    "attribute-heavy objects": """
import math
class Body:
    def __init__(self, x, v):
        self._x, self._v = x, v
    @property
    def energy(self):
        return math.sqrt(self._x * self._x + self._v * self._v)
    def step(self, dt):
        self._v -= self._x * dt
        self._x += self._v * dt
def run():
    bodies = [Body(i, 0.0) for i in range(100)]
    total = 0.0
    for _ in range(2500):
        for body in bodies:
            body.step(0.01)
            total += body.energy
    return round(total)
run()
""",
}

# `{shop}` becomes `caps.shop.` for us and nothing for Monty. Both make the lookups one at a time.
WHOLE_JOB = """
totals = {{}}
for order in {shop}orders(10_000):
    totals[order["customer"]] = totals.get(order["customer"], 0) + order["amount"]
regions = {{}}
for id, total in totals.items():
    region = {shop}customer(id)["region"]
    regions[region] = regions.get(region, 0) + total
"\\n".join(f"{{region}}: {{total:.2f}}" for region, total in sorted(regions.items()))
"""
ROWS = [
    {"id": n, "customer": n % 200, "amount": n % 89 + 0.5, "item": f"item-{n % 1000}", "paid": n % 3 == 0}
    for n in range(100_000)
]


def orders(count: int) -> list[dict[str, object]]:
    return ROWS[:count]


def customer(id: int) -> dict[str, object]:
    return {"id": id, "region": f"region-{id % 7}"}


def double(n: int) -> int:
    return 2 * n
