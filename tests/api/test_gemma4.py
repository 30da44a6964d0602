"""A random Gemma 4 with its real chat template, through a server."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.gemma4 import save_random_gemma4
from tests.support.models import compute_reference_logits, load_reference_model, log_softmax
from tests.support.server import start_server
from tests.support.templates import read_template, save_tokenizer

CONTROL_TOKENS = [
    *("<bos>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>"),
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'),
]
MESSAGES = [{"role": "user", "content": "Will it rain in Oslo? " * 20}]  # longer than the window
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Bergen"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gemma4")
    size = save_tokenizer(directory, CONTROL_TOKENS).get_vocab_size()
    save_random_gemma4(directory, "e", vocab_size=size, vocab_size_per_layer_input=size)
    (directory / "chat_template.jinja").write_text(read_template("gemma4_v5"))
    special_tokens = {"bos_token": "<bos>", "eos_token": "<turn|>"}
    (directory / "tokenizer_config.json").write_text(json.dumps(special_tokens))
    return directory


@pytest.fixture(scope="module")
def reference(directory):
    """Return transformers' prompt for MESSAGES, and its log probabilities of the next token."""
    tokenizer = PreTrainedTokenizerFast.from_pretrained(directory)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    logits = compute_reference_logits(load_reference_model(directory), prompt)
    return prompt, log_softmax(logits[-1])


@pytest.fixture(scope="module")
def chat(directory, reference):
    suppress_tokens = [int(reference[1].argmax()), 10**6]  # The second is outside the vocabulary.
    (directory / "generation_config.json").write_text(
        json.dumps({"suppress_tokens": suppress_tokens})
    )
    with start_server(f"gemma={directory}") as server:
        yield server.client.chat.completions


def test_logprobs_match_transformers(reference, chat):
    prompt, expected = reference
    response = chat.create(
        model="gemma", messages=MESSAGES, max_tokens=1, logprobs=True, top_logprobs=5, seed=1
    )
    assert response.usage.prompt_tokens == len(prompt)
    actual = [item.logprob for item in response.choices[0].logprobs.content[0].top_logprobs]
    assert actual == pytest.approx(sorted(expected, reverse=True)[:5], abs=0.05)


def test_suppress_tokens_apply_unless_logit_bias_overrides_them(reference, chat):
    request = {"model": "gemma", "messages": MESSAGES, "max_tokens": 1, "temperature": 0}
    for logit_bias, expected_rank in (({}, 1), ({str(reference[1].argmax()): 0}, 0)):
        response = chat.create(logit_bias=logit_bias, logprobs=True, top_logprobs=2, **request)
        [sampled] = response.choices[0].logprobs.content
        assert sampled.token == sampled.top_logprobs[expected_rank].token


def test_tool_call_is_returned_and_next_turn_hits_cache(directory, chat):
    # Without this bias, a random model may open a thought channel that it never closes.
    call_token = Tokenizer.from_file(str(directory / "tokenizer.json")).token_to_id("<|tool_call>")
    function = {"name": "weather", "parameters": PARAMETERS, "strict": True}
    request = {"model": "gemma", "tools": [{"type": "function", "function": function}], "seed": 1}
    tool_choice = {"type": "function", "function": {"name": "weather"}}
    response = chat.create(
        messages=MESSAGES, tool_choice=tool_choice, logit_bias={str(call_token): 100}, **request
    )
    message = response.choices[0].message
    assert json.loads(message.tool_calls[0].function.arguments)["city"] in ("Oslo", "Bergen")

    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain."}
    history = [*MESSAGES, message.model_dump(exclude_none=True), result]
    usage = chat.create(messages=history, max_tokens=1, **request).usage
    assert usage.prompt_tokens_details.cached_tokens > 0.9 * response.usage.prompt_tokens
