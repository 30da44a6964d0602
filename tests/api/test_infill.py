import tokenizers

from tests.support.scripted_model import CHAT_TEMPLATE, save_single_script_model
from tests.support.server import assert_error, start_server

MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]


def test_suffix_fills_in_middle_and_ends_at_file_separator(tmp_path):
    # The script follows the last marker only. Any other prompt is followed by the first item.
    script = ["unfilled", MARKERS[2], "first, second", "<|file_sep|>", "next file"]
    save_single_script_model(tmp_path, script, CHAT_TEMPLATE, MARKERS[:2])
    tokenizer = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    body = {"model": "m", "prompt": "def add(", "suffix": "):\n    pass", "temperature": 0}
    with start_server(f"m={tmp_path}") as server:

        def list_prompt_tokens(**fields):
            response = server.http.post(
                "/v1/completions", json=body | fields | {"prompt_logprobs": 0}
            )
            return [int(*entry) for entry in response.json()["choices"][0]["prompt_logprobs"][1:]]

        [choice] = server.client.completions.create(**body).choices
        assert (choice.text, choice.finish_reason) == ("first, second", "stop")
        expected = tokenizer.encode(
            "<|fim_prefix|>def add(<|fim_suffix|>):\n    pass<|fim_middle|>"
        )
        assert list_prompt_tokens() == expected.ids[1:]
        tokens = list_prompt_tokens(prompt=MARKERS[2], suffix=MARKERS[2])
        assert tokens.count(tokenizer.token_to_id(MARKERS[2])) == 1
        response = server.http.post("/v1/completions", json=body | {"echo": True})
        assert_error(response, 400, param="suffix")
