"""Renders a conversation with a model's chat template, so that none of its text is lost.

Templates drop or reject role sequences that they do not expect, often depending on the rest of the
conversation. Each conversation is therefore first rendered with a numbered placeholder for each
text, in one layout after another, until every placeholder appears in the prompt.
"""

import dataclasses
import hashlib
import json
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tiercel.errors import ApiError
from tiercel.node.chat_template import ChatTemplate
from tiercel.node.image_template import ImageTemplate, split_content
from tiercel.node.message_layout import add_instructions, list_layouts
from tiercel.node.reasoning import append_prefill
from tiercel.node.structured.model_formats import (
    ASSISTANT_TAGS,
    HERMES,
    ModelFormat,
    build_tool_instructions,
    detect_format,
    detect_reasoning,
)
from tiercel.node.structured.output_spec import ReasoningState
from tiercel.node.tokenizer import Tokenizer
from tiercel.rpc.generation import ChatMessage, Conversation, ImageInput, Tool, ToolCall

Json = dict[str, Any]

_PLACEHOLDER = re.compile(r"placeholder_\d+_")


class RenderedPrompt(NamedTuple):
    text: str  # with the control tokens in the client's text escaped
    model_format: ModelFormat  # of the output
    reasoning_state: ReasoningState  # the state in which the output starts
    suppressed_tokens: tuple[int, ...] = ()  # ids that must not be sampled
    images: Sequence[ImageInput] = ()  # in the order of their placeholders in `text`


class _Placeholders:
    """Replaces a conversation's texts in a trial rendering, and checks that none is dropped."""

    def __init__(self) -> None:
        self._descriptions: dict[str, str] = {}

    def create_placeholder(self, description: str) -> str:
        placeholder = f"placeholder_{len(self._descriptions)}_"
        self._descriptions[placeholder] = description
        return placeholder

    def replace_texts(self, message: ChatMessage) -> ChatMessage:
        calls = [
            ToolCall(call.id, call.name, f'{{"key": "{self.create_placeholder("a tool call")}"}}')
            for call in message.tool_calls
        ]
        content = message.content and "text"
        if content and not calls:  # Llama's and Mistral's formats have no text beside a call.
            content = self._replace_content(message)
        return ChatMessage(message.role, content, message.name, None, calls, message.tool_call_id)

    def _replace_content(self, message: ChatMessage) -> str:
        description = f"a message with the role '{message.role}'"
        if not message.images:
            return self.create_placeholder(description)
        markers = {image.marker for image in message.images}
        return "".join(
            piece if piece in markers else self.create_placeholder(description)
            for piece in split_content(message.content, markers)
        )

    def check_present(self, prompt: str, param: str) -> None:
        found = set(_PLACEHOLDER.findall(prompt))
        for placeholder, description in self._descriptions.items():
            if placeholder not in found:
                error_message = f"The model's chat template omits {description} from the prompt."
                raise ApiError.invalid(error_message, param)


class ChatRenderer:
    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        image_template: ImageTemplate | None = None,
    ) -> None:
        """Without `image_template`, conversations must have no images."""
        self._image_template = image_template
        self._template, self._escape = template, tokenizer.control_tokens.escape
        native_format = detect_format(template.source) if template.renders_tools else None
        model_format = native_format or HERMES
        reasoning = detect_reasoning(template.source, model_format)
        self.supports_reasoning = reasoning is not None
        reasoning = reasoning or model_format.reasoning
        self.model_format = dataclasses.replace(model_format, reasoning=reasoning)
        self._has_native_tools = native_format is not None
        self._layouts = list_layouts(
            native_calls=self._has_native_tools and "tool_calls" in template.source,
            native_results=model_format.has_tool_role,
        )
        self._assistant_tags = ASSISTANT_TAGS.union(reasoning.tags)
        self._inlines_reasoning = (
            self.supports_reasoning
            and reasoning.is_replayed_in_content
            and "reasoning_content" not in template.source
        )
        think_token = tokenizer.find_token_id(reasoning.opening)
        # If the template ignores enable_thinking, only the sampler can prevent the opening tag.
        reads_enable_thinking = "enable_thinking" in template.source
        self._think_token_ids = (
            () if think_token is None or reads_enable_thinking else (think_token,)
        )

    def render(self, conversation: Conversation) -> RenderedPrompt:
        try:
            messages = list(map(self._escape_message, conversation.messages))
            has_prefill = conversation.continue_final_message
            prefill = messages.pop() if has_prefill else ChatMessage("assistant", "")
            variables = self._escape_json(json.loads(conversation.variables))
            text, images = self._render_messages(conversation, messages, variables)
        except RecursionError:
            raise ApiError.invalid("The request's JSON is nested too deeply.") from None
        if not self.supports_reasoning:
            return RenderedPrompt(
                text + prefill.content, self.model_format, ReasoningState.CLOSED, images=images
            )
        reasoning_enabled = variables.get("enable_thinking") is not False
        text, reasoning_state = append_prefill(
            text,
            prefill.content,
            prefill.reasoning or "",
            self.model_format,
            reasoning_enabled=reasoning_enabled,
        )
        suppress_think = reasoning_state is ReasoningState.MAY_OPEN and not reasoning_enabled
        suppressed_tokens = self._think_token_ids if suppress_think else ()
        if suppress_think and conversation.tools and conversation.tools.required:
            reasoning_state = ReasoningState.CLOSED  # The grammar then allows only a call.
        model_format = self.model_format
        if prefill.content:
            model_format = model_format.skip_answer_header()
        return RenderedPrompt(text, model_format, reasoning_state, suppressed_tokens, images)

    def _render_messages(
        self, conversation: Conversation, messages: list[ChatMessage], variables: Json
    ) -> tuple[str, list[ImageInput]]:
        placeholders, trial_variables = _Placeholders(), variables
        if conversation.tools and conversation.tools.allowed_names:
            functions = list(map(_to_template_function, conversation.tools.definitions))
            if self.model_format.needs_descriptions:
                functions = [{"description": ""} | function for function in functions]
            tools = self._escape_json(functions)
            if self._has_native_tools:
                trial_name = placeholders.create_placeholder("the tools")
                trial_tool = _to_template_function(Tool(trial_name, "text", None))
                trial_variables = variables | _wrap_tools([trial_tool])
                variables = variables | _wrap_tools(tools)
            else:
                messages = add_instructions(messages, build_tool_instructions(tools))
        if conversation.instructions:
            messages = add_instructions(messages, self._escape(conversation.instructions))

        trial_messages = list(map(placeholders.replace_texts, messages))
        images = {image.marker: image for image in conversation.list_images()}
        # Many templates read image parts only from a user's message, so others may need markup.
        attempts = list(product(self._layouts, (False, True) if images else (False,)))
        for layout, use_markup in attempts:
            try:
                rewritten = layout.rewrite_messages(trial_messages, self.model_format)
                prompt = self._render_template(rewritten, trial_variables, images, use_markup)
                placeholders.check_present(prompt, conversation.param)
                rewritten = layout.rewrite_messages(messages, self.model_format)
                prompt = self._render_template(rewritten, variables, images, use_markup)
                return prompt, self._list_rendered_images(prompt, rewritten, images, conversation)
            except ApiError:
                if (layout, use_markup) == attempts[-1]:
                    raise
        raise AssertionError("the last layout returns or raises")

    def _render_template(
        self,
        messages: list[ChatMessage],
        variables: Json,
        markers: Container[str],
        use_markup: bool,
    ) -> str:
        template_messages = list(self._to_template_messages(messages))
        if markers and self._image_template:
            for message in template_messages:
                message["content"] = self._image_template.convert_content(
                    message["content"], markers, use_markup=use_markup and message["role"] != "user"
                )
        return self._template.render(template_messages, variables)

    def _list_rendered_images(
        self,
        prompt: str,
        messages: list[ChatMessage],
        images: dict[str, ImageInput],
        conversation: Conversation,
    ) -> list[ImageInput]:
        """A layout may have reordered the messages. Raise ApiError if `prompt` omits an image."""
        if not (images and self._image_template):
            return []
        pieces = (piece for message in messages for piece in split_content(message.content, images))
        ordered_images = [images[piece] for piece in pieces if piece in images]
        self._image_template.check_present(prompt, len(ordered_images), conversation.param)
        return ordered_images

    def _to_template_messages(self, messages: list[ChatMessage]) -> Iterator[Json]:
        function_names: dict[str | None, str] = {}
        for message in messages:
            if self._inlines_reasoning and message.reasoning:
                syntax = self.model_format.reasoning
                content = syntax.opening + message.reasoning + syntax.closing + message.content
                message = replace(message, content=content, reasoning=None)
            template_message = _to_template_message(message)
            function_names.update((call.id, call.name) for call in message.tool_calls)
            calls = list(map(self._to_template_call, message.tool_calls))
            if message.role == "tool":
                template_message["tool_call_id"] = self._format_call_id(message.tool_call_id or "")
                template_message.setdefault("name", function_names.get(message.tool_call_id, ""))
            yield template_message | {"tool_calls": calls} if calls else template_message

    def _to_template_call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": self._decode_arguments(call.arguments)}
        return {"id": self._format_call_id(call.id), "type": "function", "function": function}

    def _decode_arguments(self, text: str) -> Any:
        # Templates take arguments as an object. Truncated JSON is passed as a string.
        arguments: Any = text or {}
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(text)
        # Decoding a \u escape can complete a control token, so the strings are escaped again.
        return self._escape_json(arguments)

    def _escape_arguments(self, text: str) -> str:
        # A format with its own notation decodes the JSON when it writes a call as message text.
        if self.model_format.arguments and isinstance(value := self._decode_arguments(text), dict):
            return json.dumps(value, ensure_ascii=False)
        return self._escape(text)

    def _format_call_id(self, call_id: str) -> str:
        if self.model_format.needs_short_ids and not (len(call_id) == 9 and call_id.isalnum()):
            return hashlib.sha256(call_id.encode()).hexdigest()[:9]
        return call_id

    def _escape_message(self, message: ChatMessage) -> ChatMessage:
        escape = self._escape
        exempt_tags = self._assistant_tags if message.role == "assistant" else ()
        return replace(
            message,
            content=escape(message.content, exempt_tags),
            name=message.name and escape(message.name),
            reasoning=message.reasoning and escape(message.reasoning),
            tool_calls=[
                ToolCall(escape(call.id), escape(call.name), self._escape_arguments(call.arguments))
                for call in message.tool_calls
            ],
            tool_call_id=message.tool_call_id and escape(message.tool_call_id),
        )

    def _escape_json(self, value: Any) -> Any:
        match value:
            case str():
                return self._escape(value)
            case list():
                return [self._escape_json(item) for item in value]
            case dict():
                return {self._escape(key): self._escape_json(item) for key, item in value.items()}
        return value


def _to_template_message(message: ChatMessage) -> Json:
    template_message = {"role": message.role, "content": message.content}
    if message.name:
        template_message["name"] = message.name
    if message.reasoning:  # Templates use different keys for it.
        template_message |= dict.fromkeys(
            ("reasoning_content", "reasoning", "thinking"), message.reasoning
        )
    return template_message


def _to_template_function(tool: Tool) -> Json:
    parameters = json.loads(tool.parameters or '{"type": "object", "properties": {}}')
    description_field = {} if tool.description is None else {"description": tool.description}
    return {"name": tool.name, **description_field, "parameters": parameters}


def _wrap_tools(functions: list[Json]) -> Json:
    return {"tools": [{"type": "function", "function": function} for function in functions]}
