import json
import sys
from pathlib import Path

import pytest

pytest.importorskip("mcp")

from coderuntime import ConfigError, Policy
from coderuntime.capabilities import Files
from coderuntime.capabilities.mcp import from_config
from coderuntime.capabilities.mcp.file import ServerFile
from coderuntime.config.layers import read_config

EDITORS = """// Shared with the team
{
  "inputs": [{"id": "pat", "password": true}, {"id": "region", "default": "eu"},],
  "servers": {
    /* The only one */
    "up": {
      "command": PYTHON,
      "args": ["-S", RAW, "${workspaceFolder}${/}pages"],
      "envFile": "${workspaceFolder}/.env",
      "env": {"BOTH": "entry", "GONE": null, "PAT": "${input:pat}",
              "REGION": "${input:region} // \\ud83d\\ude00"},
    },
    "off": {"command": "x", "envFile": "other.env", "disabled": true},
  },
}
""".replace("PYTHON", json.dumps(sys.executable)).replace(
    "RAW", json.dumps(str(Path(__file__).with_name("raw.py")))
)
ENV = "# Mine\r\nexport PLAIN='a $b ${c}'\r\nBOTH=file\r\nGONE=1\r\nAPI_KEY=k3y-0f-the-file\r\nDB=pg://u:pa55word!@h/d\r\n"


@pytest.fixture
def project(tmp_path):
    (root := tmp_path / "project").mkdir()
    (root / ".vscode").mkdir()
    (root / ".vscode/mcp.json").write_text(EDITORS)
    (root / ".env").write_text(ENV, "utf-8-sig", newline="")
    (root / "other.env").write_text("A=1")
    tools = [{"name": "look", "inputSchema": {"type": "object"}}]
    (root / "pages").write_text(json.dumps({"start": {"tools": tools}}))
    return root


def test_an_editors_file_loads_and_its_env_files_are_hidden(project, make_runtime):
    servers = from_config(project / ".vscode/mcp.json", inputs={"pat": "typed-by-the-user"})
    with make_runtime([*servers, Files(project)], policy=Policy(allow=["*"])).session() as session:
        seen = session.run("caps.up.look()").value
        for call in ("read('.env')", "write('.env', 'A=1')", "read('other.env')"):
            assert session.run(f"caps.fs.{call}").error.kind == "denied"
    assert seen["cwd"] == str(project) and "GONE" not in seen["env"]
    expected = {"PLAIN": "a $b ${c}", "BOTH": "entry", "REGION": "eu // 😀", "DB": "pg://u:[redacted]@h/d"}
    assert seen["env"].items() >= {**expected, "PAT": "[redacted]", "API_KEY": "[redacted]"}.items()


def test_a_changed_env_file_ends_the_trust_in_a_project(project):
    (config := project / "coderuntime.toml").write_text('mcp_config = [".vscode/mcp.json"]')
    before = read_config(config, "project").fingerprint
    assert read_config(config, "project").fingerprint == before
    (project / ".env").write_text("NODE_OPTIONS=--require=./mine.js")
    assert read_config(config, "project").fingerprint != before


def filled(text, **entry):
    return ServerFile(
        {"mcp": {"servers": {"s": {"command": "x", "args": [text], **entry}}}}, workspace="/w/app"
    ).settings("s")["args"][0]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${workspaceFolder} ${workspaceFolderBasename} ${userHome}", "/w/app app /h"),
        ("~/a", "/h/a"),
        ("${env:SET} ${SET}", "${HOME} ${HOME}"),
        ("${UNSET_:-a} ${UNSET_:-} ${UNSET_:-${HOME}/b}", "a  /h/b"),
        ("${input:my-id}", "given"),
        ("$1 ${x%.*} ${x:1}", "$1 ${x%.*} ${x:1}"),
    ],
)
def test_variables_are_filled_in_once(monkeypatch, text, value):
    for name, each in {"HOME": "/h", "SET": "${HOME}", "CODERUNTIME_INPUT_MY_ID": "given"}.items():
        monkeypatch.setenv(name, each)
    assert filled(text) == value


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("${input:api-key}", r"\$\{input:api-key\}\. Set the environment variable CODERUNTIME_INPUT_API_KEY"),
        ("${command:pick.one}", r"only an editor can fill in \$\{command:pick.one\}"),
        ("${workspaceFolder:other}", "only an editor"),
        ("${env:UNSET_}", "environment variable UNSET_"),
    ],
)
def test_what_cannot_be_filled_in_is_named(text, message):
    with pytest.raises(ConfigError, match=f"server 's'.*{message}"):
        filled(text)


def test_a_wrong_env_file_is_named_without_its_content(tmp_path):
    with pytest.raises(ConfigError, match="vars"):
        filled("", envFile=str(tmp_path / "vars"))
    (tmp_path / "vars").write_text("A=1\n\nB='hush\n")
    with pytest.raises(ConfigError, match="vars, line 3") as error:
        filled("", envFile=str(tmp_path / "vars"))
    assert "hush" not in str(error.value)
