"""One snippet joins an SQLite table, a CSV file and a JSON API with pandas, and draws a chart.

    pip install ".[data]"
    python examples/sales_chart.py [FOLDER]

The sample data is made up, and the API is a server on this machine. The chart and the log stay in FOLDER.
"""

import json
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from coderuntime import Policy, Result, Runtime
from coderuntime.capabilities import Database, Files, Http

PRODUCTS = [(1, "Coffee", 12.0), (2, "Tea", 6.5), (3, "Cocoa", 9.0)]
SALES = """\
product_id,country,currency,units
1,Germany,EUR,420
2,Germany,EUR,310
3,Germany,EUR,150
1,United Kingdom,GBP,180
2,United Kingdom,GBP,640
3,United Kingdom,GBP,90
1,United States,USD,760
2,United States,USD,120
3,United States,USD,260
"""
EUROS_PER_UNIT = {"EUR": 1.0, "GBP": 1.2, "USD": 0.9}

# What a model would write. A list price is the same number in each local currency.
SNIPPET = """
import matplotlib.pyplot as plt
import pandas as pd

products = pd.DataFrame(caps.db.query("SELECT id AS product_id, name, price FROM product"))
rates = caps.http.get(api + "/rates")["json"]
sales = pd.read_csv("sales.csv").merge(products, on="product_id")
sales["euros"] = sales["units"] * sales["price"] * sales["currency"].map(rates)
revenue = sales.pivot_table(index="country", columns="name", values="euros", aggfunc="sum")

axes = revenue.plot.bar(rot=0, title="Revenue by country and product", xlabel="", ylabel="Euros")
axes.legend(title=None, frameon=False)
axes.spines[["top", "right"]].set_visible(False)
plt.savefig("reports/revenue.png", dpi=120, bbox_inches="tight")
revenue.sum(axis=1).round(2).to_dict()
"""


class Rates(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(EUROS_PER_UNIT).encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def rates_api() -> Iterator[str]:
    with HTTPServer(("127.0.0.1", 0), Rates) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def make_data(folder: Path) -> None:
    (folder / "workspace").mkdir(parents=True, exist_ok=True)
    (folder / "workspace/sales.csv").write_text(SALES, encoding="utf-8")
    with closing(sqlite3.connect(folder / "shop.db")) as connection, connection:
        connection.execute("CREATE TABLE IF NOT EXISTS product (id INTEGER PRIMARY KEY, name, price)")
        connection.executemany("REPLACE INTO product VALUES (?, ?, ?)", PRODUCTS)


def chart(folder: Path) -> Result:
    make_data(folder)
    capabilities = [Files(folder / "workspace"), Database(folder / "shop.db"), Http()]
    with rates_api() as api:
        policy = Policy(
            allow=["db.query", f"http.get:{api}/rates", "fs.read:sales.csv", "fs.write:reports/**"]
        )
        imports = ["pandas", "matplotlib"]
        with Runtime(capabilities, policy=policy, audit=folder / "logs", imports=imports) as runtime:
            return runtime.run(SNIPPET, inputs={"api": api})


def main() -> None:
    folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="sales-chart-"))
    result = chart(folder)
    if not result.ok:
        sys.exit(result.observation)
    for call in result.calls:
        print(f"line {call.line:>2}  {call.name:<14} {call.status:<7} {', '.join(call.resources)}")
    for country, euros in result.value.items():
        print(f"{country:<15} {euros:>10,.2f} EUR")
    print(f"Chart: {folder / 'workspace/reports/revenue.png'}")


if __name__ == "__main__":
    main()
