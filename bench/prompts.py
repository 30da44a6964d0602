"""Seeded English text, and chat prompts with an exact token count."""

import re
from random import Random

from bench.model_info import Messages, ModelInfo

# Each {symbol} is replaced by one of its |-separated alternatives.
_GRAMMAR = {
    "sentence": "{when}, {person} {did} {thing} {where}.|{person} {did} {thing}, {because}.|"
    "{person} {said} that {someone} {did} {thing} {when}.|{where}, {person} {did} {thing}.|"
    "{person} {did} {thing} {where}, {because}.|it was {someone} who {did} {thing} {when}.",
    "person": "{someone}|the {trait} {trade}|a {trait} {trade} from {town}|the {trade} of {town}",
    "someone": "Marta|Idris|Helen|Tomas|Priya|Owen|Lucia|Kenji|Amara|Felix|Nora|Samuel|the {trade}",
    "trait": "patient|young|retired|careful|tired|cheerful|stubborn|quiet|nervous|curious|famous",
    "trade": "baker|pilot|teacher|surveyor|doctor|clerk|farmer|painter|engineer|sailor|judge|nurse",
    "town": "Ashford|Millbrook|Stonehaven|Westport|Oakley|Redcliff|Fairview|Kingsbridge|Northam",
    "did": "repaired|found|sold|measured|borrowed|described|hid|examined|lost|delivered|sketched|"
    "ordered|cleaned|photographed|returned|wrapped|noticed|asked about|paid for|argued over",
    "thing": "the {quality} {object}|a {quality} {object}|another {object}|{someone}'s {object}",
    "quality": "broken|heavy|wooden|faded|borrowed|small|valuable|dusty|blue|strange|forgotten",
    "object": "map|clock|ledger|boat|lantern|violin|letter|telescope|bicycle|chest|compass|coat",
    "where": "{near} the {place}|{near} the {place} in {town}|on the road to {town}",
    "near": "behind|beside|outside|near|inside|opposite|just beyond|not far from",
    "place": "harbour|mill|library|station|orchard|market|bridge|school|chapel|warehouse|inn",
    "when": "{relative} the {event}|on a {weather} {time}|late one {time}|the following {time}",
    "relative": "before|after|during|a week before|long after|shortly after",
    "event": "storm|harvest|election|wedding|flood|festival|trial|auction|long winter|strike",
    "weather": "cold|bright|foggy|windy|warm|grey|rainy|still",
    "time": "morning|evening|afternoon|night|Sunday|Tuesday",
    "said": "said|wrote|believed|denied|remembered|complained|explained|suspected|heard",
    "because": "because the {place} was closed|although {someone} {said} otherwise|"
    "while {person} waited|and nobody in {town} was surprised|as {someone} had hoped",
    # The task asks for new text, because a response that copies its prompt measures speculation.
    "task": "write a long, original story about {person} and the {event}.",
}


def _expand_symbol(symbol: str, random: Random) -> str:
    alternative = random.choice(_GRAMMAR[symbol].split("|"))
    return re.sub(r"{(\w+)}", lambda match: _expand_symbol(match[1], random), alternative)


def _generate_sentence(symbol: str, random: Random) -> str:
    text = _expand_symbol(symbol, random)
    return text[0].upper() + text[1:]


def generate_text(word_count: int, random: Random) -> str:
    text = " ".join(_generate_sentence("sentence", random) for _ in range(word_count))
    return " ".join(text.split()[:word_count])


def _generate_passage(model: ModelInfo, token_count: int, random: Random) -> str:
    # The leading random number prevents prefix cache hits between passages.
    sentences = (_generate_sentence("sentence", random) for _ in range(token_count // 6 + 1))
    return model.truncate_text(f"{random.randrange(10**4):04}. {' '.join(sentences)}", token_count)


def _make_chat(system_prompt: str, user_message: str) -> Messages:
    return [{"role": "system", "content": system_prompt}, {"role": "user", "content": user_message}]


def count_template_prefix_tokens(model: ModelInfo) -> int:
    """Return the number of chat template tokens before the first message's content."""
    first, second = (model.encode_chat(_make_chat(text, "")) for text in "AB")
    return next(index for index, token in enumerate(first) if token != second[index])


def generate_system_prompt(model: ModelInfo, token_count: int, random: Random) -> str:
    """Return a system prompt that ends at position `token_count` of the rendered chat."""
    return _generate_passage(model, token_count - count_template_prefix_tokens(model), random)


def generate_chat(
    model: ModelInfo, token_count: int, random: Random, system_prompt: str = ""
) -> Messages:
    """Return a chat of `token_count` tokens, including the template.

    Only `system_prompt` is shared with other generated chats.
    """
    # Retry, because a long task may not fit and truncated text may tokenize differently.
    for _ in range(100):
        task = _generate_sentence("task", random)
        task_only = _make_chat(system_prompt, f" {task}" if system_prompt else task)
        remaining_tokens = token_count - len(model.encode_chat(task_only))
        if remaining_tokens > 0:
            text = _generate_passage(model, remaining_tokens, random)
            if system_prompt:
                messages = _make_chat(system_prompt, f"{text} {task}")
            else:
                messages = _make_chat(text, task)
            if len(model.encode_chat(messages)) == token_count:
                return messages
    raise ValueError(f"token_count ({token_count}) is too small for {model.name}'s chat template")


def generate_edit_chat(word_count: int, random: Random) -> Messages:
    text = generate_text(word_count, random)
    town = max(_GRAMMAR["town"].split("|"), key=text.count)
    task = f'Repeat the text above word for word, but write "Eastwick" in place of "{town}".'
    return [{"role": "user", "content": f"Text: {text}\n\n{task}"}]
