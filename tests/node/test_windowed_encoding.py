"""Windowed encoding of a long text, compared with encoding it in one call."""

from itertools import chain
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from tests.support.models import EMBEDDING_MODEL, SAMPLE_TEXT, SMALL_MODEL
from tiercel.models.source import resolve_model_directory
from tiercel.node import windowed_encoding
from tiercel.node.windowed_encoding import WINDOW_CHARACTERS, encode_windows

UNITS = [
    "a",
    " ",
    "\n",
    "7",
    "!",
    "ab ",
    "日本",
    "😀",
    "e\u0301",
    "\x04",
    "[SEP]",
    SAMPLE_TEXT[:700],
]
RUNS = st.builds(
    lambda unit, count: (unit * count)[:6000],
    st.sampled_from(UNITS),
    st.sampled_from([1, 2, 5, 101, 1500, 5000]),
)


def load_tokenizer(source):
    backend = Tokenizer.from_file(str(resolve_model_directory(source) / "tokenizer.json"))
    backend.no_truncation()
    backend.no_padding()
    return backend


@pytest.fixture(scope="module", params=[SMALL_MODEL, EMBEDDING_MODEL, "prefixed bpe", "unigram"])
def backend(request):
    if request.param == "prefixed bpe":  # As in Llama 2, the whole text is one word.
        backend = Tokenizer(models.BPE(unk_token="<unk>"))
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
        trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=["<unk>"])
    elif request.param == "unigram":
        backend = Tokenizer(models.Unigram())
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        trainer = trainers.UnigramTrainer(vocab_size=600, unk_token="<unk>")
    else:
        return load_tokenizer(request.param)
    backend.train_from_iterator([*SAMPLE_TEXT.splitlines(), *["a" * 8, "7" * 6] * 50], trainer)
    return backend


@settings(max_examples=40)
@given(st.lists(RUNS, min_size=3, max_size=10).map("".join))
@example("\x04" + "😀" * 5000)  # SmolLM2 has no token for this byte, which shifts the offsets.
@example("\x04" + "%" * 9000)
@example("7" * 4502)  # Unigram's first tokens depend on the length of the whole run.
def test_windowed_tokens_match_single_call(backend, text):
    with mock.patch.object(windowed_encoding, "WINDOW_CHARACTERS", 2000):
        tokens = list(chain(*encode_windows(backend, text)))
    assert tokens == backend.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("unit", [SAMPLE_TEXT, "a", "1234567", "日本語"], ids=len)
def test_windows_stay_small(unit):
    backend, text = load_tokenizer(SMALL_MODEL), unit * (6 * WINDOW_CHARACTERS // len(unit))
    parts = list(encode_windows(backend, text))
    assert max(map(len, parts)) < sum(map(len, parts)) / 4
    assert list(chain(*parts)) == backend.encode(text).ids


@pytest.mark.parametrize("backend", ["unigram"], indirect=True)
def test_unigram_windows_stay_small_for_long_words(backend):
    """Words of hundreds of tokens are usual in scripts that are written without spaces."""
    words = (SAMPLE_TEXT[start : start + 600].split() for start in range(0, 20_000, 500))
    text = " ".join(map("".join, words))
    with mock.patch.object(windowed_encoding, "WINDOW_CHARACTERS", 4000):
        parts = list(encode_windows(backend, text))
    assert list(chain(*parts)) == backend.encode(text, add_special_tokens=False).ids
    assert max(map(len, parts)) < sum(map(len, parts)) / 3
