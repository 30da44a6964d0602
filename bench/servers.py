"""The command that launches each server, with its fastest settings for each case."""

import json
import os
import ssl
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from bench import lora
from bench.baselines import llama_cpp, runtimes
from bench.baselines.common import CACHE_DIRECTORY, run_command
from bench.cases import (
    EMBEDDING_MODEL,
    ISA_VARIANTS,
    RANDOM_HYBRID_MODEL,
    SMALL_MODEL,
    START_WORKLOAD,
    TRUNCATED_MODEL,
    Case,
)
from bench.machine import CORE_COUNT
from bench.model_info import ModelInfo
from bench.trial import Endpoint
from bench.workloads import STREAMING_WORKLOADS
from tiercel.client.transport import Credentials, JsonObject, post_json
from tiercel.ops import supported_isas

TIERCEL_NAME = "tiercel"  # A server whose name does not start with this is a baseline.
TIERCEL_EXECUTABLE = str(Path(sys.executable).with_name("tiercel"))


@dataclass(frozen=True)
class ServerConfig:
    command: list[str]  # launch_server appends `--port`.
    ready_path: str
    endpoint: Endpoint = field(default_factory=lambda: Endpoint(""))  # Its URL is set after launch.


def configure_tiercel(case: Case, model: ModelInfo, *flags: str) -> ServerConfig:
    # A separate home keeps the user's keys and deployments out of the benchmark.
    program = [TIERCEL_EXECUTABLE, "--home", str(CACHE_DIRECTORY / f"home-{case.variant}")]
    endpoint = Endpoint("")
    if case.variant == "tls":
        key = run_command(*program, "keys", "create", f"bench-{os.urandom(4).hex()}").strip()
        ssl_context = ssl.create_default_context(cadata=run_command(*program, "ca"))
        endpoint = Endpoint("", Credentials(key, ssl_context))
        flags += ("--tls",)
    elif case.variant == "adapter":
        endpoint = Endpoint("", extra_fields={"routing_key": "a"})
        flags += ("--adapter", f"a={lora.create_random_adapter(model, 0)}")
    elif case.variant == "draft":
        flags += ("--draft", SMALL_MODEL)
    elif case.variant:
        flags += ("--isa" if case.variant in ISA_VARIANTS else "--precision", case.variant)
    source = model.name
    if model.name in (RANDOM_HYBRID_MODEL, TRUNCATED_MODEL):
        # How often such a model repeats itself says nothing about a trained one.
        source, flags = f"{model.name}={model.directory}", (*flags, "--no-speculation")
    command = [*program, "serve", source, "--device", "cpu", *flags]
    return ServerConfig(command, "/readyz", endpoint)


def _get_llama_flags(case: Case, invert_flash_attention: bool) -> str:
    """Return the fastest of the llama-server settings that were tested.

    Memory-mapping the weights (the default) starts faster, and reading them (`-lm none`) prefills
    faster. Slots cannot share the KV cells of a prefix, so a unified KV cache has no benefit. Other
    batch sizes and KV cache types were no faster.
    """
    if case.workload == START_WORKLOAD:
        return "-np 1 -c 2048"
    if case.workload.startswith(("embed", "rerank")):
        return f"--{'rerank' if case.workload == 'rerank' else 'embedding'} -np 1 -c 512 -lm none"
    workload = STREAMING_WORKLOADS.get(case.workload)
    slot_count = workload.user_count * workload.choice_count if workload else 1
    context_size = slot_count * -(-workload.max_sequence_length // 256) * 256 if workload else 2048
    flash_attention = "on" if (case.workload == "agents") == invert_flash_attention else "off"
    flags = f"-np {slot_count} -c {context_size} -no-kvu -fa {flash_attention}"
    if case.workload.startswith(("single", "prefill", "crowd")):
        flags += " --ctx-checkpoints 0"  # No prefix is reused, so state snapshots only cost time.
    elif case.workload == "edit":
        flags += (
            " --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 16"
        )
    return f"{flags} -lm none"


def _configure_llama_server(
    case: Case, model: ModelInfo, invert_flash_attention: bool = False
) -> ServerConfig | None:
    if case.workload == "echo":  # llama-server does not return prompt logprobs.
        return None
    quantization = {"q4": "Q4_K_M", "bf16": "BF16"}.get(case.variant, "Q8_0")
    command = [
        str(llama_cpp.build_binary("llama-server")),
        *("--model", str(llama_cpp.convert_to_gguf(model, quantization)), "--alias", model.name),
        *("--threads", str(CORE_COUNT), "--fit", "off", "--no-ui"),
        # By default top_p is applied before temperature, which gives a different distribution.
        *("--samplers", "temperature;top_p"),
        # No workload repeats an old prompt, so saving idle slots to RAM would only cost time.
        *("--cache-ram", "0", "--slot-save-path", str(llama_cpp.CACHE_DIRECTORY)),
        *_get_llama_flags(case, invert_flash_attention).split(),
    ]
    if case.variant in ISA_VARIANTS:
        command = ["env", f"LD_LIBRARY_PATH={llama_cpp.build_isa_kernels(case.variant)}", *command]
    elif case.variant == "adapter":
        adapter_directory = lora.create_random_adapter(model, 0)
        command += ["--lora", str(llama_cpp.convert_adapter(model, adapter_directory))]
    return ServerConfig(command, "/health", Endpoint("", cache_prefix=_fill_llama_slots))


def _configure_llama_server_with_draft(case: Case, model: ModelInfo) -> ServerConfig | None:
    if case.variant != "draft" or not (config := _configure_llama_server(case, model)):
        return None
    draft_path = llama_cpp.convert_to_gguf(ModelInfo(SMALL_MODEL), "Q8_0")
    flags = ["--spec-type", "draft-simple", "--spec-draft-model", str(draft_path)]
    flags += ["--spec-draft-n-max", "1"]  # 2, 3 and 5 were slower, with a minimum probability too.
    return replace(config, command=[*config.command, *flags])


def _fill_llama_slots(endpoint: Endpoint, body: JsonObject, user_count: int) -> None:
    """Prefill slot 0, and copy its KV cache to the other slots instead of prefilling each."""
    endpoint.send_chats([body | {"id_slot": 0}], user_count=1)
    name = f"slot-{os.getpid()}"
    try:
        for slot in range(user_count):
            path = f"/slots/{slot}?action={'restore' if slot else 'save'}"
            with post_json(endpoint.url, path, {"filename": name}) as response:
                response.read()
    finally:
        (llama_cpp.CACHE_DIRECTORY / name).unlink(missing_ok=True)


def _configure_openvino(case: Case, model: ModelInfo) -> ServerConfig | None:
    if case.workload.startswith(("embed", "rerank")):
        return ServerConfig(runtimes.make_encoder_command(model, "openvino"), "/")
    workload = STREAMING_WORKLOADS.get(case.workload)
    # When limited to AVX2 on a CPU with wider vectors, OpenVINO finds no int8 matmul kernel.
    if case.workload != START_WORKLOAD and (
        not workload or workload.extra_fields or case.variant in ("adapter", "avx2", "avx2_vnni")
    ):
        return None
    weight_format = {"q4": "int4", "bf16": "fp16"}.get(case.variant, "int8")
    # These are the fastest settings tested. Larger steps and float32 arithmetic were no faster.
    properties: JsonObject = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}
    if case.workload.startswith("prefill"):
        # OpenVINO rejects a bf16 cache unless it may use bf16 instructions.
        has_bf16 = "avx512_bf16" in supported_isas() and case.variant not in ISA_VARIANTS
        properties = {"KV_CACHE_PRECISION": "bf16" if has_bf16 else "f32"}
    command = runtimes.make_decoder_command(
        model, weight_format, "--properties", json.dumps(properties)
    )
    if case.workload == "edit":
        command += ["--lookup", "16"]
    if case.variant == "avx512_vnni":
        command = ["env", "ONEDNN_MAX_CPU_ISA=AVX512_CORE_VNNI", *command]
    return ServerConfig(command, "/", Endpoint("", reports_cached_tokens=False))


def _configure_onnxruntime(case: Case, model: ModelInfo) -> ServerConfig | None:
    if model.name != EMBEDDING_MODEL:
        return None
    return ServerConfig(runtimes.make_encoder_command(model, "onnxruntime"), "/")


# A factory returns None for an unsupported case. Baselines run the `tls` variant without TLS.
SERVER_FACTORIES: dict[str, Callable[[Case, ModelInfo], ServerConfig | None]] = {
    TIERCEL_NAME: configure_tiercel,
    "llama-server": _configure_llama_server,
    "llama-server-draft": _configure_llama_server_with_draft,
    "openvino": _configure_openvino,
    "onnxruntime": _configure_onnxruntime,
}
DEFAULT_SERVERS = list(SERVER_FACTORIES)
# Which setting is faster depends on the model and the CPU, and the default was chosen on SmolLM2.
FAMILY_SERVERS = [TIERCEL_NAME, "llama-server", "llama-server-inverted-fa"]
SERVER_FACTORIES["llama-server-inverted-fa"] = lambda case, model: _configure_llama_server(
    case, model, invert_flash_attention=True
)
SERVER_FACTORIES["tiercel-no-speculation"] = lambda case, model: configure_tiercel(
    case, model, "--no-speculation"
)
SERVER_FACTORIES["tiercel-q4"] = lambda case, model: configure_tiercel(
    case._replace(variant="q4"), model
)
