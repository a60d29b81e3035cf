"""Where native code can have no files or threads, copying works, and what needs more says why it can't."""

import pytest
from sessions import EVERYTHING
from worker.cpython import WITHOUT_LANDLOCK

from coderuntime import Runtime
from coderuntime.capabilities import Files

pytest.importorskip("openpyxl")
pytest.importorskip("pandas")


@pytest.fixture(scope="module", params=[{"_layers": WITHOUT_LANDLOCK}, {"isolation": "process"}], ids=str)
def runtime(request, tmp_path_factory):
    """With a stand-in for duckdb, which is refused by its name."""
    (folder := tmp_path_factory.mktemp("modules")).joinpath("duckdb.py").touch()
    files, logs = Files(tmp_path_factory.mktemp("root")), tmp_path_factory.mktemp("logs")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with Runtime(
            [files], policy=EVERYTHING, imports=["pandas", "duckdb"], audit=logs, **request.param
        ) as made:
            yield made


@pytest.mark.parametrize(
    "source",
    [
        "import duckdb",
        "import pandas\npandas.DataFrame({'n': [1]}).to_feather('t.feather')",
        "import io, pandas\npandas.read_parquet(io.BytesIO())",
        "import io, pandas\npandas.read_csv(io.BytesIO(b'n'), engine='pyarrow')",
        "import numpy\nnumpy.memmap('/tmp/a', mode='w+', shape=1)",
        "import sqlite3\nsqlite3.connect('t.db')",
        "import tempfile\ntempfile.mkstemp()",
        "import os\nos.open('t', os.O_RDONLY)",
    ],
)
def test_what_needs_them_names_the_reason_and_a_way_on(runtime, source):
    result = runtime.run(source)
    assert not result.ok and not result.state_lost
    assert runtime._shared.pool.facts["native"] in result.observation
    assert "coderuntime doctor" in result.observation


def test_workbooks_and_temporary_files_are_copied(runtime):
    source = """import pandas as pd
pd.DataFrame({'n': [1, 2]}).to_csv('/tmp/t.csv')
pd.read_csv('/tmp/t.csv').to_excel('t.xlsx')
pd.read_excel('t.xlsx').n.tolist()"""
    assert runtime.run(source).value == [1, 2]


def test_the_prompt_offers_only_what_works(runtime):
    with runtime.session() as session:
        for prompt in (runtime.describe(), session.describe()):
            assert "import pandas. Parquet" in prompt and "/tmp" in prompt and "duckdb" not in prompt
    assert "duckdb" not in runtime.run("import yaml").observation
    assert runtime.native is False


def test_lxml_is_not_left_to_say_that_a_file_is_missing(runtime):
    pytest.importorskip("lxml")
    page = "import pandas as pd\npd.DataFrame({'n': [1]}).to_html('t.html')\n"
    assert "coderuntime doctor" in runtime.run(page + "pd.read_html('t.html')").observation
    assert runtime.run(page + "pd.read_html(open('t.html'))[0].n.tolist()").value == [1]


def test_scikit_learn_takes_a_frame_where_no_module_can_be_loaded_later(make_runtime):
    pytest.importorskip("sklearn")
    source = """import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
frame = pd.DataFrame({'shop': list('abababab'), 'n': range(8)})
columns = make_column_transformer((OneHotEncoder(sparse_output=False), ['shop']), remainder='passthrough')
model = make_pipeline(columns.set_output(transform='pandas'), LinearRegression())
cross_val_score(model, frame, 2 * frame.n, cv=2, error_score='raise').round(6).tolist()"""
    result = make_runtime(imports=["pandas", "sklearn"], _layers=WITHOUT_LANDLOCK).run(source)
    assert result.value == [1, 1], result.observation


def test_scipy_counts_its_cores_before_it_is_confined(make_runtime):
    pytest.importorskip("scipy")
    runtime = make_runtime(imports=["scipy"], _layers=WITHOUT_LANDLOCK)
    assert runtime.run("import scipy.fft\nfloat(scipy.fft.fft([1, 2]).real[0])").value == 3
