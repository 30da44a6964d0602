"""Real coding agents make a tool call and return its result. `tests/agents/run` runs this file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scripted_model import CHAT_TEMPLATE, save_scripted_model
from tests.support.server import start_server

PACKAGE_DIRECTORY = Path(__file__).parents[2] / "build/agents"
NOTE, ANSWER = "kestrel", "The note arrived."
PATCH = f'*** Begin Patch\n*** Add File: {NOTE}.txt\n+a "quoted" \\ line\n*** End Patch\n'
# The tool call that the model makes, by a word in the last message.
CALLS = {
    "use_exec": ("exec_command", {"cmd": "cat note.txt"}),
    "use_namespace": ("mcp__notes__read_note", {}),
    "use_patch": ("apply_patch", {"input": PATCH}),
    "use_read": ("read", {"filePath": "note.txt"}),
    "use_function": ("read_note", {}),
}
SCRIPTS = {NOTE: [ANSWER], "other": ["The tool's result is missing."]} | {
    word: [
        f"I will {word}.",
        f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>",
    ]
    for word, (name, arguments) in CALLS.items()
}
TEMPLATE = CHAT_TEMPLATE.partition("{%- if add_generation_prompt %}")[0] + (
    "<|im_start|>assistant\n"
    "<go:{{ WORDS | select('in', messages[-1].content) | first | default('other') }}>"
).replace("WORDS", json.dumps(list(SCRIPTS)))

CODEX_CONFIG = """
model = "scripted"
model_provider = "tiercel"
model_context_window = 32768
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
otel = {{ exporter = "none", metrics_exporter = "none", trace_exporter = "none" }}
mcp_servers.notes = {{ command = {python}, args = {mcp_arguments} }}

[features]
apps = false
plugins = false
remote_plugin = false
statsig_gates = false
api_key_model_discovery = false
daemon_auto_start = false
unbounded_connection_retries = false
view_image = false

[model_providers.tiercel]
name = "Tiercel"
base_url = "{url}/v1"
request_max_retries = 0
stream_max_retries = 0
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = save_scripted_model(tmp_path_factory.mktemp("agent"), SCRIPTS, TEMPLATE)
    with start_server(f"scripted={directory}") as server:
        yield server
        assert {record["outcome"] for record in server.run_cli_json("audit")} == {"ok"}


@pytest.fixture
def run_agent(tmp_path):
    """Run a command in a project that has note.txt, with an empty home and environment."""
    (tmp_path / "project").mkdir()
    (tmp_path / "project/note.txt").write_text(NOTE)

    def run_command(*command, **variables):
        path = f"{PACKAGE_DIRECTORY}/node_modules/.bin:{os.environ['PATH']}"
        result = subprocess.run(
            list(map(str, command)),
            cwd=tmp_path / "project",
            env={"PATH": path, "HOME": str(tmp_path), "DO_NOT_TRACK": "1"} | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(result.stderr)
        assert result.returncode == 0
        return result.stdout.strip()

    return run_command


@pytest.fixture
def run_codex(server, run_agent, tmp_path):
    mcp_arguments = json.dumps([str(Path(__file__).with_name("mcp_server.py")), NOTE])
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(
        CODEX_CONFIG.format(
            url=server.url, python=json.dumps(sys.executable), mcp_arguments=mcp_arguments
        )
    )
    # The model can only run the commands in CALLS, so the test does not need Codex's sandbox.
    flags = ("--skip-git-repo-check", "--sandbox", "danger-full-access")
    return lambda *arguments: run_agent("codex", "exec", *flags, *arguments)


@pytest.mark.parametrize("prompt", ["use_exec", "use_namespace"])
def test_codex_calls_tool(run_codex, prompt):
    assert run_codex(prompt) == ANSWER


def test_codex_applies_patch_from_custom_tool(run_codex, tmp_path):
    # Codex offers apply_patch as a custom tool only to a model whose catalog entry asks for it.
    entry = {
        **{"slug": "scripted", "display_name": "scripted", "base_instructions": "Edit files."},
        **{"apply_patch_tool_type": "freeform", "shell_type": "unified_exec", "priority": 0},
        **{"visibility": "list", "supported_in_api": True, "support_verbosity": False},
        **{"supported_reasoning_levels": [], "experimental_supported_tools": []},
        "truncation_policy": {"mode": "bytes", "limit": 10_000},
    }
    (tmp_path / "models.json").write_text(json.dumps({"models": [entry]}))
    assert (
        run_codex("--config", f"model_catalog_json={tmp_path}/models.json", "use_patch") == ANSWER
    )
    assert (tmp_path / f"project/{NOTE}.txt").read_text() == 'a "quoted" \\ line\n'


def test_opencode_calls_tool(server, run_agent):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{server.url}/v1"},
        "models": {"scripted": {"limit": {"context": 32768, "output": 1024}}},
    }
    config = {"provider": {"tiercel": provider}, "enabled_providers": ["tiercel"]}
    config |= {"model": "tiercel/scripted", "share": "disabled", "autoupdate": False}
    features = ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "EXTERNAL_SKILLS")
    output = run_agent(
        *("opencode", "run", "use_read"),
        **{f"OPENCODE_DISABLE_{feature}": "1" for feature in features},
        OPENCODE_CONFIG_CONTENT=json.dumps(config),
        OPENCODE_PURE="1",
        npm_config_offline="true",  # It would install its plugin library in the background.
    )
    assert output.endswith(ANSWER)


def test_ai_sdk_calls_tool_in_two_turns(server, run_agent):
    output = run_agent(
        "node", PACKAGE_DIRECTORY / "ai_sdk.js", f"{server.url}/v1", "use_function", NOTE
    )
    assert json.loads(output) == [ANSWER, ANSWER]
