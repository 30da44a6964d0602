"""The request body of /v1/messages, and its translation to a Generation."""

from itertools import groupby
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from tiercel.api.files.attachments import AttachmentReader, FileReference, format_document
from tiercel.api.files.images import ImageReader
from tiercel.api.files.source import HttpAttachmentSource
from tiercel.api.http.request import Request
from tiercel.api.translation.fields import (
    MAX_MESSAGES,
    Json,
    StopStrings,
    TokenCount,
    raise_missing_parameter,
    reject_content_part,
    reject_if_set,
    reject_parameter,
    remove_billing_header,
)
from tiercel.api.translation.generation_request import GenerationRequest
from tiercel.api.translation.structured_output import (
    MAX_TOOLS,
    ResponseFormat,
    make_tool,
    make_tool_options,
    reject_forced_hosted_tool,
)
from tiercel.api.translation.user_fields import to_user_text
from tiercel.errors import quote_text
from tiercel.rpc.generation import ChatMessage, Conversation, Generation, ToolCall, ToolOptions

# The prefixes of the types of tools that Anthropic's servers run. The model is not offered these.
_HOSTED_TYPES = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor")
_COMPACTION_REASON = "is not supported: the server does not compact; request a summary in a message"


class DocumentSource(msgspec.Struct):
    type: str
    data: str | None = None
    media_type: str | None = None
    file_id: str | None = None
    url: str | None = None
    content: "str | list[ContentBlock] | None" = None


class Citations(msgspec.Struct):
    enabled: bool | None = None


class ContentBlock(msgspec.Struct):
    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    tool_name: str | None = None
    content: "str | list[ContentBlock] | None" = None
    is_error: bool | None = None
    source: DocumentSource | str | None = None
    title: str | None = None
    context: str | None = None
    citations: Citations | list[Any] | None = None


def _extract_content_text(
    content: str | list[ContentBlock] | None, attachments: AttachmentReader, param: str
) -> str:
    if not isinstance(content, list):
        return content or ""
    return attachments.images.join_parts(
        _extract_block_text(block, attachments, f"{param}[{i}]") for i, block in enumerate(content)
    )


def _extract_block_text(block: ContentBlock, attachments: AttachmentReader, param: str) -> str:
    if isinstance(block.citations, Citations) and block.citations.enabled:
        reject_parameter(f"{param}.citations")
    name, source = block.title or "", block.source
    match block.type:
        case "text":
            return raise_missing_parameter(f"{param}.text") if block.text is None else block.text
        case "tool_reference":  # Every tool is already in the prompt, even with `defer_loading`.
            tool_name = block.tool_name or raise_missing_parameter(f"{param}.tool_name")
            return f"The tool {tool_name} is available."
        case "search_result":
            return format_document(
                f"{name} ({source})", _extract_content_text(block.content, attachments, param)
            )
        case "document" | "image" if not isinstance(source, DocumentSource):
            raise_missing_parameter(f"{param}.source")
        case "image" if isinstance(source, DocumentSource):
            return _read_image(source, attachments.images, param)
        case "document" if isinstance(source, DocumentSource):
            if source.type in ("text", "content"):
                text = format_document(
                    name, source.data or _extract_content_text(source.content, attachments, param)
                )
            else:
                data = source.data and f"data:{source.media_type};base64,{source.data}"
                file = FileReference(
                    file_id=source.file_id, file_data=data, file_url=source.url, filename=name
                )
                text = attachments.read_text(file, param)
            return text + (block.context or "")
    return reject_content_part(param, block.type)


def _read_image(source: DocumentSource, images: ImageReader, param: str) -> str:
    match source.type:
        case "base64":
            data = source.data or raise_missing_parameter(f"{param}.source.data")
            return images.read_url(f"data:;base64,{data}", param)
        case "url":
            url = source.url or raise_missing_parameter(f"{param}.source.url")
            return images.read_url(url, param)
        case "file":
            file_id = source.file_id or raise_missing_parameter(f"{param}.source.file_id")
            return images.read_file(file_id, param)
    return reject_parameter(f"{param}.source.type", "must be 'base64', 'url' or 'file'")


class InputMessage(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[ContentBlock]

    def to_messages(self, attachments: AttachmentReader, param: str) -> list[ChatMessage]:
        """Return a message for each tool result, then one for the remaining content."""
        if isinstance(self.content, str):
            return [ChatMessage(self.role, self.content)]
        tool_results, texts, reasoning_parts, calls = [], [], [], []
        for index, block in enumerate(self.content):
            block_param = f"{param}.content[{index}]"
            if block.type == "tool_result":
                text = _extract_content_text(block.content, attachments, f"{block_param}.content")
                text = f"Error: {text}" if block.is_error else text
                tool_results.append(ChatMessage("tool", text, tool_call_id=block.tool_use_id))
            elif block.type == "tool_use" and self.role == "assistant":
                name = block.name or raise_missing_parameter(f"{block_param}.name")
                arguments = msgspec.json.format(msgspec.json.encode(block.input or {}), indent=0)
                calls.append(ToolCall(block.id or "", name, arguments.decode()))
            elif block.type in ("thinking", "redacted_thinking"):
                reasoning_parts.append(block.thinking or "")
            else:
                texts.append(_extract_block_text(block, attachments, block_param))
        text, reasoning = attachments.images.join_parts(texts), filter(None, reasoning_parts)
        remainder = ChatMessage(self.role, text, None, "\n".join(reasoning), calls)
        return [*tool_results, remainder] if texts or calls or not tool_results else tool_results


class ClientTool(msgspec.Struct):
    type: str | None = None
    name: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool | None = None

    @property
    def is_hosted(self) -> bool:
        return (self.type or "").startswith(_HOSTED_TYPES)


class MessagesToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ThinkingConfig(msgspec.Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    display: str | None = None


class OutputConfig(msgspec.Struct):
    effort: str | None = None
    format: ResponseFormat | None = None


class ContextEdit(msgspec.Struct):
    type: str


class Metadata(msgspec.Struct):
    user_id: Any = None


class ContextManagement(msgspec.Struct):
    edits: list[ContextEdit] | None = None


class CountTokensRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[ContentBlock] | None = None
    tools: Annotated[list[ClientTool], Meta(max_length=MAX_TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: ResponseFormat | None = None  # the older name of output_config.format
    # Declared only so that they can be rejected.
    container: Any = None
    mcp_servers: Any = None
    thread: Any = None

    @property
    def response_format(self) -> ResponseFormat | None:
        return (self.output_config and self.output_config.format) or self.output_format

    def get_reasoning_budgets(self) -> dict[str, int | None]:
        budget = self.thinking.budget_tokens if self.thinking else None
        return super().get_reasoning_budgets() | {"thinking.budget_tokens": budget}

    def to_conversation(self, request: Request) -> Conversation:
        reject_if_set(self, "container", "mcp_servers")
        reject_if_set(
            self, "thread", reason="requires stored state; send every message in 'messages'"
        )
        attachments = AttachmentReader(HttpAttachmentSource(request))
        system = remove_billing_header(_extract_content_text(self.system, attachments, "system"))
        messages = [ChatMessage("system", system)] if system else []
        input_messages = (
            message
            for index, input_message in enumerate(self.messages)
            for message in input_message.to_messages(attachments, f"messages[{index}]")
        )
        for role, consecutive in groupby(input_messages, lambda message: message.role):
            if role == "user":  # Anthropic also merges consecutive user messages.
                messages.append(
                    ChatMessage(role, "\n".join(message.content for message in consecutive))
                )
            else:
                messages += consecutive
        defaults = {"enable_thinking": bool(self.thinking and self.thinking.type != "disabled")}
        effort = self.output_config.effort if self.output_config else None
        return Conversation(
            list(map(attachments.images.attach_images, messages)),
            self._convert_tools(),
            self.encode_variables(defaults, effort),
            continue_final_message=messages[-1].role == "assistant" and not messages[-1].tool_calls,
            instructions=self.response_format.format_instructions("output_config.format")
            if self.response_format
            else "",
        )

    def _convert_tools(self) -> ToolOptions | None:
        tools = []
        for index, tool in enumerate(self.tools or ()):
            param = f"tools[{index}]"
            if tool.is_hosted:
                continue
            if tool.type not in (None, "custom"):
                reason = f"is {quote_text(tool.type or '')}; define the tool with an 'input_schema'"
                reject_parameter(f"{param}.type", reason)
            tools.append(
                make_tool(tool.name, tool.description, tool.input_schema, tool.strict, param)
            )
        choice = self.tool_choice or MessagesToolChoice("auto")
        for tool in self.tools or ():
            is_named = choice.type == "tool" and choice.name == tool.name
            if tool.is_hosted and (is_named or (choice.type == "any" and not tools)):
                reject_forced_hosted_tool(tool.type)
        parallel = not choice.disable_parallel_tool_use
        if choice.type == "tool":
            allowed_names = [choice.name or raise_missing_parameter("tool_choice.name")]
            return make_tool_options(tools, "required", allowed_names, False)
        return make_tool_options(
            tools, "required" if choice.type == "any" else choice.type, None, parallel
        )


class MessagesRequest(CountTokensRequest, kw_only=True):
    max_tokens: TokenCount
    stop_sequences: StopStrings | None = None
    metadata: Metadata | None = None
    # Declared only to reject compaction, after which a client would discard its history.
    compaction: Any = None
    context_management: ContextManagement | None = None

    def get_user(self) -> str | None:
        return to_user_text(self.metadata and self.metadata.user_id) or super().get_user()

    def to_generation(self, request: Request) -> Generation:
        reject_if_set(self, "compaction", reason=_COMPACTION_REASON)
        edits = self.context_management.edits if self.context_management else None
        for index, edit in enumerate(edits or ()):
            if edit.type.startswith("compact"):
                reject_parameter(f"context_management.edits[{index}]", _COMPACTION_REASON)
        conversation = self.to_conversation(request)
        if self.response_format and conversation.continue_final_message:
            reject_parameter(
                "output_config.format", "cannot be used when the last message has role 'assistant'"
            )
        output_format = (
            self.response_format.to_output_format("output_config.format")
            if self.response_format
            else None
        )
        generation = self.build_generation(conversation, self.max_tokens, None, output_format)
        generation.stop = self.stop_sequences or generation.stop
        return generation
