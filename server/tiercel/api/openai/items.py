"""Conversation items of the Responses and Realtime APIs."""

from itertools import groupby

import msgspec

from tiercel.api.files.attachments import AttachmentReader
from tiercel.api.openai.content import ContentPart, Role, extract_content_text
from tiercel.api.translation.choice_accumulator import Segment
from tiercel.api.translation.fields import Json, raise_missing_parameter, reject_parameter
from tiercel.errors import quote_text
from tiercel.rpc.generation import ChatMessage, ToolCall, qualify_tool_name


class Item(msgspec.Struct, omit_defaults=True):
    type: str | None = None  # optional for a message
    id: str | None = None
    object: str | None = None
    status: str | None = None
    role: Role | None = None
    content: str | list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None  # of a custom tool
    output: str | list[ContentPart] | None = None

    @property
    def is_reference(self) -> bool:
        has_only_id = self.id and not (self.type or self.role) and self.content is None
        return self.type == "item_reference" or bool(has_only_id)

    def to_message(self, attachments: AttachmentReader, param: str) -> ChatMessage:
        return attachments.images.attach_images(self._convert_item(attachments, param))

    def _convert_item(self, attachments: AttachmentReader, param: str) -> ChatMessage:
        text = extract_content_text(self.content, attachments, f"{param}.content")
        match self.type or "message":
            case "message":
                role = self.role or raise_missing_parameter(f"{param}.role")
                if self.content is None:
                    raise_missing_parameter(f"{param}.content")
                return ChatMessage("system" if role == "developer" else role, text)
            case "agent_message":  # Codex's message from another agent
                return ChatMessage("user", text)
            case "reasoning":
                return ChatMessage("assistant", "", reasoning=text)
            case "function_call" | "custom_tool_call":
                local_name = self.name or raise_missing_parameter(f"{param}.name")
                name = qualify_tool_name(self.namespace, local_name)
                if self.type == "function_call":
                    call = ToolCall(self.call_id or "", name, self.arguments or "{}")
                else:
                    call = ToolCall.from_custom_input(self.call_id or "", name, self.input or "")
                return ChatMessage("assistant", "", tool_calls=[call])
            case "function_call_output" | "custom_tool_call_output":
                call_id = self.call_id or raise_missing_parameter(f"{param}.call_id")
                output = extract_content_text(self.output, attachments, f"{param}.output")
                return ChatMessage("tool", output, tool_call_id=call_id)
        return reject_parameter(
            f"{param}.type", f"is {quote_text(self.type or '')}, which is not supported"
        )


def merge_item_messages(
    instructions: str | None, item_messages: list[ChatMessage]
) -> list[ChatMessage]:
    """Merge consecutive assistant items (reasoning, text, tool calls) into one message each."""
    messages = [ChatMessage("system", instructions)] if instructions else []
    for role, group in groupby(item_messages, lambda message: message.role):
        consecutive = list(group)
        if role != "assistant":
            messages += consecutive
            continue
        text = "\n\n".join(message.content for message in consecutive if message.content)
        reasoning = "\n".join(message.reasoning for message in consecutive if message.reasoning)
        calls = [call for message in consecutive for call in message.tool_calls]
        images = [image for message in consecutive for image in message.images]
        messages.append(
            ChatMessage(role, text, reasoning=reasoning or None, tool_calls=calls, images=images)
        )
    return messages


def format_item_id(segment: Segment, response_id: str) -> str:
    prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[segment.kind]
    return f"{'ctc' if segment.is_custom else prefix}_{response_id}-{segment.index}"


def format_output_item(segment: Segment, response_id: str, part: Json | None) -> Json:
    """Return the output item for `segment`. `part` is its content, or None at its start."""
    header = {"id": format_item_id(segment, response_id), "status": segment.status}
    content = [part] if part else []
    match segment.kind:
        case "reasoning":
            return header | {"type": "reasoning", "summary": [], "content": content}
        case "text":
            return header | {"type": "message", "role": "assistant", "content": content}
        case "call":
            call = header | {"call_id": segment.call_id, "name": segment.name}
            call |= {"namespace": segment.namespace} if segment.namespace else {}
            if segment.is_custom:
                return call | {"type": "custom_tool_call", "input": segment.text}
            return call | {"type": "function_call", "arguments": segment.text}
