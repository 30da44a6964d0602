"""A Llama model that generates fixed scripts: each script token has exactly one successor.

The chat template ends with a token named after the last message's content, which selects the
script. A grammar can still force other tokens.
"""

from itertools import pairwise

import tokenizers

from tests.support.models import save_random_llama

SCRIPTS = {
    "greet": ["Hello th", "ere, fri", "end. Bye."],
    "think": ["<think>\nLet me", " ponder.\n</thi", "nk>\n\nIt is ", "four!!"],
    "weather": [
        "I will look.\n<tool",
        '_call>\n{"name": "wea',
        'ther", "arguments": {"city": "Os',
        'lo \\"}"}}\n</tool_call>',
        '\n<tool_call>\n{"name": "clock", "arg',
        'uments": {}}\n</tool_call>',
    ],
    "call": ["<tool"],
    "long_reasoning": ["<think>\nRound", " and round", " we go on", " and round"],
    "json": ['{"city": "<tool_', 'call> Bergen"}'],
    "result": ["The result ", "came back."],
    "forever": ["on and ", "on, and ", "on and "],
}
WEATHER_CALLS = [("weather", '{"city": "Oslo \\"}"}'), ("clock", "{}")]
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}},
    "required": ["city"],
}
FUNCTIONS = [
    {"name": "weather", "description": "The weather in a city.", "parameters": CITY_SCHEMA},
    {"name": "clock", "parameters": {"type": "object", "properties": {}}},
]

CHAT_TEMPLATE = """
{%- if tools %}<|im_start|>system
Call these inside <tool_call> tags: {{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is false and messages[-1].content == "think" %}<go:greet>
{%- else %}<go:{{ "result" if messages[-1].role == "tool" else messages[-1].content }}>
{%- endif %}{% endif %}"""

_EOS_TOKEN_ID, _MAX_ADDED_TOKENS = 2, 64


def save_scripted_model(directory, scripts=SCRIPTS, chat_template=CHAT_TEMPLATE):
    chains = [[f"<go:{name}>", *pieces] for name, pieces in scripts.items()]
    # Outside a script, EOS is the most likely token, followed by the start of a tool call.
    return _save_model(directory, chains, chat_template, {None: 3, "<tool": 2})


def save_single_script_model(directory, script, chat_template, special_tokens):
    """Save a model that generates `script` after any prompt that ends with an ordinary token."""
    return _save_model(directory, [script], chat_template, {script[0]: 3}, special_tokens)


def _save_model(directory, chains, chat_template, default_logits, special_tokens=()):
    """`default_logits` apply after a token that is in no chain. Its key None is the EOS token."""
    texts = list(dict.fromkeys(text for chain in chains for text in chain))
    ids = {text: 49152 + index for index, text in enumerate(texts)}
    successor = dict.fromkeys(ids.values(), _EOS_TOKEN_ID)
    for chain in chains:
        successor |= {ids[a]: ids[b] for a, b in pairwise(chain)}

    def write_transitions(model):
        for name, weight in model.named_parameters():
            weight.fill_(1 if "norm" in name else 0)
        embedding, lm_head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:49152, 0] = 1
        for text, logit in default_logits.items():
            lm_head[ids.get(text, _EOS_TOKEN_ID)] = logit
        for channel, (token, next_token) in enumerate(successor.items(), 1):
            embedding[token, channel], lm_head[next_token, channel] = 1, 8

    save_random_llama(
        directory,
        vocab_size=49152 + _MAX_ADDED_TOKENS,
        max_position_embeddings=32768,
        tie_word_embeddings=False,
        edit=write_transitions,
    )
    tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
    tokenizer.add_tokens(texts)
    tokenizer.add_special_tokens(list(special_tokens))
    assert {text: tokenizer.token_to_id(text) for text in texts} == ids
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "chat_template.jinja").write_text(chat_template)
    return directory
