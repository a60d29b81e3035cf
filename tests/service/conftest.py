import pytest


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def new_database(request):
    """Gives what `Served` takes. A module about what no store affects has its own, which gives None."""
    if request.param == "sqlite":
        return lambda: None
    server = request.getfixturevalue("postgres_server")
    server.start()
    return server.new_database


@pytest.fixture(scope="module")
def served(tmp_path_factory, new_database):
    from service.serving import Served

    with Served(tmp_path_factory.mktemp("served"), new_database(), labels={"site": "test"}) as server:
        yield server


@pytest.fixture(scope="module")
def staging(tmp_path_factory, new_database):
    from service.serving import Served

    with Served(tmp_path_factory.mktemp("staging"), new_database(), staged=True) as server:
        yield server
