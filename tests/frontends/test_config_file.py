"""Reading the configuration file, without a server."""

import codecs
import os
import re
import tomllib
from pathlib import Path

import msgspec
import pytest

from tests.support.server import run_cli
from tiercel.errors import StartError
from tiercel.model_spec import ModelSpec
from tiercel.rpc.nodes import Assignment, WeightsSpec
from tiercel.settings import SETTING_FIELDS, Settings

TWO_MODELS = """
context = 4096
precision = "q4"

[models.chat]
source = "org/big"
context = 32768
kv-mib = 512
draft = "org/small"
precision = "bf16"
adapter = { sql = "org/lora" }
preload = true

[models."org/other"]
"""
CHAT_WEIGHTS = WeightsSpec(
    "org/big", "bf16", {"sql": "org/lora"}, False, "org/small", {"context": 32768, "kv_mib": 512}
)


@pytest.fixture
def read_settings(tmp_path, monkeypatch):
    """Return a function that reads the settings from a file's content and some variables."""

    def read_settings(content, **variables):
        path = tmp_path / "tiercel.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        for name in ("home", "cache", "device"):
            monkeypatch.delenv(f"TIERCEL_{name.upper()}", raising=False)
        for name, value in ({"config": str(path)} | variables).items():
            monkeypatch.setenv(f"TIERCEL_{name.upper()}", value)
        return Settings.from_environment()

    return read_settings


def get_weights(settings):
    return {entry.model: entry.weights for entry in Assignment.from_settings(settings)}


def test_file_holds_every_setting(read_settings):
    expected = Settings(port=1, tls=True)
    fields = set(SETTING_FIELDS) - {"config", "models"}
    lines = [f"{name} = {msgspec.json.encode(getattr(expected, name)).decode()}" for name in fields]
    assert msgspec.structs.replace(read_settings("\n".join(lines)), config="") == expected


def test_documented_example_is_valid(read_settings):
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    example = re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1]
    assert list(get_weights(read_settings(example))) == list(tomllib.loads(example)["models"])


def test_variable_overrides_file_unless_empty(read_settings):
    settings = read_settings("port = 1\nworkers = 2\nmtp = false", port="3", workers="")
    assert (settings.port, settings.workers, settings.mtp, settings.vision) == (3, 2, False, True)


def test_table_overrides_server_settings(read_settings):
    settings = read_settings(TWO_MODELS, context="2048", precision="q8")
    assert get_weights(settings) == {
        "chat": CHAT_WEIGHTS,
        "org/other": WeightsSpec("org/other", "q8"),
    }
    assert settings.context == 2048


@pytest.mark.parametrize(
    ("variables", "name", "changes"),
    [
        ({"models": "chat"}, "chat", {}),
        ({"models": "alias=chat"}, "alias", {}),
        ({"models": "chat=org/new"}, "chat", {"source": "org/new"}),
        ({"models": "chat", "draft": "org/tiny"}, "chat", {"draft": "org/tiny"}),
        (
            {"models": "chat", "merge_adapter": "a=b"},
            "chat",
            {"adapters": {"a": "b"}, "merged": True},
        ),
        ({"on_demand": "true"}, "chat", {}),
    ],
)
def test_command_line_selects_and_overrides_tables(read_settings, variables, name, changes):
    expected = {name: msgspec.structs.replace(CHAT_WEIGHTS, **changes)}
    assert get_weights(read_settings(TWO_MODELS, **variables)) == expected


def test_lists_are_arrays_or_comma_separated(read_settings):
    settings = read_settings(
        """
        models = ["org/a", "b=org/b"]
        draft = "b=org/c"
        image_hosts = ["one.example", "two.example:81"]
        """
    )
    assert settings.parse_image_hosts() == {("one.example", None), ("two.example", 81)}
    assert settings.parse_model_specs() == [
        ModelSpec("org/a", "org/a"),
        ModelSpec("b", "org/b", draft="org/c"),
    ]


def test_paths_are_relative_to_file(read_settings, tmp_path, monkeypatch):
    (tmp_path / "weights/a,b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path.parent)
    settings = read_settings(
        """
        home = "state"
        cache = "~/packed"
        tls_cert = "/etc/cert.pem"
        database_url = "sqlite:///other.db"
        [models."weights/a,b"]
        draft = "./absent"
        adapter = { local = "weights", hub = "org/lora" }
        """,
        config=f"{tmp_path.name}/tiercel.toml",
    )
    assert (settings.home, settings.tls_cert) == (f"{tmp_path}/state", "/etc/cert.pem")
    assert settings.cache == f"{Path.home()}/packed"
    assert settings.database_url == f"sqlite:///{tmp_path}/other.db"
    adapters = {"local": f"{tmp_path}/weights", "hub": "org/lora"}
    assert settings.parse_model_specs() == [
        ModelSpec("weights/a,b", f"{tmp_path}/weights/a,b", adapters, draft=f"{tmp_path}/absent")
    ]


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_byte_order_mark_and_crlf_are_accepted(read_settings, mark, encoding):
    text = 'port = 1 # café\r\n\r\n[models."héron"]\r\nsource = "org/m"'
    settings = read_settings(mark + text.encode(encoding))
    assert (settings.port, get_weights(settings)) == (1, {"héron": WeightsSpec("org/m")})


@pytest.mark.parametrize(
    ("content", "message_part"),
    [
        ("contxt = 1", "unknown key 'contxt'; did you mean context?"),
        ("[model.a]", "unknown key 'model'; did you mean models?"),
        ("[models.a]\nkv_mb = 1", "'kv_mb' in [models.\"a\"]; did you mean kv_mib?"),
        ("[models.a]\nadapters = { b = 'c' }", "did you mean adapter?"),
        ("[models.a]\nport = 1", "move it above the first table"),
        ("source = 'a'", "it belongs in a [models.NAME] table"),
        ("api_key = 'secret'", "TIERCEL_API_KEY"),
        ("[models.qwen2.5]", "quote a model name"),
        ("[models.org/m]", "(at line 1, column 12); quote a model name"),
        ("port = 1\nhost = localhost", "not valid TOML: Invalid value (at line 2"),
        ("port = 70000", "port is not valid: Expected `int` <= 65535"),
        ("database_url = ['secret']", "database_url is not valid: Expected `str`"),
        ("[models.a]\ncontext = '8k'", 'context in [models."a"] is not valid: Expected `int`'),
        (f"[models.a]\nkv_mib = {2**64}", "kv_mib in"),
        ("[models.a]\nprecision = 'int8'", "precision in"),
        ("[models.a]\nadapter = { 'b c' = 'd' }", "[models.\"a\"]: 'b c' is not valid"),
        ("[models]\na = 'org/m'", '[models."a"] must be a table'),
        ("[models.'']", "needs a name"),
        ("models = ['a=b', 'a=c']", "the same name"),
        ("kv_mib = 1\nkv-mib = 2", "kv_mib and kv-mib are the same setting"),
        ("cors_origins = ['*']", "cors_origins cannot contain '*'"),
        ("idle_timeout = 'soon'", "idle_timeout cannot be 'soon'"),
        ('home = "a\\u0000"', "home cannot contain a NUL"),
        ("\n# café".encode("cp1252"), "line 2 is not UTF-8"),
        pytest.param("#" * (2**20 + 1), "exceeds 1 MiB", id="large"),
        pytest.param("port = " + "[" * 5000, "not valid TOML", id="nested"),
    ],
)
def test_error_names_file_and_key(read_settings, tmp_path, content, message_part):
    with pytest.raises(StartError) as raised:
        read_settings(content)
    assert str(raised.value).startswith(f"{tmp_path}/tiercel.toml: ")
    assert message_part in str(raised.value)
    assert "secret" not in str(raised.value)


def test_invalid_variable_is_not_attributed_to_file(read_settings):
    with pytest.raises(StartError, match=r"^--port \(TIERCEL_PORT\) cannot be 'x'"):
        read_settings("port = 1", port="x")


def test_admin_commands_read_file(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "TIERCEL_HOME"}
    path = tmp_path / "tiercel.toml"
    error = run_cli(env, "--config", path, "keys", "list", expect_failure=True)
    assert f"{path}: cannot read the configuration file: No such file" in error
    path.write_text('home = "state"')
    run_cli(env, "--config", path, "keys", "list")
    assert (tmp_path / "state/tiercel.db").exists()
