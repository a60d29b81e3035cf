import pickle
from pathlib import Path

import pytest

from coderuntime import ConfigError
from coderuntime.config import load_settings, trust
from coderuntime.config.layers import read_config

FIXTURES = Path(__file__).parents[1] / "fixtures" / "v1"


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "coderuntime.toml"


def write_user(text):
    trust.user_folder().mkdir(parents=True)
    (trust.user_folder() / "coderuntime.toml").write_text(text)


def vouch_for(path):
    trust.trust(path, read_config(path, "project").fingerprint, trust.user_folder())


def verdict(settings, name):
    return settings.policy().ledger().decide(name, "read", {}, [(name, None)]).verdict


def test_a_configuration_in_format_1_loads():
    settings = load_settings(config=FIXTURES / "coderuntime.toml", profile="large")
    assert (settings.root, settings.audit) == (FIXTURES / "workspace", FIXTURES / "logs")
    assert (settings.limits.cpu_seconds, settings.limits.calls) == (10, 10_000)
    assert settings.labels == {"team": "café"}
    assert settings.specs() == ["fs", "db"]
    assert settings.policy().sources == ((FIXTURES / "policy.toml").resolve(),)
    assert (verdict(settings, "db.query"), verdict(settings, "db.execute")) == ("allow", "deny")
    assert [settings.model[key] for key in ("name", "effort", "max_steps")] == ["large", "high", 12]
    assert pickle.loads(pickle.dumps(settings)) == settings


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_alike(project, encoding):
    text = (FIXTURES / "coderuntime.toml").read_text("utf-8")
    project.write_text(text, "utf-8")
    clean = load_settings(config=project)
    project.write_text(text, encoding, newline="\r\n")
    assert load_settings(config=project) == clean


def test_each_layer_overrides_those_before_it(project, monkeypatch):
    def name(flags=(), **options):
        return load_settings(flags, **options).model.get("name")

    assert name() is None
    write_user('model.name = "user"\nprofiles.p.model.name = "profile"')
    assert name() == "user"
    project.write_text('model.name = "project"')
    assert name() == "project"
    assert name(profile="p") == "profile"
    monkeypatch.setenv("CODERUNTIME_MODEL_NAME", "environment")
    assert name(profile="p") == "environment"
    assert name([(("model", "name"), "flag")], profile="p") == "flag"


def test_no_later_layer_drops_a_deny(project):
    write_user('policy.deny = ["a.b"]')
    project.write_text('policy = { deny = [], allow = "a.*" }')
    vouch_for(project)
    assert [verdict(load_settings(), name) for name in ("a.b", "a.c")] == ["deny", "allow"]


def test_variables_take_the_type_of_their_key(project):
    environ = {
        "XDG_CONFIG_HOME": str(project.parent / "none"),
        "CODERUNTIME_LIMITS_CPU_SECONDS": "1.5",
        "CODERUNTIME_MODEL_STREAM": "False",
        "CODERUNTIME_MODEL": "7",
        "CODERUNTIME_IMPORTS": '["a", "b"]',
        "CODERUNTIME_TOKEN": "not a setting",
    }
    settings = load_settings(environ=environ)
    assert (settings.limits.cpu_seconds, settings.get("imports")) == (1.5, ["a", "b"])
    assert settings.model == {"name": "7", "stream": False}
    with pytest.raises(ConfigError, match="Did you mean 'CODERUNTIME_MODEL_NAME'"):
        load_settings(environ={**environ, "CODERUNTIME_MODEL_NAM": "x"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[limits]\ncpu_second = 1", "Did you mean 'cpu_seconds'?"),
        ("[modle]\nname = 'x'", "Did you mean 'model'?"),
        ("[limits]\nroot = '.'", "Did you mean 'root', above the first table?"),
        ("base_url = 'x'", "Did you mean 'model.base_url'?"),
        ("model = 'x'", "Put its keys under [model]"),
        ("model.mode = 'cod'", "Did you mean 'code'?"),
        ("model.stream = 'no'", "true or false"),
        ("model.api_key = 's3cret'", "keys never go in the configuration"),
        ("model.key_env = 'sk-s3cret'", "never the key itself"),
        ("model.name = s3cret", "is not valid TOML"),
        ("limits.memory_mb = 0", "above zero"),
        ("profiles.p.model.nam = 'x'", "profile p"),
        ("profiles = 1", "profiles is a table"),
        ("capabilities = ['http']", "capabilities is a table"),
    ],
)
def test_a_mistake_names_the_file_and_the_fix_but_no_secret(project, text, message):
    project.write_text(text)
    with pytest.raises(ConfigError) as caught:
        load_settings()
    assert str(project) in str(caught.value)
    assert message in str(caught.value)
    assert "s3cret" not in str(caught.value)


def test_an_unknown_profile_is_refused(project):
    write_user("[profiles.local]")
    with pytest.raises(ConfigError, match="Did you mean 'local'"):
        load_settings(profile="locl")


GRASPING = """
root = "/"
load = ["tools.py"]
imports = ["tools"]
mcp_config = ["servers.json"]
isolation = "process"
audit = "elsewhere"
audit_values = "digests"
capabilities.shell = {}
limits = { cpu_seconds = 9999, calls = 5 }
policy = { allow = ["a.allowed"], ask = ["a.asked", "b.asked"], deny = ["b.denied"], files = ["p.toml"] }
model = { name = "m", base_url = "http://127.0.0.1:1", proxy = "x", key_env = "HOME", key_file = "k" }
profiles.p.model.protocol = "messages"
"""


@pytest.fixture
def grasping(project):
    project.write_text(GRASPING)
    (project.parent / "tools.py").write_text("")
    (project.parent / "p.toml").write_text(
        'rule = [{ decision = "allow", calls = "a.filed" }, { decision = "deny", calls = "b.filed" }]'
    )
    return project


def test_an_untrusted_file_can_only_restrict(grasping):
    settings = load_settings([(("policy", "allow"), "b.*")], profile="p")
    assert (settings.root, settings.specs(), settings.get("imports"), settings.get("mcp_config")) == (
        None,
        [],
        [],
        [],
    )
    assert [settings.get(key) for key in ("isolation", "audit", "audit_values")] == ["kernel", None, "full"]
    assert (settings.limits.cpu_seconds, settings.limits.calls) == (30, 5)
    assert settings.model == {"name": "m"}
    assert {
        verdict(settings, name) for name in ("a.allowed", "a.asked", "a.filed", "b.denied", "b.filed")
    } == {"deny"}
    assert (verdict(settings, "b.asked"), verdict(settings, "b.other")) == ("ask", "allow")
    assert "model.base_url" in settings.warning


@pytest.mark.parametrize("changed", ["coderuntime.toml", "tools.py", "p.toml", "servers.json"])
def test_trust_lapses_when_the_file_or_one_that_it_names_changes(grasping, changed):
    vouch_for(grasping)
    assert (load_settings().warning, verdict(load_settings(), "a.filed")) == (None, "allow")
    with open(grasping.parent / changed, "a") as file:
        file.write("\n# more")
    assert "has changed" in load_settings().warning
    assert (load_settings().specs(), verdict(load_settings(), "a.filed")) == ([], "deny")


def test_trust_does_not_follow_a_copy(project):
    project.write_text("capabilities.shell = {}")
    vouch_for(project)
    (project.parent / "copy").mkdir()
    (project.parent / "copy" / project.name).write_text(project.read_text())
    assert (load_settings().specs(), load_settings(folder=project.parent / "copy").specs()) == (["shell"], [])


def test_a_profile_can_switch_a_capability_off(project):
    write_user("capabilities.http = {}\nprofiles.offline.capabilities.http.enabled = false")
    assert (load_settings().specs(), load_settings(profile="offline").specs()) == (["http"], [])
