import pytest
from guards import GUARDS, ROOT


@pytest.mark.parametrize("name", GUARDS)
def test_each_guard_that_make_stress_switches_off_is_still_where_it_looks(name):
    file, text, instead, _ = GUARDS[name]
    source = (ROOT / "coderuntime" / file).read_text()
    assert text in source
    compile(source.replace(text, instead), file, "exec")
