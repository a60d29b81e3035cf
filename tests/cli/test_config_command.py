TOOLS = """
from coderuntime import Capability
open("canary", "w").close()
tools = Capability("tools")

@tools.action
def one() -> int:
    return 1
"""


def test_a_project_file_loads_code_and_grants_only_while_trusted(cli, tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "coderuntime.toml").write_text('load = ["tools.py"]\npolicy.allow = ["*"]')
    refused = cli("run", "-c", "caps.tools.one()")
    assert (refused.status, (tmp_path / "canary").exists()) == (1, False)
    assert "coderuntime config trust" in refused.err
    assert "# project, untrusted: ignored" in cli("config").out

    assert 'policy.allow = ["*"]' in cli("config", "trust").err
    assert cli("run", "-c", "caps.tools.one()")._asdict() == {"status": 0, "out": "1\n", "err": ""}
    assert cli("config", "untrust", tmp_path).status == 0
    assert "untrusted" in cli("config").out


def test_each_value_is_printed_with_its_layer_and_without_secrets(cli, tmp_path, monkeypatch):
    (tmp_path / "coderuntime.toml").write_text(
        'limits.calls = 5\nmodel.name = "\\u001b"\nprofiles.p.model.mode = "json"\n'
        'capabilities.crm = { token = "s3cret", url = "https://me:s3cret@crm.test" }'
    )
    monkeypatch.setenv("CODERUNTIME_LIMITS_DEPTH", "7")
    flags = ["--profile", "p", "--memory-mb", "64"]
    rows = {row["key"]: (row["value"], row["layer"]) for row in cli("config", "--json", *flags).json}
    assert [rows[f"limits.{key}"] for key in ("cpu_seconds", "calls", "depth", "memory_mb")] == [
        (30, "default"),
        (5, "project"),
        (7, "environment"),
        (64, "flags"),
    ]
    assert rows["model.mode"] == ("json", "profile p")
    table = cli("config", *flags).out
    assert "# environment (CODERUNTIME_LIMITS_DEPTH)" in table
    assert "s3cret" not in table + str(rows)
    assert "\x1b" not in table
