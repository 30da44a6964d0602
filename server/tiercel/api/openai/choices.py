"""The request fields and response structure that chat and completions share."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from tiercel.api._sse import TextFrame
from tiercel.api.http import errors
from tiercel.api.translation.choice_accumulator import ChoiceAccumulator
from tiercel.api.translation.fields import MAX_BATCH_SIZE, Json, TopLogprobCount, reject_parameter
from tiercel.api.translation.generation_request import GenerationRequest
from tiercel.api.translation.response_formatter import (
    ResponseMetadata,
    compile_text_frame,
    encode_sse,
)
from tiercel.api.translation.structured_output import ResponseFormat
from tiercel.errors import ApiError
from tiercel.rpc.common import Failure, Message, Usage
from tiercel.rpc.generation import (
    ChoiceFinished,
    Conversation,
    Generation,
    PromptLogprobs,
    Prompts,
    TextDelta,
    TokenLogprob,
)

_MAX_LOGIT_BIAS_ENTRIES = 2**20  # Each choice has its own copy.
_ChoiceCount = Annotated[int, Meta(ge=1, le=128)]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class ChoicesRequest(GenerationRequest, kw_only=True):
    stream_options: StreamOptions | None = None
    n: _ChoiceCount | None = None
    n_cmpl: _ChoiceCount | None = None  # llama-server's name
    response_format: ResponseFormat | None = None
    prompt_logprobs: TopLogprobCount | None = None

    def to_generation(
        self, source: Conversation | Prompts, max_tokens: int | None, top_logprobs: int | None
    ) -> Generation:
        if self.stream and self.prompt_logprobs is not None:
            reject_parameter("prompt_logprobs", "cannot be combined with 'stream'")
        output_format = (
            self.response_format.to_output_format("response_format")
            if self.response_format
            else None
        )
        generation = self.build_generation(source, max_tokens, top_logprobs, output_format)
        generation.n, generation.prompt_logprobs = self.n_cmpl or self.n or 1, self.prompt_logprobs
        if generation.choice_count > MAX_BATCH_SIZE:
            message = f"Prompts times 'n' ({generation.choice_count}) exceeds {MAX_BATCH_SIZE}."
            raise ApiError.invalid(message, "n")
        if generation.choice_count * len(self.logit_bias or ()) > _MAX_LOGIT_BIAS_ENTRIES:
            message = f"'logit_bias' entries times choices exceeds {_MAX_LOGIT_BIAS_ENTRIES}."
            raise ApiError.invalid(message, "logit_bias")
        return generation


class ChoicesFormatter:
    """Formats a response that is a list of choices. Subclasses format each choice's fields."""

    id_prefix: str
    response_object: str
    chunk_object: str

    def __init__(
        self, metadata: ResponseMetadata, request: ChoicesRequest, generation: Generation
    ) -> None:
        self._metadata, self.choice_count = metadata, generation.choice_count
        self._includes_logprobs = generation.sampling.top_logprobs is not None
        self._includes_usage = bool(request.stream_options and request.stream_options.include_usage)
        self._text_frames: dict[int, TextFrame] = {}
        self._reasoning_tokens = 0

    def format_delta(self, text: str | None) -> Json:
        """Return the API-specific fields of a chunk. `text` is None for a choice's last chunk."""
        raise NotImplementedError

    def format_content(self, choice: ChoiceAccumulator) -> Json:
        """Return the API-specific fields of a non-streamed choice."""
        raise NotImplementedError

    def format_logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        raise NotImplementedError

    def format_stream_start(self) -> bytes:
        return b""

    def format_event(self, event: Message) -> bytes:
        match event:
            case TextDelta(index, text, None):
                if index not in self._text_frames:
                    self._text_frames[index] = compile_text_frame(
                        lambda placeholder: self.format_chunk(index, self.format_delta(placeholder))
                    )
                return self._text_frames[index].fill(text)
            case TextDelta(index, text, logprobs):
                return self.format_chunk(
                    index, self.format_delta(text), logprobs=self.format_logprobs(logprobs or [])
                )
            case ChoiceFinished(index, reason):
                self._reasoning_tokens += event.reasoning_tokens
                return self.format_chunk(index, self.format_delta(None), finish_reason=reason)
            case Usage():
                usage_chunk = self._format_body(
                    self.chunk_object, [], usage=_format_usage(event, self._reasoning_tokens)
                )
                return (
                    encode_sse(usage_chunk) if self._includes_usage else b""
                ) + b"data: [DONE]\n\n"
            case Failure():
                return encode_sse(errors.format_openai_error(event.to_error()))
        raise AssertionError(event)

    def format_chunk(self, index: int, fields: Json, **overrides: Any) -> bytes:
        choice = {"index": index, **fields, "logprobs": None, "finish_reason": None, **overrides}
        usage = {"usage": None} if self._includes_usage else {}
        return encode_sse(self._format_body(self.chunk_object, [choice], **usage))

    def format_response(self, choices: list[ChoiceAccumulator], usage: Usage) -> Json:
        formatted_choices = [
            {
                "index": index,
                **self.format_content(choice),
                "logprobs": self.format_logprobs(choice.get_logprobs())
                if self._includes_logprobs
                else None,
                "finish_reason": choice.finish_event.reason,
            }
            for index, choice in enumerate(choices)
        ]
        reasoning_tokens = sum(choice.finish_event.reasoning_tokens for choice in choices)
        return self._format_body(
            self.response_object, formatted_choices, usage=_format_usage(usage, reasoning_tokens)
        )

    def _format_body(self, object_type: str, choices: list[Json], **extra_fields: Any) -> Json:
        metadata = self._metadata
        return {
            "id": self.id_prefix + metadata.id,
            "object": object_type,
            "created": metadata.created,
            "model": metadata.model.name,
            "system_fingerprint": metadata.model.fingerprint,
            "choices": choices,
            **extra_fields,
        }


def format_token(token_bytes: bytes) -> str:
    """Decode a token. Escape invalid UTF-8 as OpenAI does, which keeps tokens distinct."""
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def format_prompt_logprobs(event: PromptLogprobs) -> list[Json | None]:
    """Return vLLM's `prompt_logprobs`: for each token but the first, entries by token id."""
    return [None] + [
        {
            str(token.id): {
                "logprob": token.logprob,
                "rank": token.rank,
                "decoded_token": format_token(token.piece),
            }
            for token in tokens
        }
        for tokens in event.positions
    ]


def format_logprob_entries(logprobs: list[TokenLogprob]) -> list[Json]:
    def format_entry(token_bytes: bytes, logprob: float | None) -> Json:
        return {"token": format_token(token_bytes), "logprob": logprob, "bytes": list(token_bytes)}

    return [
        format_entry(token.piece, token.logprob)
        | {"top_logprobs": [format_entry(*top) for top in token.top]}
        for token in logprobs
        if not token.is_stop_token
    ]


def _format_usage(usage: Usage, reasoning_tokens: int) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }
