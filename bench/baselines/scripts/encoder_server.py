"""Serve embeddings or reranking from an int8 BERT model with OpenVINO or ONNX Runtime."""

import argparse
import base64
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from http_server import WriteFunction, run_server
from tokenizers import Encoding, Tokenizer

parser = argparse.ArgumentParser()
parser.add_argument("runtime", choices=["openvino", "onnxruntime"])
parser.add_argument("directory")
parser.add_argument("--port", type=int)
parser.add_argument("--threads", type=int)
parser.add_argument("--batch", type=int, help="texts per batch; texts are sorted by length")
arguments = parser.parse_args()

tokenizer = Tokenizer.from_file(f"{arguments.directory}/tokenizer.json")
tokenizer.no_padding()
tokenizer.no_truncation()
InferFunction = Callable[[dict[str, Any]], Any]


def load_model(stream_count: int) -> InferFunction:
    """Return an inference function for `stream_count` concurrent callers that share the cores."""
    if arguments.runtime == "openvino":
        import openvino

        properties = {"INFERENCE_NUM_THREADS": arguments.threads, "NUM_STREAMS": stream_count}
        model = openvino.Core().compile_model(f"{arguments.directory}/model.xml", "CPU", properties)
        idle_requests = [model.create_infer_request() for _ in range(stream_count)]

        def infer(inputs: dict[str, Any]) -> Any:
            request = idle_requests.pop()
            result = request.infer(inputs)[0]
            idle_requests.append(request)
            return result

        return infer
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads // stream_count
    session = onnxruntime.InferenceSession(f"{arguments.directory}/model.onnx", options)
    return lambda inputs: session.run(None, inputs)[0]


infer_single, infer_concurrent, pool = (
    load_model(1),
    load_model(arguments.threads),
    ThreadPoolExecutor(arguments.threads),
)


def encode_batch(infer: InferFunction, texts: list[Encoding]) -> Any:
    for text in texts:
        text.pad(max(map(len, texts)))
    mask = np.array([text.attention_mask for text in texts])
    ids, types = np.array([text.ids for text in texts]), np.array([text.type_ids for text in texts])
    states = infer({"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
    if states.ndim == 2:
        return states[:, 0]
    sums = (mask[:, None].astype(np.float32) @ states)[:, 0]
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def handle_request(body: dict[str, Any], write: WriteFunction) -> None:
    texts = tokenizer.encode_batch_fast(
        body.get("input") or [(body["query"], document) for document in body["documents"]]
    )
    order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
    batch_size = arguments.batch
    batches = [
        [texts[i] for i in order[start : start + batch_size]]
        for start in range(0, len(order), batch_size)
    ]
    if len(batches) == 1:
        results = encode_batch(infer_single, batches[0])
    else:
        results = np.concatenate(
            list(pool.map(lambda batch: encode_batch(infer_concurrent, batch), batches))
        )
    pairs = sorted(zip(order, results, strict=True))
    if "input" in body:
        response = {
            "data": [
                {"index": i, "embedding": base64.b64encode(vector).decode()} for i, vector in pairs
            ]
        }
    else:
        response = {
            "results": [{"index": i, "relevance_score": float(score)} for i, score in pairs]
        }
    write(json.dumps(response).encode())


run_server(arguments.port, handle_request)
