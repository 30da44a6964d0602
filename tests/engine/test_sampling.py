import numpy as np
import pytest
import torch
import transformers

from tests.support.models import log_softmax
from tests.support.numerics import FLOAT32_ROUNDOFF, make_normal_array
from tiercel.ops import Processor, Sampling, sample

LOGITS = 2.5 * make_normal_array(300)
SAMPLE_COUNT = 4000
LOGITS_PROCESSORS = {
    "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
    "temperature": transformers.TemperatureLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_k": 40, "temperature": 2.0},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"repetition_penalty": 1.6},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.1},
    ],
    ids=str,
)
def test_distribution_matches_transformers(device, options):
    prompt = np.argsort(-LOGITS)[:3].tolist()
    scores = torch.tensor(LOGITS[None])
    for name, processor in LOGITS_PROCESSORS.items():
        if name in options:
            scores = processor(options[name])(torch.tensor([prompt]), scores)
    expected = SAMPLE_COUNT * scores.softmax(-1)[0].numpy()

    tokens = [
        sample(device, LOGITS, Sampling(seed=seed, **options), prompt).token
        for seed in range(SAMPLE_COUNT)
    ]
    counts = np.bincount(tokens, minlength=len(LOGITS))
    assert not counts[expected == 0].any()
    # A count has a standard deviation below sqrt(expected). The 2 is for the rarest tokens, whose
    # counts are far from normal.
    assert (np.abs(counts - expected) < 5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"top_k": 40}], ids=str)
def test_similar_distributions_usually_select_the_same_token(options):
    cpu, logits = Processor(1), 2.5 * make_normal_array(2, 1000)
    logits[1] = logits[0] + logits[1] / 5
    scores = torch.tensor(logits)
    for name, value in options.items():
        scores = LOGITS_PROCESSORS[name](value)(None, scores)
    overlap = float(scores.softmax(-1).min(0).values.sum())
    match_count = sum(
        len({sample(cpu, row, Sampling(seed=seed, **options)).token for row in logits}) == 1
        for seed in range(SAMPLE_COUNT)
    )
    # Shared Gumbel noise matches with at least this probability, and no method exceeds `overlap`.
    min_probability, tolerance = overlap / (2 - overlap), 2 / SAMPLE_COUNT**0.5
    assert min_probability - tolerance < match_count / SAMPLE_COUNT < overlap + tolerance


def test_flat_distribution_selects_every_token_equally_often():
    cpu, logits = Processor(1), np.zeros(150)
    tokens = [sample(cpu, logits, Sampling(seed=seed)).token for seed in range(10 * SAMPLE_COUNT)]
    expected = len(tokens) / len(logits)
    chi_square = ((np.bincount(tokens, minlength=len(logits)) - expected) ** 2 / expected).sum()
    assert abs(chi_square - len(logits)) < 4 * (2 * len(logits)) ** 0.5


def test_logprobs_use_raw_logits(device):
    logits = 4 * make_normal_array(50_001)
    result = sample(device, logits, Sampling(temperature=0.3, top_logprobs=20))
    expected = log_softmax(logits.astype(np.float64))
    # The float32 sum of the weights has fewer than 128 roundings in sequence, and the logarithm
    # makes their relative error absolute. At most four more round a magnitude below 32.
    tolerance = (128 + 4 * 32) * FLOAT32_ROUNDOFF
    assert result.logprob == pytest.approx(expected[result.token], abs=tolerance)
    assert [token for token, _ in result.top] == np.argsort(-logits)[:20].tolist()
    assert [value for _, value in result.top] == pytest.approx(
        np.sort(expected)[:-21:-1], abs=tolerance
    )


@pytest.mark.parametrize(
    ("options", "prompt", "generated", "expected_token"),
    [
        ({}, [], [], 0),
        ({"logit_bias": {2: 2.5}}, [], [], 2),
        ({"presence_penalty": 1.5}, [], [0], 1),
        ({"presence_penalty": 0.6}, [], [0, 0], 0),
        ({"presence_penalty": 1.5}, [0], [], 0),
        ({"frequency_penalty": 0.6}, [], [0], 0),
        ({"frequency_penalty": 0.6}, [], [0, 0], 1),
    ],
)
def test_penalties_and_bias(device, options, prompt, generated, expected_token):
    sampling = Sampling(temperature=0, **options)
    assert sample(device, [3, 2, 1], sampling, prompt, generated).token == expected_token


def test_tie_selects_lowest_token(device):
    result = sample(device, [0, 1, 1, 1] * 999, Sampling(top_k=1, top_logprobs=4))
    assert (result.token, [token for token, _ in result.top]) == (1, [1, 2, 3, 5])


@pytest.mark.parametrize("vocab_size", [1, 2, 7, 128, 515, 20_001])
def test_top_tokens_of_negative_logits_are_within_vocabulary(device, vocab_size):
    logits = np.linspace(-9, -1, vocab_size, dtype=np.float32)
    result = sample(device, logits, Sampling(top_k=1, top_logprobs=5))
    assert result.token == vocab_size - 1
    assert [token for token, _ in result.top] == list(range(vocab_size))[::-1][:5]


def test_top_k_cuts_between_tied_tokens(device):
    logits = [-1, 0.0, -0.0, 0.0, 0.0, -np.inf] * 50
    tokens = {sample(device, logits, Sampling(top_k=3, seed=seed)).token for seed in range(40)}
    assert tokens == {1, 2, 3}


def test_rng_depends_only_on_seed_choice_and_position(device):
    def sample_token(seed=0, choice=0, history=(1,)):
        sampling = Sampling(seed=seed, choice=choice)
        return sample(device, np.zeros(50_000), sampling, history).token

    assert sample_token() == sample_token(history=(2,))
    assert (
        len(
            {
                sample_token(),
                sample_token(seed=1),
                sample_token(choice=1),
                sample_token(history=(1, 1)),
            }
        )
        == 4
    )


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        ([0, np.nan], {}, "NaN"),
        ([0, 1], {"top_p": 2}, "top_p must be between 0 and 1, got 2"),
        ([0, 1], {"temperature": np.inf}, "temperature must be finite and at least 0, got inf"),
        ([0, 1], {"logit_bias": {2: 1}}, "outside the vocabulary"),
    ],
)
def test_rejects_invalid_arguments(logits, options, message):
    with pytest.raises(ValueError, match=message):
        sample(Processor(1), logits, Sampling(**options))
