"""Compares an engine that speculates with one that does not."""

import numpy as np

from tests.support.engine import generate_outputs
from tiercel import _engine


def assert_equal_outputs(outputs, expected_outputs):
    for output, expected in zip(outputs, expected_outputs, strict=True):
        assert (output.tokens, output.finish_reason) == (expected.tokens, expected.finish_reason)
        np.testing.assert_array_equal(output.logits, expected.logits)


def generate_with_traces(engine, prompts, max_tokens, sampling, **options):
    """Return the outputs, and (tokens, draft count, logits) for each row that the draft sampled."""
    traces = [_engine.DraftTrace() for _ in prompts]
    per_prompt_options = [{"draft_trace": trace} for trace in traces]
    outputs = generate_outputs(engine, prompts, max_tokens, sampling, per_prompt_options, **options)
    entries = [
        (tokens, draft_count, np.frombuffer(logits, np.float32))
        for trace in traces
        for tokens, draft_count, logits in trace.list_entries()
    ]
    return outputs, entries
