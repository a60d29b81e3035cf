"""An analyst's job: read Parquet, join it with a workbook, fit a model, show a chart and save a report.

    pip install ".[analysis]"
    python examples/analyst.py [FOLDER]

The sample data is made up, and the snippet stands for what a model would write. The files and the log stay in
FOLDER.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from coderuntime import Policy, Result, Runtime
from coderuntime.capabilities import Files

ORDERS = 200_000
# For each region, the units that an order gains with each point of discount.
EFFECTS = {"North": 0.8, "South": 0.3, "West": -0.1}

SNIPPET = """
import matplotlib.pyplot as plt
import pandas as pd
from sklearn.linear_model import LinearRegression

orders = pd.read_parquet("orders.parquet").merge(pd.read_excel("stores.xlsx"), on="store")
effects = pd.Series({
    region: LinearRegression().fit(rows[["discount"]], rows["units"]).coef_[0]
    for region, rows in orders.groupby("region")
}, name="units per point").round(2)

effects.plot.barh(title="Units that an order gains with each point of discount")
plt.show()
effects.to_excel("reports/discounts.xlsx", index_label="region")
effects.to_dict()
"""


def make_data(workspace: Path) -> None:
    (workspace / "reports").mkdir(parents=True, exist_ok=True)
    stores = pd.DataFrame({"store": range(30), "region": [*EFFECTS] * 10})
    stores.to_excel(workspace / "stores.xlsx", index=False)
    random = np.random.default_rng(0)
    store, discount = random.integers(0, len(stores), ORDERS), random.uniform(0, 30, ORDERS)
    units = random.poisson(20 + stores["region"].map(EFFECTS).to_numpy()[store] * discount)
    orders = pd.DataFrame({"store": store, "discount": discount, "units": units})
    orders.to_parquet(workspace / "orders.parquet")


def analyse(folder: Path) -> Result:
    make_data(folder / "workspace")
    with Runtime(
        [Files(folder / "workspace")],
        policy=Policy(allow=["fs.read", "fs.write:reports/**"]),
        imports=["pandas", "matplotlib", "openpyxl", "pyarrow", "sklearn"],
        audit=folder / "logs",
    ) as runtime:
        return runtime.run(SNIPPET)


def main(folder: Path) -> None:
    result = analyse(folder)
    if not result.ok:
        sys.exit(result.observation)
    [chart] = result.outputs
    (folder / "chart.png").write_bytes(chart.data)
    print(result.value)
    print(f"Chart:  {folder / 'chart.png'}")
    print(f"Report: {folder / 'workspace/reports/discounts.xlsx'}")
    print(f"\n$ coderuntime audit calls {folder / 'logs'}", flush=True)
    subprocess.run([sys.executable, "-m", "coderuntime", "audit", "calls", folder / "logs"], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="analyst-")))
