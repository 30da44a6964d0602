"""Tokenizes the inputs of an embedding or rerank request, and truncates or rejects long ones."""

from collections.abc import Iterator

from tiercel.errors import ApiError, quote_text
from tiercel.node.loaded_model import LoadedModel
from tiercel.node.pooling_template import PoolingTemplate
from tiercel.node.token_input import check_tokenizer_match
from tiercel.node.tokenizer import EncodedPrefix
from tiercel.rpc.generation import Embedding, Rerank

EncodedInput = tuple[list[int], int]  # the tokens, and the index where the second segment starts

_COUNTED_LENGTH_FACTOR = 4  # A text is tokenized up to about this multiple of max_input_length.
_TEXTS_PER_BATCH = 32  # Small batches let a text that is too long fail the request early.
# Each document's prompt repeats the query and the instruction, which the body limit counts once.
_MAX_REPEATED_BYTES = 2**24


class PoolingInputEncoder:
    """In its methods, `label` identifies an input in error messages, as in `documents[2]`."""

    def __init__(self, model: LoadedModel, request: Embedding | Rerank) -> None:
        self._request, self._vocab_size = request, model.vocab_size
        self._tokenizer, self._pooler = model.tokenizer, model.pooler
        self._max_length, self._template = model.pooler.max_input_length, model.pooling_template
        if limit := request.max_input_tokens:
            self._max_length = min(self._max_length, limit)
            segment_count = 2 if isinstance(request, Rerank) else 1
            fixed_count = self._tokenizer.count_added_special_tokens(segment_count)
            if self._template:
                fixed_count = len(self._template.suffix_tokens)
            if limit < fixed_count + segment_count:
                message = (
                    f"'truncate_prompt_tokens' must be at least {fixed_count + segment_count}."
                )
                raise ApiError.invalid(message, "truncate_prompt_tokens")

    def encode_inputs(self) -> list[EncodedInput]:
        request, prompt = self._request, self._pooler.default_prompt
        if isinstance(request, Rerank):
            if request.instruction and not (self._template and self._template.renders_instruction):
                raise ApiError.invalid("This model takes no 'instruction'.", "instruction")
            if self._template:
                return self._encode_pair_prompts(request, self._template)
            escape = self._tokenizer.control_tokens.escape
            texts = [prompt + request.query, *request.documents]
            prefixes = self._encode_texts(list(map(escape, texts)))
            query = _limit_tokens(next(prefixes), request.max_query_tokens)
            return [
                self._join_segments(
                    f"documents[{index}]",
                    query,
                    _limit_tokens(document, request.max_document_tokens),
                )
                for index, document in enumerate(prefixes)
            ]
        texts = [item for item in request.inputs if isinstance(item, str)]
        if request.prompt_name is not None:
            prompt = self._get_prompt(request.prompt_name, len(texts) < len(request.inputs))
        if template := self._template:
            prefixes = self._encode_texts([template.render_prompt(prompt, text) for text in texts])
        else:
            prefixes = self._encode_texts([prompt + text for text in texts])

        def encode_input(label: str, item: str | list[int]) -> EncodedInput:
            if not isinstance(item, str):
                return self._process_token_ids(label, item)
            if template:
                return self._fit_prompt(label, next(prefixes), template)
            return self._join_segments(label, next(prefixes))

        return [encode_input(f"input[{index}]", item) for index, item in enumerate(request.inputs)]

    def _get_prompt(self, name: str, has_token_ids: bool) -> str:
        prompts = self._pooler.prompts
        if name not in prompts:
            names = ", ".join(map(repr, prompts)) or "none"
            message = f"This model has no prompt named {quote_text(name)}. Its prompts: {names}."
        elif has_token_ids:
            message = "'prompt_name' requires 'input' to be text, not token ids."
        elif prompts[name] and not self._pooler.pools_prompt:
            message = "'prompt_name' is not supported for a model whose include_prompt is false."
        else:
            return prompts[name]
        raise ApiError.invalid(message, "prompt_name")

    def _encode_pair_prompts(
        self, request: Rerank, template: PoolingTemplate
    ) -> list[EncodedInput]:
        instruction, query = request.instruction or self._pooler.default_prompt, request.query
        [query] = self._limit_texts([query], request.max_query_tokens)
        repeated_bytes = len((instruction + query).encode()) * len(request.documents)
        if repeated_bytes > _MAX_REPEATED_BYTES:
            raise ApiError.invalid(
                f"The query and the instruction, repeated for each document, have {repeated_bytes} "
                f"bytes; the limit is {_MAX_REPEATED_BYTES}. Send fewer documents per request.",
                "documents",
            )
        [empty_prompt] = self._encode_texts([template.render_prompt(instruction, query, "")])
        if len(empty_prompt.tokens) >= self._max_length or not empty_prompt.is_complete:
            raise ApiError.invalid(
                f"This model's maximum context length is {self._max_length} tokens, and the query "
                "and the instruction leave none for a document. Shorten them.",
                "query",
                "context_length_exceeded",
            )
        documents = self._limit_texts(request.documents, request.max_document_tokens)
        prompts = [template.render_prompt(instruction, query, text) for text in documents]
        return [
            self._fit_prompt(f"documents[{index}]", prefix, template)
            for index, prefix in enumerate(self._encode_texts(prompts))
        ]

    def _limit_texts(self, texts: list[str], max_count: int | None) -> list[str]:
        """Truncate each text to `max_count` tokens, before a template adds its own."""
        if max_count is None:
            return texts
        prefixes = self._encode_texts(list(map(self._tokenizer.control_tokens.escape, texts)))
        decode = self._tokenizer.decoder.decode
        return [
            decode(prefix.tokens[:max_count]) if len(prefix.tokens) > max_count else text
            for text, prefix in zip(texts, prefixes, strict=True)
        ]

    def _fit_prompt(
        self, label: str, prefix: EncodedPrefix, template: PoolingTemplate
    ) -> EncodedInput:
        """Truncate the last text of a rendered prompt that is too long, or reject the prompt."""
        tokens, suffix = prefix.tokens, template.suffix_tokens
        if self._request.truncate and (len(tokens) > self._max_length or not prefix.is_complete):
            tokens = tokens[: self._max_length - len(suffix)] + suffix
        else:
            self._check_text_length(label, len(tokens), is_complete=prefix.is_complete)
        return tokens, len(tokens)

    def _encode_texts(self, texts: list[str]) -> Iterator[EncodedPrefix]:
        if self._pooler.lowercase:
            texts = [text.lower() for text in texts]
        min_token_count = _COUNTED_LENGTH_FACTOR * self._max_length
        for start in range(0, len(texts), _TEXTS_PER_BATCH):
            batch = texts[start : start + _TEXTS_PER_BATCH]
            yield from self._tokenizer.encode_prefixes(batch, min_token_count)

    def _process_token_ids(self, label: str, tokens: list[int]) -> EncodedInput:
        max_length = self._max_length
        _, suffix = self._tokenizer.get_enclosing_tokens()
        if tokens:
            check_tokenizer_match(tokens, self._tokenizer, self._vocab_size, max_length, label)
        if self._request.truncate and len(tokens) > max_length:
            tokens = tokens[: max_length - len(suffix)] + suffix
        self._check_length(label, len(tokens))
        return tokens, len(tokens)

    def _join_segments(self, label: str, *prefixes: EncodedPrefix) -> EncodedInput:
        segments = [prefix.tokens for prefix in prefixes]
        special_count = self._tokenizer.count_added_special_tokens(len(segments))
        token_budget, token_count = self._max_length - special_count, sum(map(len, segments))
        if token_count > token_budget and self._request.truncate:
            segments = _truncate_segments(segments, token_budget)
        else:
            is_complete = all(prefix.is_complete for prefix in prefixes)
            self._check_text_length(label, token_count + special_count, is_complete=is_complete)
        return self._tokenizer.add_special_tokens(*segments)

    def _check_text_length(self, label: str, token_count: int, *, is_complete: bool) -> None:
        self._check_length(label, token_count, is_exact=is_complete)
        if not (is_complete or self._request.truncate):
            raise ApiError.invalid(
                f"{label} is too long to tokenize. Shorten it, or set 'truncate': true.",
                _get_param(label),
                "context_length_exceeded",
            )

    def _check_length(self, label: str, token_count: int, *, is_exact: bool = True) -> None:
        if token_count == 0:
            raise ApiError.invalid(f"{label} is empty.", _get_param(label))
        if token_count > self._max_length:
            raise ApiError.invalid(
                f"This model's maximum context length is {self._max_length} tokens, and {label} "
                f"has {'' if is_exact else 'over '}{token_count}. "
                "Shorten it, or set 'truncate': true.",
                _get_param(label),
                "context_length_exceeded",
            )


def _limit_tokens(prefix: EncodedPrefix, max_count: int | None) -> EncodedPrefix:
    if max_count is None or len(prefix.tokens) <= max_count:
        return prefix
    return EncodedPrefix(prefix.tokens[:max_count], is_complete=True)


def _truncate_segments(segments: list[list[int]], token_budget: int) -> list[list[int]]:
    """Return copies, since one query is in several pairs. The longer segment is truncated first."""
    copies = list(map(list, segments))
    *shorter, longest = sorted(copies, key=len)
    for segment in shorter:
        del segment[token_budget // 2 :]
    del longest[token_budget - sum(map(len, shorter)) :]
    return copies


def _get_param(label: str) -> str:
    return label.partition("[")[0]
