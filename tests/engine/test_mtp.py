"""The MTP head matches its reference, and leaves the output bit-identical."""

import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.support.architectures import TOKENS, estimate_max_kl
from tests.support.engine import generate_outputs, load_draft, start_engine
from tests.support.hybrid import save_hybrid_model
from tests.support.models import SMALL_MODEL, compute_mean_kl
from tests.support.mtp import add_random_mtp_head
from tests.support.speculation import assert_equal_outputs, generate_with_traces
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.devices import Device
from tiercel.models.memory_plan import DeviceMemory
from tiercel.models.source import resolve_model_directory
from tiercel.node.loaded_model import LoadedModel
from tiercel.ops import Sampling
from tiercel.rpc.nodes import WeightsSpec
from tiercel.settings import MIB, Settings

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
BIAS = {7: 9, 8: 8, 9: 7}  # A random head then agrees with its model on about half of the tokens.
BIASED = Sampling(logit_bias=BIAS, frequency_penalty=0.01, seed=3)
PROMPTS = [TOKENS[:110], TOKENS[120:125], [*TOKENS[:70], 5]]


@pytest.fixture(scope="module")
def get_model(tmp_path_factory):
    """Return a function from a family to its directory and its head's reference."""

    @cache
    def save_model(family):
        directory = save_hybrid_model(tmp_path_factory.mktemp(family), family)
        return directory, add_random_mtp_head(directory)[1]

    return save_model


def start_mtp_engine(directory, precision="auto", draft_token_count=3, **options):
    config = read_model_config(directory, precision, use_mtp=True)
    return start_engine(
        directory, model_config=config, threads=1, draft_token_count=draft_token_count, **options
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_head_logits_match_reference(get_model, family):
    directory, compute_reference_logits = get_model(family)
    engine = start_mtp_engine(directory, "bf16", max_num_batched_tokens=50)
    _, entries = generate_with_traces(engine, PROMPTS[:2], 24, BIASED)
    for draft_count in range(3):
        selected = [entry for entry in entries if entry[1] == draft_count][::2]
        divergences = [
            compute_mean_kl(compute_reference_logits(tokens, draft_count), logits)
            for tokens, _, logits in selected
        ]
        # The median ignores the rare token whose rounded router logits select another expert.
        assert np.median(divergences) < estimate_max_kl("bf16", 6 + draft_count)


def test_prefix_hit_restores_the_heads_kv(get_model):
    engine = start_mtp_engine(get_model("qwen3_5")[0])
    _, expected = generate_with_traces(engine, PROMPTS[:1], 12, BIASED)
    [output], entries = generate_with_traces(engine, PROMPTS[:1], 12, BIASED)
    assert output.cached_token_count > 64
    np.testing.assert_array_equal([entry[2] for entry in entries], [entry[2] for entry in expected])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"draft_token_count": 0},
        {"max_num_batched_tokens": 9},
        {"page_count": 5, "max_model_len": 256},
    ],
)
@pytest.mark.parametrize("family", FAMILIES[:2])
def test_output_is_unchanged(get_model, family, options):
    directory, _ = get_model(family)

    def run(engine):
        first = generate_outputs(engine, PROMPTS, 70, BIASED)
        next_turn = [PROMPTS[0] + first[0].tokens + [4]]
        return first + generate_outputs(
            engine, next_turn, 20, Sampling(temperature=0, logit_bias=BIAS)
        )

    engine = start_mtp_engine(directory, **options)
    assert_equal_outputs(run(engine), run(start_engine(directory, threads=1, speculation=False)))
    stats = engine.get_stats()
    assert stats.num_draft_model_rows > 0
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


def test_hybrid_draft_model_rolls_back_and_reuses_prefixes(get_model):
    (target, _), (draft, _) = get_model("qwen3_5_moe"), get_model("qwen3_5")
    engine = start_engine(target, threads=1, draft=load_draft(draft), draft_token_count=7)
    outputs, entries = generate_with_traces(engine, PROMPTS, 30, BIASED)
    plain = start_engine(target, threads=1, speculation=False)
    assert_equal_outputs(outputs, generate_outputs(plain, PROMPTS, 30, BIASED))

    initial_count = engine.get_stats().num_draft_model_rows
    entries += generate_with_traces(engine, [[*PROMPTS[0], 4, 5]], 3, BIASED)[1]
    assert 0 < engine.get_stats().num_draft_model_rows - initial_count < 10
    prompts, _, logits = zip(*entries, strict=True)
    expected = generate_outputs(start_engine(draft, threads=1, speculation=False), prompts, 1)
    np.testing.assert_array_equal(logits, [output.logits[0] for output in expected])


@pytest.fixture
def directory(get_model, tmp_path):
    """A copy of the dense model that can be served."""
    shutil.copytree(get_model("qwen3_5")[0], tmp_path, dirs_exist_ok=True)
    shutil.copy(resolve_model_directory(SMALL_MODEL) / "tokenizer.json", tmp_path)
    return tmp_path


def load_model(directory, draft="", **fields):
    cache_directory = str(Settings.from_environment().get_cache_directory())
    device = Device(Settings(device="cpu", threads=1, cache=cache_directory, **fields))
    return LoadedModel(WeightsSpec(str(directory), draft=draft), device, DeviceMemory(1024 * MIB))


def remove_tensors(directory, prefix):
    tensors = load_file(path := directory / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if not name.startswith(prefix)}, path)


def test_head_is_used_by_default_if_the_checkpoint_has_one(directory):
    assert load_model(directory).summary.endswith("drafts from its MTP head")
    for options in ({"mtp": False}, {"speculation": False}, {"draft": str(directory)}):
        assert not load_model(directory, **options).config.has_mtp_head
    remove_tensors(directory, "mtp.")
    assert not load_model(directory).config.has_mtp_head


@pytest.mark.parametrize("module", ["mtp.fc", "mtp.norm", "mtp.layers.0.mlp.down_proj"])
def test_incomplete_head_is_rejected_before_packing(directory, module):
    remove_tensors(directory, f"{module}.")
    remove_tensors(directory, "model.language_model.embed_tokens.")  # the first one to be packed
    remove_tensors(directory, "model.embed_tokens.")
    with pytest.raises(StartError, match=rf"no tensor {module}\.weight; --no-mtp skips"):
        load_model(directory)
