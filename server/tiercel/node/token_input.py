"""Rejects embedding input whose token ids come from another model's tokenizer.

LangChain sends the ids of OpenAI's tokenizer by default. Most are in range for any model, and would
give a plausible vector of an unrelated text.
"""

from typing import NoReturn

from tiercel.errors import ApiError
from tiercel.node.tokenizer import Tokenizer

_MAX_SPLIT_TOKENS = 4  # ignored at each end, where a client may have split a character or a word


def check_tokenizer_match(
    tokens: list[int], tokenizer: Tokenizer, vocab_size: int, max_length: int, param: str
) -> None:
    """Raise ApiError unless `tokenizer` can produce `tokens`, of which `max_length` are used."""
    if max(tokens) >= vocab_size:
        _reject_ids(
            param, f"id {max(tokens)} is out of range for a vocabulary size of {vocab_size}"
        )
    prefix, suffix = tokenizer.get_enclosing_tokens()
    if tokens[: len(prefix)] != prefix:
        _reject_ids(param, f"the model's input starts with {prefix}")
    if tokens[len(tokens) - len(suffix) :] != suffix:
        _reject_ids(param, f"the model's input ends with {suffix}")
    if not prefix and not suffix and not _is_round_trip_stable(tokens[:max_length], tokenizer):
        _reject_ids(param, "the model's tokenizer encodes their text differently")


def _is_round_trip_stable(tokens: list[int], tokenizer: Tokenizer) -> bool:
    """Return whether decoding and encoding reproduces `tokens`.

    Ids from another tokenizer almost always include adjacent tokens that this one would merge.
    """
    [encoded] = tokenizer.encode([tokenizer.decoder.decode(tokens)], add_special_tokens=False)
    interior = tokens[_MAX_SPLIT_TOKENS:-_MAX_SPLIT_TOKENS]
    return not interior or _join_ids(interior) in _join_ids(encoded)


def _join_ids(tokens: list[int]) -> str:
    return f",{','.join(map(str, tokens))},"


def _reject_ids(param: str, reason: str) -> NoReturn:
    raise ApiError.invalid(
        f"The token ids in {param} are not from this model's tokenizer: {reason}. Send text, or "
        "ids from /tokenize. In LangChain, pass check_embedding_ctx_length=False to "
        "OpenAIEmbeddings.",
        "input",
    )
