"""The Realtime API's client events, and the names that differ between GA and beta."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import UNSET, Meta, UnsetType

from tiercel.api.openai.items import Item
from tiercel.api.openai.tools import ToolChoice, ToolList, convert_tools
from tiercel.api.translation.fields import (
    MAX_MESSAGES,
    Json,
    Temperature,
    TokenCount,
    check_modalities,
    check_truncation,
    reject_parameter,
)
from tiercel.api.translation.generation_request import ReasoningOptions
from tiercel.api.translation.structured_output import ToolChoiceMode
from tiercel.rpc.generation import ToolOptions

_TokenLimit = TokenCount | Literal["inf"] | UnsetType | None


@dataclass(frozen=True)
class ProtocolVersion:
    modalities_field: str
    token_limit_field: str
    text_part_type: str
    text_event_prefix: str
    item_added_event: str
    item_done_event: str | None


GA_PROTOCOL = ProtocolVersion(
    "output_modalities",
    "max_output_tokens",
    "output_text",
    "response.output_text",
    "conversation.item.added",
    "conversation.item.done",
)
BETA_PROTOCOL = ProtocolVersion(
    "modalities",
    "max_response_output_tokens",
    "text",
    "response.text",
    "conversation.item.created",
    None,
)


class SessionOptions(msgspec.Struct, kw_only=True):
    """The options of a session or of one response. An update keeps the fields that it omits."""

    model: str | UnsetType | None = UNSET
    instructions: str | UnsetType | None = UNSET
    tools: ToolList | UnsetType | None = UNSET
    tool_choice: ToolChoiceMode | ToolChoice | UnsetType | None = UNSET
    parallel_tool_calls: bool | UnsetType | None = UNSET
    temperature: Temperature | UnsetType | None = UNSET
    reasoning: ReasoningOptions | UnsetType | None = UNSET
    max_output_tokens: _TokenLimit = UNSET
    max_response_output_tokens: _TokenLimit = UNSET
    output_modalities: list[str] | None = None
    modalities: list[str] | None = None
    prompt: Any = None
    truncation: Any = None

    def merge_into(self, base: "SessionOptions", param: str) -> "SessionOptions":
        """Return a copy of `base` with the fields that are set here, or raise ApiError."""
        for name in ("output_modalities", "modalities"):
            check_modalities(getattr(self, name), f"{param}.{name}")
        if self.prompt is not None:
            reject_parameter(f"{param}.prompt")
        check_truncation(self.truncation, f"{param}.truncation")
        if self.model and self.model != base.model:
            reject_parameter(
                f"{param}.model", "cannot be changed; open a new session for another model"
            )
        values = {name: getattr(self, name) for name in SessionOptions.__struct_fields__}
        if self.max_response_output_tokens is not UNSET:
            values["max_output_tokens"] = self.max_response_output_tokens
        changes = {name: value for name, value in values.items() if value is not UNSET}
        merged = msgspec.structs.replace(base, **changes | {"model": base.model})
        for index, tool in enumerate(merged.tools or ()):
            if tool.type in ("custom", "namespace"):  # The protocol has no events for their calls.
                reject_parameter(f"{param}.tools[{index}].type", "must be 'function'")
        merged.to_tool_options()  # Validates the tools.
        return merged

    @classmethod
    def create_default(cls, model: str) -> Self:
        return cls(model=model, parallel_tool_calls=True, temperature=None)

    def to_tool_options(self) -> ToolOptions | None:
        parallel = self.parallel_tool_calls is not False
        return convert_tools(self.tools or None, self.tool_choice or None, parallel)

    def to_json(self, protocol: ProtocolVersion) -> Json:
        return {
            "model": self.model,
            "instructions": self.instructions or "",
            "tools": self.tools or [],
            "tool_choice": self.tool_choice or "auto",
            "parallel_tool_calls": self.parallel_tool_calls,
            "temperature": self.temperature,
            "truncation": "disabled",
            protocol.token_limit_field: self.max_output_tokens or "inf",
            protocol.modalities_field: ["text"],
        }


class ResponseOptions(SessionOptions, kw_only=True):
    conversation: Literal["auto", "none"] | None = None
    input: Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] | None = None
    metadata: dict[str, str] | None = None


class EventHeader(msgspec.Struct):
    """Parsed before the rest of an event, so that a validation error can include `event_id`."""

    type: str
    event_id: str | None = None


class ClientEvent(EventHeader):
    session: SessionOptions | None = None
    response: ResponseOptions | None = None
    item: Item | None = None
    item_id: str | None = None
    previous_item_id: str | None = None
    response_id: str | None = None
