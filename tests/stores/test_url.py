import pickle
from pathlib import Path

import pytest

from coderuntime import ConfigError
from coderuntime.stores.url import DatabaseUrl, is_url


@pytest.mark.parametrize(
    ("given", "shown", "password"),
    [
        ("postgresql://u:hunter2@h:5432/db", "postgresql://u@h:5432/db", "hunter2"),
        ("postgres://u:hun%40ter%2F@h/db\n", "postgresql://u@h/db", "hun@ter/"),
        ("postgresql+psycopg://u:hun@t/e?r#@h/db", "postgresql://u@h/db", "hun@t/e?r#"),
        ("postgresql://u:12/hunter@h/db", "postgresql://u@h/db", "12/hunter"),
        ("postgresql://h/db?password=hun@ter&user=u@x", "postgresql://h/db?user=u@x", "hun@ter"),
        ("postgresql://u:hunter@[::1]:1,b:2/db/", "postgresql://u@[::1]:1,b:2/db", "hunter"),
        ("postgresql:///db?host=/run/pg&password=a+b%26", "postgresql:///db?host=/run/pg", "a+b&"),
        ("postgresql://:hunter@h", "postgresql://h/", "hunter"),
    ],
)
def test_the_password_is_no_part_of_the_text(given, shown, password):
    url = pickle.loads(pickle.dumps(DatabaseUrl.parse(given)))
    assert (url, repr(url), url.conninfo, url.secrets) == (shown, repr(shown), shown, {"password": password})
    assert DatabaseUrl.parse(url.of("s.jsonl")).entry == "s.jsonl"
    assert DatabaseUrl.parse(url.of("s.jsonl")) == url


@pytest.mark.parametrize(
    "given",
    [
        "mysql://u:hunter@h/db",
        "postgresql://u:hunter/db",
        "postgresql://u:12?a=hunter@h/db",
        "postgresql://h/db?password=a&hunter",
        "postgresql://u:hunter@h/db?pool_size=0",
        "postgresql://u:hunter@h/db?lease_seconds=nan",
        "host=h password=hunter",
        Path("postgresql://u:hunter@h/db"),
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(given):
    assert is_url(given)
    with pytest.raises(ConfigError) as caught:
        DatabaseUrl.parse(given)
    assert "hunter" not in str(caught.value)


def test_our_own_settings_do_not_reach_libpq():
    url = DatabaseUrl.parse("postgresql://h/db?pool_size=2&sslmode=require&lease_seconds=1.5")
    assert (url.conninfo, url.pool_size, url.lease_seconds) == ("postgresql://h/db?sslmode=require", 2, 1.5)


def test_a_folder_is_no_url():
    assert not any(map(is_url, ["logs", "postgres", "postgresql/logs", "C:/logs", "/a/b://c", "a=b", None]))
