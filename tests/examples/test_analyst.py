import runpy
from pathlib import Path

import pytest

for package in ("pandas", "matplotlib", "openpyxl", "pyarrow", "sklearn"):
    pytest.importorskip(package)
EXAMPLE = Path(__file__).parents[2] / "examples/analyst.py"


def test_the_job_finds_the_effects_shows_them_and_leaves_each_file_in_the_log(tmp_path, capfd, monkeypatch):
    import pandas as pd
    from matplotlib.image import imread

    monkeypatch.setenv("COLUMNS", "200")  # readline sets it behind os.environ's back, and rows would wrap.
    example = runpy.run_path(str(EXAMPLE))
    example["main"](tmp_path)
    report = pd.read_excel(tmp_path / "workspace/reports/discounts.xlsx", index_col="region")
    assert report["units per point"].to_dict() == pytest.approx(example["EFFECTS"], abs=0.02)
    coloured = imread(tmp_path / "chart.png")[..., :3].std(axis=2) > 0.1
    assert coloured.mean() > 0.05, "the bars are missing"
    rows = capfd.readouterr().out.partition("audit calls")[2].splitlines()
    for words in [
        ("fs.read_bytes", "orders.parquet", "MiB streamed"),
        ("fs.read_bytes", "stores.xlsx"),
        ("fs.write", "reports/discounts.xlsx", "allow fs.write:reports/**"),
    ]:
        assert any(all(word in row for word in words) for row in rows), words
