"""POST /v1/responses and /v1/responses/input_tokens."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, Literal

import falcon
import msgspec
from msgspec import Meta

from tiercel.api.files.source import AttachmentSource, HttpAttachmentSource
from tiercel.api.http import errors
from tiercel.api.http.request import Request, parse_input
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.openai.choices import format_logprob_entries
from tiercel.api.openai.items import Item, format_item_id, format_output_item, merge_item_messages
from tiercel.api.openai.response_input import ItemReader, ResponseInput
from tiercel.api.openai.response_storage import read_items, store_response
from tiercel.api.openai.tools import ToolChoice, ToolList, convert_tools
from tiercel.api.translation.choice_accumulator import (
    ChoiceAccumulator,
    Segment,
    SegmentEventTranslator,
)
from tiercel.api.translation.fields import (
    MAX_MESSAGES,
    Json,
    TokenCount,
    TopLogprobCount,
    raise_missing_parameter,
    reject_if_set,
)
from tiercel.api.translation.generation_request import GenerationRequest
from tiercel.api.translation.response_formatter import (
    ResponseMetadata,
    encode_named_sse,
    send_generation,
    send_json,
)
from tiercel.api.translation.structured_output import ResponseFormat, ToolChoiceMode
from tiercel.errors import ApiError
from tiercel.rpc.common import CLIENT_CLOSED_REQUEST, Message, Usage
from tiercel.rpc.generation import Conversation, Generation, TokenIds, Tokenize, TokenLogprob

_EVENT_TYPE_PREFIXES = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class TextOptions(msgspec.Struct):
    format: ResponseFormat | None = None


class ResponsesRequest(GenerationRequest, kw_only=True):
    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    tools: ToolList | None = None
    tool_choice: ToolChoiceMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    top_logprobs: TopLogprobCount | None = None
    metadata: dict[str, str] | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    truncation: Literal["auto", "disabled"] | None = None
    # Declared only so that they can be rejected.
    conversation: Any = None
    prompt: Any = None
    background: bool | None = None
    context_management: Any = None
    moderation: Any = None

    def read_input(self, source: AttachmentSource, item_reader: ItemReader) -> ResponseInput:
        reject_if_set(self, "conversation", reason="is not supported; use 'previous_response_id'")
        reject_if_set(self, "prompt", "background", "context_management", "moderation")
        items = (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        return ResponseInput(
            source,
            item_reader,
            items or [],
            self.previous_response_id,
            can_truncate=self.truncation == "auto",
        )

    def to_conversation(self, response_input: ResponseInput) -> Conversation:
        response_format = self.text and self.text.format
        return Conversation(
            merge_item_messages(self.instructions, response_input.messages)
            or raise_missing_parameter("input"),
            convert_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            self.encode_variables({}),
            instructions=response_format.format_instructions("text.format")
            if response_format
            else "",
            param="input",
            can_truncate=self.truncation == "auto",
        )

    def to_generation(self, response_input: ResponseInput) -> Generation:
        includes_logprobs = self.top_logprobs or "message.output_text.logprobs" in (
            self.include or ()
        )
        response_format = self.text and self.text.format
        return self.build_generation(
            self.to_conversation(response_input),
            self.max_output_tokens,
            (self.top_logprobs or 0) if includes_logprobs else None,
            response_format.to_output_format("text.format") if response_format else None,
        )


class ResponsesFormatter(SegmentEventTranslator):
    def __init__(
        self,
        metadata: ResponseMetadata,
        body: ResponsesRequest,
        store: Callable[[Json], bool] | None = None,
    ) -> None:
        """`store` stores a response and returns whether that succeeded. None stores nothing."""
        super().__init__()
        self._metadata, self._body, self._store = metadata, body, store
        self._sequence_numbers = itertools.count()

    def format_stream_start(self) -> bytes:
        response = self._format_body("in_progress")
        event_types = ("response.created", "response.in_progress")
        return self._encode_events(
            [{"type": event_type, "response": response} for event_type in event_types]
        )

    def format_event(self, event: Message) -> bytes:
        return self._encode_events(self.translate_event(event))

    def format_response(self, choices: list[ChoiceAccumulator], usage: Usage) -> Json:
        """Also store the response, so that the client can refer to it as soon as it has it."""
        [self.accumulator] = choices
        finish_event = self.accumulator.finish_event
        is_truncated = finish_event.reason == "length"
        response = self._format_body("incomplete" if is_truncated else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.output_tokens,
                "output_tokens_details": {"reasoning_tokens": finish_event.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.output_tokens,
            },
        }
        if self._store:
            response["store"] = self._store(response)
        return response

    def on_segment_start(self, segment: Segment) -> list[Json]:
        empty_segment = segment.copy_without_text()
        item = format_output_item(empty_segment, self._metadata.id, None)
        events = [
            {
                "type": "response.output_item.added",
                "output_index": empty_segment.index,
                "item": item,
            }
        ]
        if segment.kind != "call":
            events.append(
                self._make_item_event(
                    empty_segment, "response.content_part.added", part=_format_part(empty_segment)
                )
            )
        return events

    def on_segment_delta(
        self, segment: Segment, text: str, logprobs: list[TokenLogprob]
    ) -> list[Json]:
        extra_fields = (
            {"logprobs": format_logprob_entries(logprobs)} if segment.kind == "text" else {}
        )
        return [
            self._make_item_event(
                segment, f"{_get_event_prefix(segment)}.delta", delta=text, **extra_fields
            )
        ]

    def on_segment_end(self, segment: Segment) -> list[Json]:
        done_event_type = f"{_get_event_prefix(segment)}.done"
        if segment.is_custom:
            events = [self._make_item_event(segment, done_event_type, input=segment.text)]
        elif segment.kind == "call":
            events = [
                self._make_item_event(
                    segment, done_event_type, name=segment.name, arguments=segment.text
                )
            ]
        else:
            part = _format_part(segment)
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [
                self._make_item_event(segment, done_event_type, **fields),
                self._make_item_event(segment, "response.content_part.done", part=part),
            ]
        item_fields = {"output_index": segment.index, "item": self._format_item(segment)}
        return [*events, {"type": "response.output_item.done"} | item_fields]

    def on_completion(self, usage: Usage) -> list[Json]:
        response = self.format_response([self.accumulator], usage)
        return [{"type": f"response.{response['status']}", "response": response}]

    def on_failure(self, error: ApiError) -> list[Json]:
        if error.status == CLIENT_CLOSED_REQUEST and self._store:
            # A client that stops a stream keeps the items that it has, and may refer to them.
            self._store(self._format_body("cancelled"))
        cause = {"code": "server_error", "message": error.message}
        envelope = errors.format_openai_error(error)  # The SDK raises only for a top-level "error".
        response = self._format_body("failed") | {"error": cause, "store": False}
        return [
            {"type": "response.failed", "response": response},
            envelope["error"] | {"type": "error"} | envelope,
        ]

    def _encode_events(self, events: list[Json]) -> bytes:
        return encode_named_sse(
            event | {"sequence_number": next(self._sequence_numbers)} for event in events
        )

    def _make_item_event(self, segment: Segment, event_type: str, **fields: object) -> Json:
        item_fields = {
            "item_id": format_item_id(segment, self._metadata.id),
            "output_index": segment.index,
        }
        part = {} if segment.kind == "call" else {"content_index": 0}
        return {"type": event_type, **item_fields, **part, **fields}

    def _format_item(self, segment: Segment) -> Json:
        return format_output_item(segment, self._metadata.id, _format_part(segment))

    def _format_body(self, status: str) -> Json:
        metadata, body = self._metadata, self._body
        return {
            "id": f"resp_{metadata.id}",
            "object": "response",
            "created_at": metadata.created,
            "status": status,
            "model": metadata.model.name,
            "system_fingerprint": metadata.model.fingerprint,
            "output": list(map(self._format_item, self.accumulator.segments)),
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "temperature": body.temperature,
            "top_p": body.top_p,
            "text": {"format": (body.text and body.text.format) or {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": [tool for tool in body.tools or () if not tool.is_hosted],
            "previous_response_id": body.previous_response_id,
            "truncation": body.truncation or "disabled",
            "store": self._store is not None,
        }


def _get_event_prefix(segment: Segment) -> str:
    if segment.is_custom:
        return "response.custom_tool_call_input"
    return _EVENT_TYPE_PREFIXES[segment.kind]


def _format_part(segment: Segment) -> Json:
    if segment.kind == "reasoning":
        return {"type": "reasoning_text", "text": segment.text}
    logprobs = format_logprob_entries(segment.logprobs)
    return {"type": "output_text", "text": segment.text, "annotations": [], "logprobs": logprobs}


def _read_input(request: Request, body: ResponsesRequest) -> ResponseInput:
    return body.read_input(HttpAttachmentSource(request), partial(read_items, request))


class ResponsesResource:
    @parse_input(ResponsesRequest)
    def on_post(self, request: Request, response: falcon.Response, body: ResponsesRequest) -> None:
        """Create a response."""
        if not request.settings.store_responses:
            reject_if_set(body, "store", reason="is turned off on this server")
        response_input = _read_input(request, body)
        store = None
        if request.settings.store_responses and body.store is not False:
            input_items = response_input.list_stored_items(request.id)
            store = partial(store_response, request, input_items=input_items)
        stream = InferenceStream(request, body, body.to_generation(response_input))
        formatter = ResponsesFormatter(stream, body, store)
        send_generation(response, stream, formatter, body.stream)

    @parse_input(ResponsesRequest)
    def on_post_count(
        self, request: Request, response: falcon.Response, body: ResponsesRequest
    ) -> None:
        """Count the input tokens of a response."""
        conversation = body.to_conversation(_read_input(request, body))
        stream = InferenceStream(request, body, Tokenize(conversation))
        [tokens] = stream.collect_events(TokenIds)
        send_json(response, {"object": "response.input_tokens", "input_tokens": len(tokens.ids)})
