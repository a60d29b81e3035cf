import runpy
from pathlib import Path

import pytest

pytest.importorskip("pandas")
pytest.importorskip("matplotlib")
EXAMPLE = Path(__file__).parents[2] / "examples/sales_chart.py"


def test_three_sources_are_joined_and_charted_through_the_gate(tmp_path):
    from matplotlib.image import imread

    result = runpy.run_path(str(EXAMPLE))["chart"](tmp_path)
    assert result.ok, result.observation
    assert result.value == pytest.approx(
        {
            "Germany": 420 * 12 + 310 * 6.5 + 150 * 9,
            "United Kingdom": (180 * 12 + 640 * 6.5 + 90 * 9) * 1.2,
            "United States": (760 * 12 + 120 * 6.5 + 260 * 9) * 0.9,
        }
    )
    touched = {call.resources[0].rpartition("/")[2] for call in result.calls if call.status == "ok"}
    assert {"shop.db", "rates", "sales.csv", "revenue.png"} <= touched
    pixels = imread(tmp_path / "workspace/reports/revenue.png")
    coloured = pixels[..., :3].std(axis=2) > 0.1
    assert coloured.mean() > 0.1, "the bars are missing"
