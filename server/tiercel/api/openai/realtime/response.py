"""The server events of one Realtime response.

Each output item is added to the conversation when it starts. Reasoning is omitted.
"""

import msgspec

from tiercel.api.inference_stream import InferenceStream
from tiercel.api.openai.items import Item, format_item_id, format_output_item
from tiercel.api.openai.realtime.history import History
from tiercel.api.openai.realtime.protocol import ProtocolVersion
from tiercel.api.translation.choice_accumulator import Segment, SegmentEventTranslator
from tiercel.api.translation.fields import Json
from tiercel.errors import ApiError
from tiercel.rpc.common import CLIENT_CLOSED_REQUEST, Failure, Usage
from tiercel.rpc.generation import ChatMessage, TokenLogprob, ToolCall

CANCELLED = Failure(CLIENT_CLOSED_REQUEST, "The client cancelled the response.", "client_cancelled")


class RealtimeResponse(SegmentEventTranslator):
    def __init__(
        self,
        stream: InferenceStream,
        protocol: ProtocolVersion,
        history: History | None,
        details: Json,
    ) -> None:
        """`history` is None for a response outside the conversation."""
        super().__init__()
        self.stream, self.history = stream, history
        self.id = f"resp_{stream.id}"
        self._protocol, self._details = protocol, details
        self._completed_items: list[Json] = []
        self._open_segment: Segment | None = None

    def make_created_event(self) -> Json:
        return self._make_response_event("response.created", "in_progress")

    def on_segment_start(self, segment: Segment) -> list[Json]:
        if segment.kind == "reasoning":
            return []
        self._open_segment = segment
        empty_segment = segment.copy_without_text()
        item = self._format_item(empty_segment, None)
        events = [self._make_output_event("response.output_item.added", item=item)]
        events += self._record_item(empty_segment, item, self._protocol.item_added_event)
        if segment.kind == "text":
            events.append(
                self._make_item_event(
                    empty_segment, "response.content_part.added", part=_format_text_part("")
                )
            )
        return events

    def on_segment_delta(
        self, segment: Segment, text: str, logprobs: list[TokenLogprob]
    ) -> list[Json]:
        if segment.kind == "reasoning":
            return []
        return [
            self._make_item_event(segment, f"{self._get_event_prefix(segment)}.delta", delta=text)
        ]

    def on_segment_end(self, segment: Segment) -> list[Json]:
        if segment.kind == "reasoning":
            return []
        text, done_event_type = segment.text, f"{self._get_event_prefix(segment)}.done"
        if segment.kind == "text":
            events = [
                self._make_item_event(segment, done_event_type, text=text),
                self._make_item_event(
                    segment, "response.content_part.done", part=_format_text_part(text)
                ),
            ]
        elif segment.status == "completed":  # Clients run the tool on this event.
            events = [
                self._make_item_event(segment, done_event_type, name=segment.name, arguments=text)
            ]
        else:
            events = []
        item = self._format_item(segment, {"type": self._protocol.text_part_type, "text": text})
        if self.history and item["id"] in self.history:  # The client may have deleted it.
            events += self._record_item(segment, item, self._protocol.item_done_event)
        events.append(self._make_output_event("response.output_item.done", item=item))
        self._completed_items.append(item)
        self._open_segment = None
        return events

    def on_completion(self, usage: Usage) -> list[Json]:
        token_counts = {
            "input_tokens": usage.prompt_tokens,
            "output_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "input_token_details": {
                "text_tokens": usage.prompt_tokens - usage.image_tokens,
                "image_tokens": usage.image_tokens,
                "cached_tokens": usage.cached_tokens,
            },
            "output_token_details": {"text_tokens": usage.output_tokens},
        }
        if self.accumulator.finish_event.reason != "length":
            return [self._make_response_event("response.done", "completed", usage=token_counts)]
        return [
            self._make_response_event(
                "response.done", "incomplete", {"reason": "max_output_tokens"}, token_counts
            )
        ]

    def on_failure(self, error: ApiError) -> list[Json]:
        events = self.on_segment_end(self._open_segment) if self._open_segment else []
        if error.code == CANCELLED.code:
            return [
                *events,
                self._make_response_event("response.done", "cancelled", {"reason": error.code}),
            ]
        cause = {"type": "server_error", "code": error.code, "message": error.message}
        return [*events, self._make_response_event("response.done", "failed", {"error": cause})]

    def _record_item(self, segment: Segment, item: Json, event_type: str | None) -> list[Json]:
        if not self.history:
            return []
        message = ChatMessage("assistant", segment.text)
        if segment.kind == "call":
            call = ToolCall(segment.call_id, segment.name, segment.text)
            message = ChatMessage("assistant", "", tool_calls=[call])
        self.history.put_item(msgspec.convert(item, Item), message)
        previous_id = self.history.get_previous_id(item["id"])
        return (
            [{"type": event_type, "item": item, "previous_item_id": previous_id}]
            if event_type
            else []
        )

    def _get_event_prefix(self, segment: Segment) -> str:
        is_text = segment.kind == "text"
        return self._protocol.text_event_prefix if is_text else "response.function_call_arguments"

    def _format_item(self, segment: Segment, part: Json | None) -> Json:
        return format_output_item(segment, self.stream.id, part) | {"object": "realtime.item"}

    def _make_output_event(self, event_type: str, **fields: object) -> Json:
        return {
            "type": event_type,
            "response_id": self.id,
            "output_index": len(self._completed_items),
            **fields,
        }

    def _make_item_event(self, segment: Segment, event_type: str, **fields: object) -> Json:
        fields |= {"call_id": segment.call_id} if segment.kind == "call" else {"content_index": 0}
        return self._make_output_event(
            event_type, item_id=format_item_id(segment, self.stream.id), **fields
        )

    def _make_response_event(
        self,
        event_type: str,
        status: str,
        status_details: Json | None = None,
        usage: Json | None = None,
    ) -> Json:
        response = {
            "id": self.id,
            "object": "realtime.response",
            "model": self.stream.model.name,
            "status": status,
            "status_details": status_details and {"type": status} | status_details,
            "output": list(self._completed_items),
            "usage": usage,
        }
        return {"type": event_type, "response": response | self._details}


def _format_text_part(text: str) -> Json:
    return {"type": "text", "text": text}
