"""Figures and Pillow images become a run's outputs."""

import io
import json
from importlib.util import find_spec

import pytest
from sessions import EVERYTHING

from coderuntime import Runtime
from coderuntime.audit.replay import replay
from coderuntime.capabilities import Files
from coderuntime.core import pictures
from coderuntime.core.journal.folder import LogFile
from coderuntime.core.wire import frames

pytest.importorskip("matplotlib")
pytest.importorskip("pandas")
Image = pytest.importorskip("PIL.Image")

PACKAGES = ["matplotlib", "pandas", "PIL", *filter(find_spec, ["seaborn"])]
with_seaborn = pytest.mark.skipif(
    "seaborn" not in PACKAGES, reason="needs seaborn: pip install '.[analysis]'"
)
IMPORTS = "import matplotlib.pyplot as plt, numpy as np, pandas as pd\nfrom PIL import Image\n"
FRAME = "pd.DataFrame({'a': [1, 2], 'b': [3, 5]})"


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    files = Files(tmp_path_factory.mktemp("root"))
    with Runtime([files], policy=EVERYTHING, imports=PACKAGES, audit=tmp_path_factory.mktemp("logs")) as made:
        yield made


@pytest.fixture(scope="module")
def session(runtime):
    with runtime.session() as session:
        assert session.run(IMPORTS + "plt.rcParams['figure.figsize'] = 2, 1").ok
        yield session


def opened(result):
    assert result.ok, result.observation
    return [Image.open(io.BytesIO(each.data)) for each in result.outputs]


@pytest.mark.parametrize(
    "code",
    [
        "import matplotlib\nmatplotlib.use('Agg')\nplt.plot([1, 2])\nplt.show(block=False)",
        "figure = plt.figure()\nfigure.show()",
        "display(plt.figure())",
        "plt.figure()",
        "plt.subplots()",
        "plt.figure().subfigures(1, 2)[0]",
        f"{FRAME}.plot()",
        f"{FRAME}.hist()",
        pytest.param(f"import seaborn\nseaborn.relplot({FRAME}, x='a', y='b', height=1)", marks=with_seaborn),
        pytest.param(
            f"import seaborn.objects as so\nso.Plot({FRAME}, x='a', y='b').add(so.Dot())", marks=with_seaborn
        ),
        "Image.new('RGB', (3, 2)).show()",
        "Image.new('CMYK', (3, 2)).save('a.jpg')\nImage.open('a.jpg')",
    ],
)
def test_each_way_shows_one_picture_and_closes_its_figure(session, code):
    result = session.run(code)
    assert [each.format for each in opened(result)] == ["PNG"]
    assert (result.observation, result.outputs[0].mime) == ("[Showed 1 image.]", "image/png")
    assert session.run("plt.get_fignums()").value == []


def test_pictures_come_in_the_order_shown_and_other_values_are_printed(session):
    code = f"display(Image.new('L', (1, 1)), 'text', {FRAME})\nplt.figure(figsize=(1, 1))\nplt.figure()\n"
    result = session.run(code + "plt.show()\nImage.new('L', (4, 4))")
    assert [each.width for each in opened(result)] == [1, 120, 220, 4]
    assert result.stdout == "text\n   a  b\n0  1  3\n1  2  5\n"


def test_a_figure_that_is_not_shown_stays_open_for_the_next_run(session):
    assert session.run("plt.plot([1, 2])").outputs == []
    assert session.run("lines = len(plt.gca().lines)\nplt.close()\nlines").value == 1


def test_a_figure_that_cannot_be_drawn_fails_once(session):
    assert session.run("plt.title('$\\\\nonsense$')\nplt.show()").error.type == "ValueError"
    assert session.run("plt.show()").observation == "(no output)"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("Image.new('RGB', (0, 0))", "<PIL.Image.Image"),
        (
            "Image.new('L', (1, 1)).save('b.png')\nwith Image.open('b.png') as shut: pass\nshut",
            "PngImageFile",
        ),
        ("plt.title('$\\\\nonsense$')\nplt.gcf()", "nonsense"),
    ],
)
def test_a_last_expression_that_cannot_be_drawn_is_printed_with_the_reason(session, code, said):
    result = session.run(code)
    assert (result.status, result.outputs) == ("ok", [])
    assert "not shown: drawing the last expression raised" in result.stderr and said in result.observation
    assert session.run("plt.get_fignums()").value == []


def test_a_large_picture_is_made_to_fit(session):
    noise = "np.random.default_rng(0).integers(0, 256, (1000, 1400, 3), dtype='uint8')"
    code = f"wide = Image.new('L', (6000, 30))\ndisplay(wide, Image.fromarray({noise}))\n"
    result = session.run(code + "display(plt.figure(figsize=(900, 9)))\nwide.size")
    wide, noisy, figure = opened(result)
    assert (wide.size, result.value, figure.width) == ((2000, 10), (6000, 30), 2000)
    assert (noisy.size, result.outputs[1].mime) == ((1400, 1000), "image/jpeg")


def test_a_deep_image_keeps_its_contrast(session):
    [image] = opened(session.run("Image.fromarray(np.array([[1000, 2000, 5000]], dtype='uint16'))"))
    assert (image.getpixel((0, 0)), 60 < image.getpixel((1, 0)) < 70, image.getpixel((2, 0)) > 250) == (
        0,
        1,
        1,
    )


def test_figures_past_the_limit_are_closed_too(session):
    code = f"display(*[Image.new('L', (1, 1)) for _ in range({pictures.MOST})])\nplt.figure()\nplt.show()\n"
    result = session.run(code + "plt.get_fignums()")
    assert (len(result.outputs), result.value) == (pictures.MOST, [])
    assert "a run shows at most 20 images" in result.observation


def test_a_chart_replays_to_the_same_bytes(runtime):
    with runtime.session() as session:
        assert session.run(IMPORTS + "plt.plot([1, 3])\nplt.show()").outputs
    assert replay(LogFile(session.log), imports=PACKAGES).runs == 1


def test_a_run_of_the_first_level_shows_and_closes_nothing(runtime, monkeypatch):
    head = frames.RunHead
    with runtime.session() as session:
        with monkeypatch.context() as patch:
            patch.setattr(frames, "RunHead", lambda number, **_: head(number, level=1))
            result = session.run(IMPORTS + "figure = plt.figure()\nplt.show()\nfigure")
            assert (result.outputs, session.run("plt.get_fignums()").value) == ([], [1])
            assert session.run("display").error.type == "NameError"
        assert session.run("display(figure)").outputs


def test_the_prompt_says_how_to_show(runtime, make_runtime):
    assert "plt.show() or display(figure)" in runtime.describe()
    assert "display" not in json.dumps(make_runtime().describe())
