"""Drives the engine without a server."""

import itertools
import os
import select
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tiercel import _engine
from tiercel.models.architectures import read_model_config
from tiercel.models.cache import load_packed_model
from tiercel.models.memory_plan import MemoryPlan
from tiercel.models.source import resolve_model_directory
from tiercel.ops import Processor, Sampling

_STEP_TIMEOUT_SECONDS = 300
_request_ids = itertools.count()


@dataclass
class GenerationResult:
    tokens: list = field(default_factory=list)
    logits: list = field(default_factory=list)
    cached_token_count: int = 0
    finish_reason: object = None


def copy_with_thread_count(device, threads):
    if isinstance(device, _engine.Gpu):
        return device
    return Processor(threads, device.isa if device else "")


def pack_model(cpu, directory, config):
    cache_directory = Path(os.environ["TIERCEL_CACHE"])
    return load_packed_model(cpu, str(directory), directory, config, cache_directory)


def start_engine(
    source,
    *,
    precision="auto",
    model_config=None,
    device=None,
    threads=2,
    page_count=64,
    max_model_len=1024,
    max_num_batched_tokens=256,
    speculation=True,
    state_slot_count=16,
    **engine_options,
):
    """`model_config` replaces the config that the model's files and `precision` would give."""
    device = copy_with_thread_count(device, threads)
    directory = resolve_model_directory(str(source))
    config = model_config or read_model_config(directory, precision)
    model = pack_model(device.cpu, directory, config)
    return _engine.Engine(
        device,
        model.config,
        model.tensors,
        max_model_len=min(max_model_len, model.config.max_model_len),
        page_count=page_count,
        max_num_batched_tokens=max_num_batched_tokens,
        max_num_seqs=16,
        speculation=speculation,
        state_slot_count=state_slot_count,
        **engine_options,
    )


def load_draft(source, *, page_count=64, max_model_len=1024):
    """Return the `draft` option of start_engine()."""
    directory = resolve_model_directory(str(source))
    model = pack_model(Processor(1), directory, read_model_config(directory))
    plan = MemoryPlan(max_model_len, page_count, total_bytes=0, state_slot_count=8)
    return SimpleNamespace(config=model.config, tensors=model.tensors, plan=plan)


def _to_float_array(data):
    return data and np.frombuffer(data, np.float32)


def _wait_for_outputs(engine):
    assert select.select([engine], [], [], _STEP_TIMEOUT_SECONDS)[0], "the engine is unresponsive"


def generate_outputs(
    engine, prompts, max_tokens, sampling=None, per_prompt_options=None, **options
):
    """Run the prompts in one batch, and return a GenerationResult for each."""
    outputs = {next(_request_ids): GenerationResult() for _ in prompts}
    for request_id, prompt, prompt_options in zip(
        outputs, prompts, per_prompt_options or [{}] * len(prompts), strict=True
    ):
        sampling = sampling or Sampling(seed=1)
        engine.submit_request(
            request_id,
            prompt,
            max_tokens,
            sampling,
            **{"return_logits": True} | options | prompt_options,
        )
    while any(output.finish_reason is None for output in outputs.values()):
        _wait_for_outputs(engine)
        for request_id, token, in_prompt, finish, cached, _, _, logits in engine.drain_outputs():
            if output := outputs.get(request_id):
                output.finish_reason, output.cached_token_count = finish, cached
                output.logits.append(_to_float_array(logits))
                if token >= 0 and not in_prompt:
                    output.tokens.append(token)
    return list(outputs.values())


def compute_pooled_outputs(engine, token_lists, pooling, **options):
    """Run the token lists in one batch, and return a pooled vector for each."""
    vectors = {next(_request_ids): None for _ in token_lists}
    for request_id, tokens in zip(vectors, token_lists, strict=True):
        engine.submit_pooling_request(request_id, tokens, pooling, **options)
    while any(vector is None for vector in vectors.values()):
        _wait_for_outputs(engine)
        vectors |= {event[0]: _to_float_array(event[7]) for event in engine.drain_outputs()}
    return list(vectors.values())


def compute_logits(engine, tokens):
    """Return the logits that follow each of `tokens`."""
    return generate_outputs(engine, [tokens], 1, prompt_logprobs=True)[0].logits
