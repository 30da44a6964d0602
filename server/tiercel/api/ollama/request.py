"""The request bodies of /api/chat and /api/generate."""

import re
from collections import defaultdict, deque
from typing import Annotated, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from tiercel.api.files.images import ImageReader
from tiercel.api.ollama.keep_alive import KeepAliveRequest
from tiercel.api.openai.chat import ChatToolCall
from tiercel.api.openai.content import Role
from tiercel.api.openai.tools import ToolList, convert_tools
from tiercel.api.translation.fields import (
    MAX_MESSAGES,
    Json,
    TokenId,
    TopLogprobCount,
    reject_if_set,
    reject_parameter,
)
from tiercel.api.translation.generation_request import GenerationRequest
from tiercel.api.translation.structured_output import ResponseFormat
from tiercel.rpc.generation import ChatMessage, Conversation, Generation, Prompts, ToolOptions

_IDENTITY_TEMPLATE = re.compile(r"\{\{ *\.Prompt *\}\}")


class OllamaOptions(GenerationRequest, kw_only=True):
    """Ollama's sampling options have llama-server's names. Options for loading are ignored."""

    model: str = ""  # unused: the request selects the model
    num_predict: Annotated[int, Meta(le=2**63 - 1)] | None = None  # 0 or less is no limit
    num_ctx: Annotated[int, Meta(le=2**63 - 1)] | None = None  # 0 or less is the served context


class OllamaRequest(KeepAliveRequest, kw_only=True):
    stream: bool | None = True
    options: OllamaOptions | None = None
    format: Literal["", "json"] | Json | None = None
    think: bool | Annotated[str, Meta(max_length=64)] | None = None
    truncate: bool | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobCount | None = None

    def __post_init__(self) -> None:
        self.stream = self.stream is not False

    def build_conversation(
        self, messages: list[ChatMessage], param: str, tools: ToolOptions | None = None
    ) -> Conversation:
        variables = {"enable_thinking": self.think} if isinstance(self.think, bool) else {}
        effort = self.think if isinstance(self.think, str) else None
        options = self.options or OllamaOptions()
        return Conversation(
            messages,
            tools,
            options.encode_variables(variables, effort),
            param=param,
            can_truncate=self.truncate is not False,
            truncation_length=max(options.num_ctx or 0, 0),
        )

    def build_generation(self, source: Conversation | Prompts) -> Generation:
        options, output_format = self.options or OllamaOptions(), None
        if options.repeat_last_n == 0:  # The penalties have no tokens to apply to.
            options = replace(options, repeat_penalty=1, presence_penalty=0, frequency_penalty=0)
        if self.format not in (None, ""):
            schema = self.format if isinstance(self.format, dict) else None
            response_format = ResponseFormat(type="json_object", schema=schema)
            output_format = response_format.to_output_format("format")
        return options.build_generation(
            source,
            max(options.num_predict or 0, 0) or None,
            (self.top_logprobs or 0) if self.logprobs else None,
            output_format,
        )


class OllamaMessage(msgspec.Struct):
    role: Role
    content: str | None = None
    thinking: str | None = None
    images: list[str] | None = None  # base64
    tool_calls: list[ChatToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def to_message(self, images: ImageReader, prefix: str) -> ChatMessage:
        """`prefix` is the start of the field names in errors."""
        if self.tool_calls and self.role != "assistant":
            reject_parameter(f"{prefix}tool_calls", "is allowed only with role 'assistant'")
        markers = [
            images.read_url(image, f"{prefix}images[{index}]")
            for index, image in enumerate(self.images or ())
        ]
        message = ChatMessage(
            "system" if self.role == "developer" else self.role,
            "".join(markers) + (self.content or ""),
            self.tool_name if self.role == "tool" else None,
            self.thinking,
            [
                call.to_tool_call(f"{prefix}tool_calls[{index}]")
                for index, call in enumerate(self.tool_calls or ())
            ],
            self.tool_call_id,
        )
        return images.attach_images(message)


class OllamaChatRequest(OllamaRequest, kw_only=True):
    messages: Annotated[list[OllamaMessage], Meta(max_length=MAX_MESSAGES)] | None = None
    tools: ToolList | None = None

    def to_generation(self, images: ImageReader) -> Generation:
        messages = [
            message.to_message(images, f"messages[{index}].")
            for index, message in enumerate(self.messages or ())
        ]
        _assign_call_ids(messages)
        tools = convert_tools(self.tools, None, None)
        conversation = self.build_conversation(messages, "messages", tools)
        last = messages[-1]
        conversation.continue_final_message = (
            len(messages) > 1 and last.role == "assistant" and not last.tool_calls
        )
        return self.build_generation(conversation)


def _assign_call_ids(messages: list[ChatMessage]) -> None:
    """Give each tool result its call's id. Most Ollama clients send a tool name, or nothing."""
    unanswered: set[str] = set()  # ids of the latest calls
    ids_by_name: defaultdict[str | None, deque[str]] = defaultdict(deque)  # None has all of them.
    for message_index, message in enumerate(messages):
        if message.tool_calls:
            ids_by_name.clear()
            for index, call in enumerate(message.tool_calls):
                call.id = call.id or f"call_{message_index}_{index}"
                ids_by_name[call.name].append(call.id)
                ids_by_name[None].append(call.id)
            unanswered = set(ids_by_name[None])
        elif message.role == "tool":
            candidates = ids_by_name[message.name or None]
            while candidates and message.tool_call_id not in unanswered:
                message.tool_call_id = candidates.popleft()
            unanswered.discard(message.tool_call_id or "")


class OllamaGenerateRequest(OllamaRequest, kw_only=True):
    prompt: str | None = None
    suffix: str | None = None
    system: str | None = None
    template: str | None = None
    context: list[TokenId] | None = None
    raw: bool | None = None
    images: list[str] | None = None  # base64

    def to_generation(self, images: ImageReader, has_chat_template: bool) -> Generation:
        if self.template and not _IDENTITY_TEMPLATE.fullmatch(self.template):
            reject_parameter("template", "is not supported; format the prompt and set 'raw'")
        if self.raw or self.suffix or self.template or not has_chat_template:
            reason = "needs a model's chat template, which 'raw' and 'suffix' bypass"
            reject_if_set(self, "system", "context", "images", reason=reason)
            suffix = "" if self.raw else self.suffix or ""  # A raw prompt has its own markers.
            generation = self.build_generation(Prompts([self.prompt or ""], suffix=suffix))
            # Editors list special tokens, such as <file_sep>, among the stop strings.
            generation.includes_special_tokens |= bool(generation.stop)
            return generation
        if self.context and self.images:
            reject_parameter("context", "cannot be combined with 'images'; use /api/chat")
        messages = [ChatMessage("system", self.system)] if self.system else []
        messages.append(
            OllamaMessage("user", self.prompt, images=self.images).to_message(images, "")
        )
        conversation = self.build_conversation(messages, "prompt")
        conversation.context_tokens = self.context or []
        generation = self.build_generation(conversation)
        generation.returns_token_ids = not self.images  # Token ids do not hold an image.
        return generation
