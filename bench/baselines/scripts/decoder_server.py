"""Stream chat completions from OpenVINO GenAI's ContinuousBatchingPipeline."""

import argparse
import json
import queue
import threading
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import openvino
import openvino_genai as genai
from http_server import WriteFunction, run_server
from tokenizers import Tokenizer

parser = argparse.ArgumentParser()
parser.add_argument("directory")
parser.add_argument("--port", type=int)
parser.add_argument("--threads", type=int)
parser.add_argument("--lookup", type=int, default=0, help="tokens to draft from the prompt")
parser.add_argument("--properties", type=json.loads, default={})
arguments = parser.parse_args()

scheduler_config = genai.SchedulerConfig()
scheduler_config.cache_size = 3  # GB
scheduler_config.enable_prefix_caching = not arguments.lookup
properties = {"INFERENCE_NUM_THREADS": arguments.threads} | arguments.properties
properties |= {"prompt_lookup": True} if arguments.lookup else {}
pipeline = genai.ContinuousBatchingPipeline(
    arguments.directory, scheduler_config, "CPU", properties
)
template_tokenizer = pipeline.get_tokenizer()
tokenizer = Tokenizer.from_file(f"{arguments.directory}/tokenizer.json")


@dataclass
class Request:
    prompt: list[int]
    config: Any
    write: WriteFunction
    generated_count: int = 0
    done: threading.Event = field(default_factory=threading.Event)

    def send_event(self, **event: object) -> None:
        self.write(f"data: {json.dumps(event)}\n\n".encode())


request_queue: queue.SimpleQueue[Request] = queue.SimpleQueue()


def handle_request(body: dict[str, Any], write: WriteFunction) -> None:
    config = genai.GenerationConfig()
    config.max_new_tokens, config.ignore_eos = body["max_tokens"], True
    if body["temperature"]:
        config.do_sample = True
        config.temperature, config.top_p = body["temperature"], body["top_p"]
        config.rng_seed, config.num_return_sequences = body["seed"], body.get("n", 1)
    if arguments.lookup:
        config.num_assistant_tokens, config.max_ngram_size = arguments.lookup, 3
    text = template_tokenizer.apply_chat_template(body["messages"], True)
    request = Request(tokenizer.encode(text, add_special_tokens=False).ids, config, write)
    request_queue.put(request)
    request.done.wait()


def run_steps() -> None:
    running: dict[Any, Request] = {}
    request_ids = count()
    while True:
        while not running or not request_queue.empty():
            request = request_queue.get()
            prompt = openvino.Tensor(np.array([request.prompt]))
            running[pipeline.add_request(next(request_ids), prompt, request.config)] = request
        pipeline.step()
        for handle, request in list(running.items()):
            while handle.can_read():
                for output in handle.read().values():
                    request.generated_count += len(output.generated_ids)
                    request.send_event(
                        choices=[{"delta": {"content": tokenizer.decode(output.generated_ids)}}]
                    )
            if handle.get_status() != genai.GenerationStatus.RUNNING:
                usage = {
                    "prompt_tokens": len(request.prompt),
                    "completion_tokens": request.generated_count,
                }
                request.send_event(usage=usage)
                running.pop(handle).done.set()


threading.Thread(target=run_server, args=(arguments.port, handle_request), daemon=True).start()
run_steps()
