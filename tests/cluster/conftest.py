"""One cluster of a head and two nodes, and one pool with an actor on each, serve all of these tests."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import pytest
from ray_cluster import LoopbackCluster
from ray_shop import Book, make_runtime, until


@pytest.fixture(scope="session")
def cluster():
    if find_spec("ray") is None:
        pytest.skip("the extra `ray` is not installed")
    with LoopbackCluster() as started, pytest.MonkeyPatch.context() as patch:
        for name, value in started.environment.items():
            patch.setenv(name, value)
        started.add_node()
        started.add_node()
        yield started


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("shared")
    (made / "root").mkdir()
    return made


@pytest.fixture(scope="session")
def shared_pool(cluster, folder):
    from coderuntime import RayPool

    # Each node keeps some room, for the tests that make a pool of their own.
    options = {"num_cpus": 0.6}
    with RayPool(partial(make_runtime, folder), cluster.address, actors=2, actor_options=options) as made:
        yield made


@pytest.fixture
def pool(shared_pool):
    until(lambda: shared_pool.actors_up == 2)
    return shared_pool


@pytest.fixture
def make_pool(shared_pool, folder):
    from coderuntime import RayPool

    def make(factory=None, **options):
        options = {"actors": 1, "actor_options": {"num_cpus": 0}} | options
        return RayPool(factory or partial(make_runtime, folder), **options)

    return make


@pytest.fixture
def book(tmp_path):
    made = Book(tmp_path / "book")
    yield made
    made.release()


@pytest.fixture
def meanwhile(book):
    with ThreadPoolExecutor(8) as executor:
        yield executor.submit
        book.release()
