import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.models import (
    SAMPLE_TEXT,
    compute_reference_logits,
    load_reference_model,
    load_reference_tokenizer,
    log_softmax,
    save_random_lora,
)
from tests.support.server import assert_error
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.lora_checkpoint import LoraCheckpoint

TOKEN_COUNT = 200


@pytest.fixture(scope="module")
def tokens():
    return load_reference_tokenizer().encode(SAMPLE_TEXT[:2000])[:TOKEN_COUNT]


def get_logprobs(keyed_server, tokens, model):
    reply = keyed_server.post_request(
        keyed_server.key, model=model, prompt=tokens, echo=True, logprobs=0, max_tokens=0
    ).json()
    assert reply["model"] == model
    return np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1:])


def get_reference_logprobs(model, tokens):
    return log_softmax(compute_reference_logits(model, tokens))[
        np.arange(TOKEN_COUNT - 1), tokens[1:]
    ]


@pytest.mark.parametrize("name", ["m-a", "m-b", "m-c", "whole-a"])
def test_adapter_matches_peft(keyed_server, tiny_model, adapters, tokens, name):
    expected = get_reference_logprobs(adapters[name[-1]][1], tokens)
    adapter_effect = np.std(
        expected - get_reference_logprobs(load_reference_model(tiny_model), tokens)
    )
    # Quantization error alone changes these logprobs by about 0.04.
    assert np.std(get_logprobs(keyed_server, tokens, name) - expected) < adapter_effect / 10


def test_mixed_adapter_batch_matches_separate_requests(keyed_server, tokens):
    def generate_choices(model, key):
        fields = {"prompt": tokens, "seed": 1, "logprobs": 0, "max_tokens": 60, "ignore_eos": True}
        return keyed_server.post_request(key, model=model, **fields).json()["choices"]

    models = ["m-a", "m", "m-b", "m-c", "m-a"]
    with ThreadPoolExecutor(5) as pool:
        batched = list(pool.map(generate_choices, models, [keyed_server.key] * 5))
    uncached = [generate_choices(model, keyed_server.create_key()) for model in models[:4]]
    assert batched[:4] == uncached
    assert len({json.dumps(choices) for choices in uncached}) == 4


def test_adapter_name_resolution(keyed_server):
    served_names = {
        model.id
        for model in keyed_server.client.with_options(api_key=keyed_server.key).models.list()
    }
    assert served_names == {"m", "m-a", "m-b", "m-c", "whole-a", "scripted"}
    assert_error(
        keyed_server.post_request(keyed_server.key, model="whole"),
        404,
        message_part="'a' is merged into 'whole'",
    )
    assert_error(
        keyed_server.post_request(keyed_server.key, model="whole"),
        404,
        message_part="Request 'whole-a'",
    )
    assert (
        keyed_server.post_request(keyed_server.key, model="whole", routing_key="a").json()["model"]
        == "whole-a"
    )
    assert_error(
        keyed_server.post_request(keyed_server.key, routing_key="z"), 404, param="routing_key"
    )
    assert_error(
        keyed_server.post_request(keyed_server.key, model="m-a", routing_key="b"),
        404,
        param="routing_key",
    )


@pytest.mark.parametrize(
    ("options", "message_part"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "norm"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
    ],
)
def test_unsupported_lora_option_is_named_in_error(tiny_model, tmp_path, options, message_part):
    save_random_lora(tiny_model, tmp_path, **options)
    with pytest.raises(StartError, match=message_part):
        LoraCheckpoint(tmp_path, read_model_config(tiny_model))


def test_redeployed_adapter_does_not_reuse_stale_cache(
    keyed_server, tiny_model, adapters, tokens, tmp_path
):
    def generate_greedy(model):
        fields = {"prompt": tokens, "temperature": 0, "logprobs": 0}
        return keyed_server.post_request(keyed_server.key, model=model, **fields).json()["choices"]

    for name in "ab":
        shutil.copytree(adapters[name][0], tmp_path, dirs_exist_ok=True)
        keyed_server.run_cli("deploy", f"live={tiny_model}", "--adapter", f"x={tmp_path}")
        assert generate_greedy("live-x") == generate_greedy(f"m-{name}")
    keyed_server.run_cli("undeploy", "live")
