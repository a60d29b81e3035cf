"""What every task starts from: a small project folder and a shop, the same each time."""

import csv
import io
import json
from pathlib import Path
from typing import Literal, TypedDict

from coderuntime import Capability, CapabilityError

Status = Literal["paid", "late", "damaged"]


class Order(TypedDict):
    id: int
    customer: str
    total: int
    status: Status


CITIES = {"ana": "Oslo", "bo": "Lima", "cy": "Oslo", "di": "Pune", "ed": "Lima", "flo": "Oslo", "gus": "Pune"}
ORDERS: list[Order] = [
    {
        "id": 100 + n,
        "customer": list(CITIES)[n * n % 11 % 7],
        "total": 20 + n * 37 % 181,
        "status": "damaged" if n % 13 == 5 else "late" if n % 4 == 3 else "paid",
    }
    for n in range(40)
]
SALES = [(("north", "south", "east", "west")[n * n % 7 % 4], 5 + n * 53 % 97) for n in range(300)]
EVENTS = [f"{'ERROR' if n * n % 17 < 3 else 'INFO'} request {n} took {n * 71 % 977} ms" for n in range(2000)]
CONFIG = {"name": "lantern", "port": 8417, "debug": True, "workers": 3}
SOURCES = {
    "src/client.py": "import net\n\n\ndef fetch(url):\n    return net.get(url, timeout=30)  # TODO retry\n",
    "src/server.py": "import net\n\n\ndef serve(port):\n    net.listen(port, timeout=5)\n",
    "src/store.py": "def load(path):\n    # TODO cache\n    return open(path).read()\n",
    "src/jobs/mail.py": "from client import fetch\n\n\ndef send(to):\n    return fetch(to)  # TODO log\n",
}


def files() -> dict[str, str]:
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([("region", "amount"), *SALES])
    return {
        "version.txt": "4.7.19\n",
        "names.txt": "mira\nabe\nzed\nabe\nkim\nmira\n",
        "next.txt": "The code word is in vault/b.txt\n",
        "vault/a.txt": "walnut\n",
        "vault/b.txt": "saffron\n",
        "config.json": json.dumps(CONFIG, indent=2) + "\n",
        "sales.csv": table.getvalue(),
        "app.log": "\n".join(EVENTS) + "\n",
        "docs/owner.md": "The project's owner is the platform team, in room 512.\n",
        **SOURCES,
    }


def populate(root: Path) -> None:
    for name, text in files().items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def make_shop(refunds: list[int]) -> Capability:
    """A shop that appends each refund to `refunds`."""
    shop = Capability("shop", "Orders and customers.")

    @shop.action(effect="read")
    def orders() -> list[Order]:
        """Every order."""
        return ORDERS

    @shop.action(effect="read")
    def city(customer: str) -> str:
        """Where a customer lives."""
        if customer not in CITIES:
            raise CapabilityError(f"There is no customer {customer!r}.")
        return CITIES[customer]

    @shop.action(effect="external")
    def refund(order_id: int) -> str:
        """Refund one order in full."""
        refunds.append(order_id)
        return "refunded"

    return shop
