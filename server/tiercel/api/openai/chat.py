"""POST /v1/chat/completions."""

from typing import Annotated, Any

import falcon
import msgspec
from msgspec import Meta

from tiercel.api.files.attachments import AttachmentReader
from tiercel.api.files.source import AttachmentSource, HttpAttachmentSource
from tiercel.api.http.request import Request, parse_input
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.openai.choices import (
    ChoicesFormatter,
    ChoicesRequest,
    format_logprob_entries,
    format_prompt_logprobs,
)
from tiercel.api.openai.content import ContentPart, Role, extract_content_text
from tiercel.api.openai.tools import ToolChoice, ToolList, convert_tools
from tiercel.api.translation.choice_accumulator import ChoiceAccumulator, Segment
from tiercel.api.translation.fields import (
    MAX_MESSAGES,
    Json,
    OptionalLimit,
    TokenCount,
    TopLogprobCount,
    check_modalities,
    raise_missing_parameter,
    reject_if_set,
    reject_parameter,
    remove_billing_header,
)
from tiercel.api.translation.response_formatter import ResponseMetadata, send_generation
from tiercel.api.translation.structured_output import ToolChoiceMode
from tiercel.errors import ApiError
from tiercel.rpc.common import Message, Usage
from tiercel.rpc.generation import (
    ChatMessage,
    Conversation,
    Generation,
    ReasoningDelta,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
    ToolCallStart,
    qualify_tool_name,
)


class CalledFunction(msgspec.Struct):
    name: str
    arguments: str | Json | None = None


class CalledCustomTool(msgspec.Struct):
    name: str
    input: str | None = None


class ChatToolCall(msgspec.Struct):
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None
    id: str | None = None

    def to_tool_call(self, param: str) -> ToolCall:
        if custom := self.custom:
            return ToolCall.from_custom_input(self.id or "", custom.name, custom.input or "")
        if not self.function:
            raise_missing_parameter(f"{param}.function")
        arguments = self.function.arguments or "{}"
        text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        return ToolCall(self.id or "", self.function.name, text)


class ChatMessageParam(msgspec.Struct):
    role: Role
    content: str | list[ContentPart] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: str | None = None

    def to_message(self, attachments: AttachmentReader, param: str) -> ChatMessage:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise_missing_parameter(f"{param}.content")
        if self.tool_calls and self.role != "assistant":
            reject_parameter(f"{param}.tool_calls", "is allowed only with role 'assistant'")
        role = "system" if self.role == "developer" else self.role
        text = extract_content_text(self.content, attachments, f"{param}.content")
        message = ChatMessage(
            role,
            remove_billing_header(text) if role == "system" else text,  # Proxies forward it.
            self.name,
            self.reasoning or self.reasoning_content,
            [
                call.to_tool_call(f"{param}.tool_calls[{i}]")
                for i, call in enumerate(self.tool_calls or ())
            ],
            self.tool_call_id,
        )
        return attachments.images.attach_images(message)


ChatMessageParams = Annotated[list[ChatMessageParam], Meta(min_length=1, max_length=MAX_MESSAGES)]


class ChatRequest(ChoicesRequest, kw_only=True):
    messages: ChatMessageParams
    max_tokens: OptionalLimit | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobCount | None = None
    tools: ToolList | None = None
    tool_choice: ToolChoiceMode | ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: list[Json] | None = None  # for the chat template
    # Declared only so that they can be rejected.
    store: bool | None = None
    echo: bool | None = None
    modalities: list[str] | None = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None
    functions: list[Any] | None = None
    function_call: Any = None

    def check_supported(self) -> None:
        reject_if_set(self, "store", "echo", "audio", "web_search_options", "moderation")
        reject_if_set(self, "functions", "function_call", reason="is not supported; use 'tools'")
        check_modalities(self.modalities, "modalities")
        if self.max_tokens == 0:
            raise ApiError.invalid("'max_tokens' must be positive.", "max_tokens", "invalid_value")
        if self.top_logprobs and not self.logprobs:
            raise ApiError.invalid("'top_logprobs' requires 'logprobs': true.", "top_logprobs")

    def translate_request(self, source: AttachmentSource) -> Generation:
        self.check_supported()
        return self.to_generation(
            self.to_conversation(source),
            self.max_completion_tokens or self.max_tokens,
            (self.top_logprobs or 0) if self.logprobs else None,
        )

    def to_conversation(self, source: AttachmentSource) -> Conversation:
        attachments, response_format = AttachmentReader(source), self.response_format
        variables: Json = {"documents": self.documents} if self.documents else {}
        if self.continue_final_message:
            self._check_continuation()
        elif self.add_generation_prompt is False:
            variables["add_generation_prompt"] = False
        return Conversation(
            [
                message.to_message(attachments, f"messages[{i}]")
                for i, message in enumerate(self.messages)
            ],
            convert_tools(self.tools, self.tool_choice, self.parallel_tool_calls),
            self.encode_variables(variables, self.reasoning_effort),
            continue_final_message=bool(self.continue_final_message),
            instructions=response_format.format_instructions("response_format")
            if response_format
            else "",
        )

    def _check_continuation(self) -> None:
        if self.add_generation_prompt:
            reject_parameter("continue_final_message", "contradicts 'add_generation_prompt': true")
        if self.messages[-1].role != "assistant" or self.messages[-1].tool_calls:
            reason = "needs a last message with role 'assistant' and no tool calls"
            reject_parameter("continue_final_message", reason)


class ChatFormatter(ChoicesFormatter):
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, metadata: ResponseMetadata, body: ChatRequest, generation: Generation
    ) -> None:
        super().__init__(metadata, body, generation)
        self._open_calls: dict[int, ToolCallStart] = {}  # by choice index
        self._includes_reasoning = body.include_reasoning is not False

    def format_response(self, choices: list[ChoiceAccumulator], usage: Usage) -> Json:
        response = super().format_response(choices, usage)
        if event := choices[0].prompt_logprobs:
            response["prompt_logprobs"] = format_prompt_logprobs(event)
        return response

    def format_stream_start(self) -> bytes:
        fields = {"delta": {"role": "assistant", "content": ""}}
        return b"".join(self.format_chunk(index, fields) for index in range(self.choice_count))

    def format_event(self, event: Message) -> bytes:
        match event:
            case ReasoningDelta() if not self._includes_reasoning:
                return b": reasoning\n\n"  # An SSE comment keeps the connection alive.
            case ReasoningDelta(choice, text):
                return self.format_chunk(choice, {"delta": _format_reasoning(text)})
            case ToolCallStart(choice, index):
                self._open_calls[choice] = event
                call = {"index": index} | _format_tool_call(event.id, event, "")
            case ToolCallDelta(choice, index, text):
                tool_type, text_field = _get_call_field_names(self._open_calls[choice])
                call = {"index": index, tool_type: {text_field: text}}
            case _:
                return super().format_event(event)
        return self.format_chunk(choice, {"delta": {"tool_calls": [call]}})

    def format_delta(self, text: str | None) -> Json:
        return {"delta": {} if text is None else {"content": text}}

    def format_content(self, choice: ChoiceAccumulator) -> Json:
        message: Json = {"role": "assistant", "content": choice.get_text(), "refusal": None}
        if self._includes_reasoning and (reasoning := choice.get_text("reasoning")):
            message |= _format_reasoning(reasoning)
        if calls := format_tool_calls(choice):
            message |= {"content": message["content"] or None, "tool_calls": calls}
        return {"message": message}

    def format_logprobs(self, logprobs: list[TokenLogprob]) -> Json:
        return {"content": format_logprob_entries(logprobs), "refusal": None}


def format_tool_calls(choice: ChoiceAccumulator) -> list[Json]:
    return [
        _format_tool_call(segment.call_id, segment, segment.text)
        for segment in choice.segments
        if segment.kind == "call"
    ]


def _format_reasoning(text: str) -> Json:
    return {"reasoning": text, "reasoning_content": text}  # Clients read either name.


def _get_call_field_names(call: ToolCallStart | Segment) -> tuple[str, str]:
    return ("custom", "input") if call.is_custom else ("function", "arguments")


def _format_tool_call(call_id: str, call: ToolCallStart | Segment, text: str) -> Json:
    tool_type, text_field = _get_call_field_names(call)
    name = qualify_tool_name(call.namespace, call.name)  # This API has no field for a namespace.
    return {"id": call_id, "type": tool_type, tool_type: {"name": name, text_field: text}}


class ChatCompletionsResource:
    @parse_input(ChatRequest)
    def on_post(self, request: Request, response: falcon.Response, body: ChatRequest) -> None:
        """Create a chat completion."""
        generation = body.translate_request(HttpAttachmentSource(request))
        stream = InferenceStream(request, body, generation)
        formatter = ChatFormatter(stream, body, generation)
        send_generation(response, stream, formatter, body.stream, generation.choice_count)
