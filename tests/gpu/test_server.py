"""A server on the GPU. Tests that need several GPUs or a faulty one run only on the emulator."""

import pytest

from bench.random_models import save_tokenizer
from tests.support.architectures import save_random_model
from tests.support.gpu import requires_emulator
from tests.support.server import get_startup_error, start_server, wait_until

AUTO_DEVICE_ENV = {
    "TIERCEL_DEVICE": "auto",
    "TIERCEL_STEP_TOKENS": "64",
    "TIERCEL_MAX_RUNNING": "4",
}


@pytest.fixture(scope="module")
def model(gpu, tmp_path_factory):
    directory = save_random_model(tmp_path_factory.mktemp("model"), "llama", {"eos_token_id": 1000})
    save_tokenizer(directory, 1001)
    return f"m={directory}"


def request_completion(server, **fields):
    return server.post_request(prompt=[5, 6, 7], **{"max_tokens": 6, "temperature": 0} | fields)


def test_auto_device_serves_guided_request_at_q8(model):
    with start_server(model, env=AUTO_DEVICE_ENV) as server:
        assert "q8" in server.log
        assert "on cuda:0" in server.log
        response = request_completion(server, guided_choice=["at", "in"], logprobs=2).json()
        assert response["choices"][0]["text"] in ("at", "in")
        assert response["system_fingerprint"].startswith("q8-sm")
        assert "GiB free" in server.run_cli_json("nodes")[0]["device"]
        assert "agree with the CPU's" in server.run_cli("doctor")


@requires_emulator
def test_replica_per_gpu_and_node_restart_after_fault(model, tmp_path):
    fault_file = tmp_path / "fault"
    env = AUTO_DEVICE_ENV | {"EMULATOR_GPU_COUNT": "2", "EMULATOR_FAULT_FILE": str(fault_file)}
    with start_server(model, env=env) as server:
        wait_until(lambda: server.run_cli_json("models")[0]["ready"] == 2, 90)
        first, second = (node["device"] for node in server.run_cli_json("nodes"))
        assert first.startswith("cuda:0")
        assert first.endswith("41 C, 0 memory errors")
        assert second.startswith("cuda:1")
        expected_choices = request_completion(server).json()["choices"]

        body = {"model": "m", "prompt": [5], "max_tokens": 500, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as stream:
            lines = filter(None, stream.iter_lines())
            next(lines)
            fault_file.touch()
            *_, last_line = lines
        assert "Node " in last_line
        assert "an illegal memory access was encountered" in last_line
        assert request_completion(server).json()["choices"] == expected_choices
        wait_until(lambda: "restarting it" in server.log)
        wait_until(lambda: server.run_cli_json("models")[0]["ready"] == 2, 90)


@requires_emulator
@pytest.mark.parametrize(
    ("variable", "value", "expected_message"),
    [
        ("EMULATOR_FAULTY_TENSOR_CORES", "1", "self-check failed: bf16 matmul of 1 tokens differs"),
        ("EMULATOR_GPU_COUNT", "0", "no CUDA-capable device is detected"),
        ("EMULATOR_CAPABILITY", "75", "older than sm_80"),
        ("EMULATOR_FREE_MIB", "100", "not enough GPU memory"),
    ],
)
def test_unusable_gpu_gives_one_line_startup_error(
    model, monkeypatch, variable, value, expected_message
):
    monkeypatch.setenv(variable, value)
    assert expected_message in get_startup_error(model, "--device", "cuda")


@requires_emulator
def test_auto_device_falls_back_to_cpu_on_old_gpu(model):
    with start_server(model, env=AUTO_DEVICE_ENV | {"EMULATOR_CAPABILITY": "75"}) as server:
        assert "Using the CPU: cuda:0 (Emulated GPU, sm_75) is older" in server.log
        assert request_completion(server).json()["system_fingerprint"].startswith("q8-")
