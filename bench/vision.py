"""Compare the time to first token with one photo against llama-server: `python -m bench.vision`.

Every request has a new 12-megapixel JPEG, so no cache applies, and the time includes uploading and
decoding it. The servers alternate, and each runs alone. llama-server runs with each of several
settings, and the fastest one counts.
"""

import argparse
import base64
import io
from statistics import median

import numpy as np
from PIL import Image

from bench.baselines import llama_cpp
from bench.cases import VISION_MODEL, Case
from bench.errors import BenchError
from bench.machine import CORE_COUNT
from bench.model_info import ModelInfo
from bench.process import launch_server
from bench.servers import TIERCEL_NAME, ServerConfig, configure_tiercel
from tiercel.client.timing import RequestTiming, time_chat_requests
from tiercel.client.transport import JsonObject

_PHOTO_SIZE = (4032, 3024)
_WARM_UP_SIZE = (512, 64)  # It has few tiles.
# The type of the vision tower's weights, and the value of --flash-attn.
_LLAMA_SETTINGS = [f"{dtype}/{fa}" for dtype in ("Q8_0", "BF16", "F16") for fa in ("on", "off")]
_DEFAULT_LLAMA_SETTINGS = _LLAMA_SETTINGS[:4]
_PROMPT_TOKENS_TOLERANCE = 8  # llama-server places newlines around the tiles differently.


def create_photo(size: tuple[int, int], seed: int) -> bytes:
    """Return a JPEG of smooth shapes with sensor noise, which compresses like a phone's photo."""
    random = np.random.default_rng(seed)
    shapes = Image.fromarray(random.integers(0, 240, (24, 32, 3), np.uint8)).resize(size)
    noise = random.integers(0, 16, (size[1], size[0], 1), np.uint8)
    photo = Image.fromarray(np.minimum(np.asarray(shapes), 240) + noise)
    photo.save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _create_body(model: ModelInfo, photo: bytes) -> JsonObject:
    url = f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Describe this photo."},
    ]
    messages = [{"role": "user", "content": content}]
    return {"model": model.name, "messages": messages, "max_tokens": 1, "temperature": 0}


def _configure_llama_server(model: ModelInfo, setting: str) -> ServerConfig:
    dtype, flash_attention = setting.split("/")
    command = [
        str(llama_cpp.build_binary("llama-server")),
        *("--model", str(llama_cpp.convert_to_gguf(model, "Q8_0")), "--alias", model.name),
        *("--mmproj", str(llama_cpp.convert_vision_tower(model, dtype))),
        *("--threads", str(CORE_COUNT), "-fa", flash_attention),
        *("--fit", "off", "--no-ui", "--cache-ram", "0", "-np", "1", "-c", "8192", "-lm", "none"),
    ]
    return ServerConfig(command, "/health")


def _time_request(config: ServerConfig, warm_up: JsonObject, body: JsonObject) -> RequestTiming:
    with launch_server(config.command, config.ready_path) as server:
        return time_chat_requests(server.url, [warm_up, body], users=1)[1]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.vision", description=__doc__)
    parser.add_argument("model", nargs="?", default=VISION_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--llama-settings",
        nargs="*",
        choices=_LLAMA_SETTINGS,
        default=_DEFAULT_LLAMA_SETTINGS,
        help="The type of the vision tower's weights, and whether flash attention is on.",
    )
    arguments = parser.parse_args()
    model = ModelInfo(arguments.model)
    configs = {TIERCEL_NAME: configure_tiercel(Case("vision", model.name), model)} | {
        f"llama-server {setting}": _configure_llama_server(model, setting)
        for setting in arguments.llama_settings
    }
    warm_up = _create_body(model, create_photo(_WARM_UP_SIZE, seed=0))
    seconds: dict[str, list[float]] = {name: [] for name in configs}
    token_counts: list[int] = []
    for index in range(arguments.rounds):
        body = _create_body(model, create_photo(_PHOTO_SIZE, seed=index + 1))
        for name, config in configs.items():
            timing = _time_request(config, warm_up, body)
            seconds[name].append(timing.text_times[0] - timing.start_time)
            token_counts.append(timing.prompt_tokens)
            print(f"{name}: {seconds[name][-1]:.2f} s, {token_counts[-1]} tokens", flush=True)
            if max(token_counts) - min(token_counts) > _PROMPT_TOKENS_TOLERANCE:
                raise BenchError(f"the servers' prompt lengths differ: {token_counts}")
    medians = {name: median(values) for name, values in seconds.items()}
    tiercel_seconds = medians.pop(TIERCEL_NAME)
    print(f"Median time to first token: {TIERCEL_NAME} {tiercel_seconds:.2f} s")
    if medians:
        name = min(medians, key=medians.__getitem__)
        print(f"Fastest baseline: {name} {medians[name]:.2f} s")
        print(f"Tiercel takes {tiercel_seconds / medians[name]:.2f} of its time")


if __name__ == "__main__":
    main()
