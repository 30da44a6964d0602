"""Collects a request's usage, timing and optional content for its completion report."""

from collections.abc import Callable

import msgspec

from tiercel.rpc.common import Failure, Message, Usage
from tiercel.rpc.generation import (
    InferenceRequest,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
    qualify_tool_name,
)
from tiercel.rpc.lease import LeaseInfo
from tiercel.rpc.nodes import ReportCompletion, TokenTiming


class RequestRecorder:
    def __init__(
        self, request: InferenceRequest, lease: LeaseInfo, emit: Callable[[Message], None]
    ) -> None:
        self._request, self._lease, self._emit = request, lease, emit
        self.usage, self.timing = Usage(), TokenTiming()
        self.emit = self._record_and_emit if lease.audit_content else emit
        self._choices: dict[int, dict[str, list[str]]] = {}  # choice index -> field -> deltas

    def build_completion_report(self, failure: Failure | None) -> ReportCompletion:
        report = ReportCompletion(
            self._lease.request_id, self._lease.id, self.usage, failure, self.timing
        )
        if self._lease.audit_content:
            choices = [
                {"index": index} | {field: "".join(deltas) for field, deltas in fields.items()}
                for index, fields in sorted(self._choices.items())
            ]
            report.prompt = msgspec.json.encode(self._request).decode()
            report.reply = msgspec.json.encode(choices).decode()
        return report

    def _record_and_emit(self, event: Message) -> None:
        self._emit(event)
        match event:
            case TextDelta(choice_index, text):
                field = "text"
            case ReasoningDelta(choice_index, text):
                field = "reasoning"
            case ToolCallStart(choice_index, call_index, _, name, namespace):
                field, text = f"call_{call_index}_name", qualify_tool_name(namespace, name)
            case ToolCallDelta(choice_index, call_index, text):
                field = f"call_{call_index}_arguments"
            case _:
                return
        self._choices.setdefault(choice_index, {}).setdefault(field, []).append(text)
