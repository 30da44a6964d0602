"""Schemathesis over /openapi.json. FUZZ_EXAMPLES=1000 FUZZ_SEED=7 runs it for longer."""

import os
import subprocess
import sys

from tests.support.server import start_server


def test_generated_requests_cause_no_server_error(tiny_model, tmp_path):
    (tmp_path / "hooks.py").write_text(HOOKS)
    with start_server(f"m={tiny_model}", "--context", "256") as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--no-color"]
        command += ["--max-examples", os.environ.get("FUZZ_EXAMPLES", "20")]
        command += ["--seed", os.environ.get("FUZZ_SEED", "1"), "--generation-database", "none"]
        command += ["--suppress-health-check", "all", "--request-timeout", "120"]
        env = os.environ | {"SCHEMATHESIS_HOOKS": "hooks", "NO_PROXY": "127.0.0.1"}
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        print(result.stdout[-8000:], result.stderr[-2000:])
        assert result.returncode == 0
        assert "Traceback" not in server.log
        assert any(
            record["output_tokens"] for record in server.run_cli_json("audit", "--limit", "100000")
        )


# With a random model name, no request would reach a node.
HOOKS = """
import schemathesis

@schemathesis.hook
def before_call(context, case, **_):
    if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
        case.body |= {"model": "m", "version": None, "routing_key": None}
"""
