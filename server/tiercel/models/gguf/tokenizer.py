"""Converts a GGUF file's tokenizer metadata to a `tokenizers.Tokenizer`."""

from typing import Any

from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from tiercel.errors import StartError, quote_text

Json = dict[str, Any]

# A file stores the name of its pre-tokenizer, not the regular expressions.
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _build_letter_pattern(max_digits: int, letters: str = r"\p{L}") -> str:
    words = rf"{_CONTRACTION}|{_PREFIX}[{letters}]+"
    return rf"{words}|\p{{N}}{{1,{max_digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _build_cased_pattern(max_digits: int, suffix: str) -> str:
    words = f"{_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_PREFIX}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{max_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_SPLIT_PATTERNS = {
    **{name: [_GPT2_PATTERN] for name in ("gpt-2", "modern-bert")},
    **{name: [r"\p{N}", _GPT2_PATTERN] for name in ("smollm", "refact")},
    "tekken": [_build_cased_pattern(1, "")],
    "gpt-4o": [_build_cased_pattern(3, f"{_CONTRACTION}?")],
    **{name: [_build_letter_pattern(1)] for name in ("qwen2", "deepseek-r1-qwen")},
    "qwen35": [_build_letter_pattern(1, r"\p{L}\p{M}")],
    **{
        name: [_build_letter_pattern(3)]
        for name in ("llama-bpe", "llama3", "llama-v3", "smaug-bpe", "dbrx", "glm4", "lfm2")
    },
}
_ADD_BOS_BY_DEFAULT = ("llama-bpe", "llama3", "llama-v3", "tekken", "lfm2")
# These look a word up in the vocabulary before merging.
_IGNORE_MERGES = (*_ADD_BOS_BY_DEFAULT, "glm4")
_END_OF_TURN_TOKENS = (
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|endoftext|>",
)
# These end a turn of gpt-oss, whose <|end|> ends only one message of the turn.
_HARMONY_END_TOKENS = ("<|return|>", "<|call|>")
# These are stop tokens only if they are control tokens: Gemma's </s> is an HTML tag.
_END_OF_TEXT_TOKENS = ("<|end_of_text|>", "<eos>", "</s>")
_PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(metadata: Json) -> tuple[Tokenizer, Json, list[int]]:
    """Return the tokenizer, the content of tokenizer_config.json and the stop token IDs."""
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens = fields["tokens"]
    token_types = fields.get("token_type") or [TokenType.NORMAL] * len(tokens)
    token_ids = {token: index for index, token in reversed(list(enumerate(tokens)))}
    if fields["model"] not in ("gpt2", "llama", "gemma4"):
        raise StartError(f"the GGUF tokenizer {quote_text(fields['model'])} is not supported")
    tokenizer = (
        _build_byte_level_bpe(fields, token_ids)
        if fields["model"] == "gpt2"
        else _build_sentencepiece_bpe(fields, token_ids, token_types)
    )

    special_types = (TokenType.CONTROL, TokenType.UNKNOWN)
    # Phi-3's added tokens absorb the whitespace after them, which GGUF has no field for.
    is_phi3 = fields["model"] == "llama" and metadata["general.architecture"] == "phi3"
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=token_type in special_types,
                normalized=False,
                lstrip=token == "[MASK]" and fields.get("pre") == "modern-bert",
                rstrip=is_phi3 and token not in _PHI3_UNSTRIPPED,
            )
            for token, token_type in zip(tokens, token_types, strict=True)
            if token_type in (*special_types, TokenType.USER_DEFINED)
        ]
    )
    special_token_ids = {
        role: fields[f"{role}_token_id"]
        for role in ("bos", "eos", "eot", "eom")
        if f"{role}_token_id" in fields
    }
    adds_bos_by_default = fields["model"] == "llama" or fields.get("pre") in _ADD_BOS_BY_DEFAULT
    template = ["$A"]
    if fields["model"] == "gemma4":  # Early files disable it, but the model needs it.
        fields["add_bos_token"] = True
    if fields.get("add_bos_token", adds_bos_by_default) and "bos" in special_token_ids:
        template.insert(0, "bos")
    if fields.get("add_eos_token") and "eos" in special_token_ids:
        template.append("eos")
    pair_template = [*template, "$B:1", *template[template.index("$A") + 1 :]]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=template, pair=pair_template, special_tokens=list(special_token_ids.items())
    )
    config = {f"{name}_token": tokens[token] for name, token in special_token_ids.items()}
    stop_token_ids = [token for name, token in special_token_ids.items() if name != "bos"]
    is_harmony = all(text in token_ids for text in _HARMONY_END_TOKENS)
    stop_token_ids += [
        token_ids[text]
        for text in (_HARMONY_END_TOKENS if is_harmony else _END_OF_TURN_TOKENS)
        if text in token_ids and token_types[token_ids[text]] != TokenType.NORMAL
    ]
    stop_token_ids += [
        token_ids[text]
        for text in _END_OF_TEXT_TOKENS
        if text in token_ids and token_types[token_ids[text]] in special_types
    ]
    config["chat_template"] = metadata.get("tokenizer.chat_template")
    return tokenizer, config, stop_token_ids


def _read_merges(fields: Json) -> list[tuple[str, str]]:
    return [tuple(merge.split(" ", 1)) for merge in fields["merges"]]


def _build_byte_level_bpe(fields: Json, token_ids: dict[str, int]) -> Tokenizer:
    if (name := fields.get("pre", "default")) not in _SPLIT_PATTERNS:
        raise StartError(f"the GGUF pre-tokenizer {quote_text(name)} is not supported")
    merges = _read_merges(fields)
    tokenizer = Tokenizer(models.BPE(token_ids, merges, ignore_merges=name in _IGNORE_MERGES))
    if "qwen" in name or name == "modern-bert":
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLIT_PATTERNS[name]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _derive_merges(
    scores: list[float], token_ids: dict[str, int], token_types: list[int]
) -> list[tuple[str, str]]:
    """SentencePiece merges the highest-scoring pair first, so order the merges by score."""
    normal_tokens = [
        token for token, index in token_ids.items() if token_types[index] == TokenType.NORMAL
    ]
    normal_tokens.sort(key=lambda token: (-scores[token_ids[token]], token_ids[token]))
    return [
        (token[:split], token[split:])
        for token in normal_tokens
        for split in range(1, len(token))
        if token[:split] in token_ids and token[split:] in token_ids
    ]


def _build_sentencepiece_bpe(
    fields: Json, token_ids: dict[str, int], token_types: list[int]
) -> Tokenizer:
    is_gemma4 = fields["model"] == "gemma4"  # Its scores are placeholders.
    merges = (
        _read_merges(fields)
        if is_gemma4
        else _derive_merges(fields["scores"], token_ids, token_types)
    )
    tokenizer = Tokenizer(models.BPE(token_ids, merges, byte_fallback=True))
    add_prefix = fields.get("add_space_prefix", not is_gemma4)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁")] * add_prefix + [normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * add_prefix)
    return tokenizer
