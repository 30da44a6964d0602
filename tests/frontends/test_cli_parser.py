"""Command-line parsing, without running a command."""

import shlex
import subprocess
import sys

import pytest

from tiercel.cli.parser import _COMMANDS, parse_arguments


def parse_command(command):
    return vars(parse_arguments(shlex.split(command)))


@pytest.mark.parametrize("command", _COMMANDS)
def test_every_command_prints_help(command, capsys):
    with pytest.raises(SystemExit) as raised:
        parse_arguments([*command.split()[1:], "--help"])
    assert raised.value.code == 0
    assert f"usage: {command} " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("serve a --port 9000 b=c", {"TIERCEL_MODELS": ["a", "b=c"], "TIERCEL_PORT": "9000"}),
        ("serve m --adapter a=x --adapter b=y", {"TIERCEL_ADAPTER": ["a=x", "b=y"]}),
        ("serve --no-tls --home /h", {"TIERCEL_TLS": False, "TIERCEL_HOME": "/h"}),
        ("--home /h serve", {"home": "/h", "TIERCEL_HOME": None}),
        ("--home=/h deploy m", {"home": "/h", "default": True, "wait": True, "replicas": 1}),
        ("deploy m --version v2 --no-default", {"version": "v2", "default": False}),
        ("alias m canary", {"alias": "canary", "version": None}),
        ("keys create k --model a --model b --rpm 600", {"model": ["a", "b"], "rpm": 600}),
        ("audit --key prune --id r", {"key": "prune", "request_id": "r"}),
        ("cache prune --all", {"all": True, "unused": "30d"}),
        ("keys revoke -- -name", {"name": "-name"}),
        (
            "chat --temperature 0 --system '- Be brief.'",
            {"temperature": 0, "system": "- Be brief."},
        ),
    ],
)
def test_command_line_is_parsed(command, expected):
    parsed = parse_command(command)
    assert {name: parsed[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("command", "message_part"),
    [
        ("deploy m --replicas 251", "'251' is not an integer from 1 to 250"),
        ("keys create k --rpm 1.5", "--rpm: '1.5' is not an integer"),
        ("chat --temperature nan", "'nan' is not a number of at least 0"),
        ("audit --outcome good", "invalid choice: 'good'"),
        ("audit prune", "required: --before"),
        ("cache prune --al", "unrecognized arguments: --al"),
    ],
)
def test_invalid_argument_is_usage_error(command, message_part, capsys):
    with pytest.raises(SystemExit) as raised:
        parse_command(command)
    assert raised.value.code == 2
    assert message_part in capsys.readouterr().err


def test_chat_flags_override_environment(monkeypatch):
    monkeypatch.setenv("TIERCEL_URL", "http://localhost:1")
    monkeypatch.setenv("TIERCEL_API_KEY", "secret")
    parsed = parse_command("chat")
    assert (parsed["url"], parsed["key"]) == ("http://localhost:1", "secret")
    parsed = parse_command("chat --key other http://localhost:2")
    assert (parsed["url"], parsed["key"]) == ("http://localhost:2", "other")


def test_serve_imports_no_other_command():
    script = (
        "import sys; from tiercel.cli.parser import parse_arguments; "
        "parse_arguments(['serve']); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    cli_modules = {module for module in modules if module.startswith("tiercel.cli.")}
    assert cli_modules == {"tiercel.cli.parser", "tiercel.cli.serve", "tiercel.cli.setting_flags"}
