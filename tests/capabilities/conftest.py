import pytest
from workspaces import Caller


@pytest.fixture
def open_db(runtime):
    sessions = []

    def open_(*capabilities, **options):
        sessions.append(runtime.session(capabilities=capabilities, **options))
        return Caller(sessions[-1], "db")

    yield open_
    for session in sessions:
        session.close()
