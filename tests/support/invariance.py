"""The batch invariance check that the tests of several model families share."""

from functools import partial

import numpy as np

from tests.support.architectures import TOKENS
from tests.support.engine import generate_outputs, start_engine


def assert_logits_are_batch_invariant(directory, precision, threads):
    """Compare a prompt alone on one thread with the prompt batched, chunked and cached."""
    start = partial(start_engine, directory, precision=precision)
    prompt = TOKENS[:60] * 3  # The repetition gives the n-gram proposer drafts.
    [expected] = generate_outputs(start(threads=1, speculation=False), [prompt], 20)
    engine = start(threads=threads, max_num_batched_tokens=23)
    batched = generate_outputs(engine, [TOKENS[9:], TOKENS[5:9], prompt], 20)[-1]
    [cached] = generate_outputs(engine, [prompt], 20)
    assert cached.cached_token_count > 0
    np.testing.assert_array_equal(batched.logits, expected.logits)
    np.testing.assert_array_equal(cached.logits, expected.logits)
