import pytest


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    from service.serving import Served

    with Served(tmp_path_factory.mktemp("served"), labels={"site": "test"}) as server:
        yield server


@pytest.fixture(scope="module")
def staging(tmp_path_factory):
    from service.serving import Served

    with Served(tmp_path_factory.mktemp("staging"), staged=True) as server:
        yield server
