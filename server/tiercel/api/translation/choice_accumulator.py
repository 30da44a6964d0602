"""Accumulates one choice's events into segments of reasoning, text and tool calls."""

from dataclasses import dataclass, field, replace
from typing import Literal

from tiercel.api.translation.fields import Json
from tiercel.errors import ApiError
from tiercel.rpc.common import Failure, Message, Usage
from tiercel.rpc.generation import (
    ChoiceFinished,
    PromptLogprobs,
    ReasoningDelta,
    TextDelta,
    TokenLogprob,
    ToolCallDelta,
    ToolCallStart,
)

SegmentKind = Literal["reasoning", "text", "call"]
ChoiceEvent = TextDelta | ReasoningDelta | ToolCallStart | ToolCallDelta | ChoiceFinished


@dataclass
class Segment:
    kind: SegmentKind
    index: int
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    is_custom: bool = False  # a call to a custom tool
    parts: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """The segment's text or, for a tool call, its arguments or input."""
        return "".join(self.parts)

    def copy_without_text(self) -> "Segment":
        """Return the segment as it was before its first delta, which a stream sends separately."""
        return replace(self, parts=[], logprobs=[], status="in_progress")


class ChoiceAccumulator:
    def __init__(self) -> None:
        self.segments: list[Segment] = []
        self.finish_event = ChoiceFinished(0, "length")  # applies if the stream is aborted
        self.open_segment: Segment | None = None
        self.prompt_logprobs: PromptLogprobs | None = None

    def get_text(self, kind: SegmentKind = "text") -> str:
        return "".join(segment.text for segment in self.segments if segment.kind == kind)

    def get_logprobs(self) -> list[TokenLogprob]:
        return [entry for segment in self.segments for entry in segment.logprobs]

    def add_event(self, event: ChoiceEvent) -> None:
        match event:
            case TextDelta(_, text, logprobs):
                segment = self._get_or_start_segment("text")
                segment.parts.append(text)
                segment.logprobs += logprobs or ()
            case ReasoningDelta(_, text):
                self._get_or_start_segment("reasoning").parts.append(text)
            case ToolCallStart(_, _, call_id, name, namespace, is_custom):
                index = len(self.segments)
                self._start_segment(Segment("call", index, call_id, name, namespace, is_custom))
            case ToolCallDelta(_, _, text):
                self._get_or_start_segment("call").parts.append(text)
            case ChoiceFinished():
                self.finish_event = event
                self.close_segment(complete=event.reason != "length")

    def close_segment(self, *, complete: bool) -> None:
        if self.open_segment:
            self.open_segment.status = "completed" if complete else "incomplete"
            self.open_segment = None

    def _get_or_start_segment(self, kind: SegmentKind) -> Segment:
        if self.open_segment and self.open_segment.kind == kind:
            return self.open_segment
        return self._start_segment(Segment(kind, len(self.segments)))

    def _start_segment(self, segment: Segment) -> Segment:
        self.close_segment(complete=True)
        self.segments.append(segment)
        self.open_segment = segment
        return segment


class SegmentEventTranslator:
    """Base class for API formats whose streams start, extend and end one segment at a time."""

    def __init__(self) -> None:
        self.accumulator = ChoiceAccumulator()

    def on_segment_start(self, segment: Segment) -> list[Json]:
        raise NotImplementedError

    def on_segment_delta(
        self, segment: Segment, text: str, logprobs: list[TokenLogprob]
    ) -> list[Json]:
        raise NotImplementedError

    def on_segment_end(self, segment: Segment) -> list[Json]:
        raise NotImplementedError

    def on_completion(self, usage: Usage) -> list[Json]:
        raise NotImplementedError

    def on_failure(self, error: ApiError) -> list[Json]:
        raise NotImplementedError

    def translate_event(self, event: Message) -> list[Json]:
        if isinstance(event, Usage):
            return self.on_completion(event)
        accumulator, previous_segment = self.accumulator, self.accumulator.open_segment
        if isinstance(event, Failure):
            accumulator.close_segment(complete=False)
            return self.on_failure(event.to_error())
        assert isinstance(event, ChoiceEvent)
        accumulator.add_event(event)
        events, current_segment = [], accumulator.open_segment
        if current_segment is not previous_segment:
            events += self.on_segment_end(previous_segment) if previous_segment else []
            events += self.on_segment_start(current_segment) if current_segment else []
        if current_segment and not isinstance(event, ToolCallStart | ChoiceFinished):
            logprobs = event.logprobs if isinstance(event, TextDelta) else None
            events += self.on_segment_delta(current_segment, event.text, logprobs or [])
        return events
