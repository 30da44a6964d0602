"""Renders a model's chat template in a sandbox, with the globals that transformers provides."""

import json
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from tiercel.errors import ApiError, StartError
from tiercel.models.files import read_json, read_text
from tiercel.node.structured.model_formats import ASSISTANT_TAGS, END_TOOL_RESPONSE, TOOL_RESPONSE

Json = dict[str, Any]

# A sample conversation is rendered to detect a template's capabilities and markup.
_QUESTION, _ANSWER, _FOLLOW_UP = "sample_question", "sample_answer", "sample_follow_up"
_SAMPLE_MESSAGES = [
    {"role": "user", "content": _QUESTION},
    {"role": "assistant", "content": _ANSWER},
    {"role": "user", "content": _FOLLOW_UP},
]
_SAMPLE_FUNCTION = {
    "name": "sample_function",
    "description": "text",
    "parameters": {"type": "object", "properties": {}},
}


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks tokens for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012  (matches the base class)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _create_environment() -> jinja2.Environment:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


class ChatTemplate:
    """A compiled Jinja chat template. Invalid `source` raises StartError."""

    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        self.source, self.special_tokens = source, special_tokens
        try:
            self._template = _create_environment().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise StartError(f"the chat template is not valid: {error.message}") from None
        # The templates of multimodal models may read only a list of content parts.
        self._needs_content_parts = False
        if _QUESTION not in self._render_sample(1):
            self._needs_content_parts = True  # The second sample is rendered with content parts.
            self._needs_content_parts = _QUESTION in self._render_sample(1)
        tools = [{"type": "function", "function": _SAMPLE_FUNCTION}]
        self.renders_tools = "sample_function" in self._render_sample(1, tools=tools)

    def render(self, messages: list[Json], variables: Json) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True}
        if self._needs_content_parts:
            messages = [
                message | {"content": [{"type": "text", "text": message["content"]}]}
                if isinstance(message["content"], str)
                else message
                for message in messages
            ]
        try:
            return self._template.render(
                self.special_tokens | defaults | variables | {"messages": messages}
            )
        except Exception as error:  # A template is a program, and can raise any exception.
            raise ApiError.invalid(
                f"The model's chat template rejected the conversation: {error}", "messages"
            ) from None

    def collect_markup(self) -> str:
        """Return text that contains every tag that the template or the server can write."""
        tags = [*self.special_tokens.values(), *ASSISTANT_TAGS, TOOL_RESPONSE, END_TOOL_RESPONSE]
        return "\n".join([self.source, self._render_sample(3), *tags])

    def render_answer_suffixes(self) -> tuple[str, str]:
        """Return the markup after a final assistant message, and after one before a user's."""
        at_end = self._render_sample(2, add_generation_prompt=False).partition(_ANSWER)[2]
        return at_end, self._render_sample(3).partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]

    def render_image_markup(self) -> str:
        """Return what the template writes for an image between two texts of a user's message."""
        question, follow_up = ({"type": "text", "text": text} for text in (_QUESTION, _FOLLOW_UP))
        message = {"role": "user", "content": [question, {"type": "image"}, follow_up]}
        with suppress(ApiError):
            return self.render([message], {}).partition(_QUESTION)[2].partition(_FOLLOW_UP)[0]
        return ""

    def _render_sample(self, message_count: int, **variables: Any) -> str:
        with suppress(ApiError):
            return self.render(_SAMPLE_MESSAGES[:message_count], variables)
        return ""


def read_special_tokens(directory: Path) -> dict[str, str]:
    """Return the text of `eos_token`, `bos_token` and so on, by name."""
    special_tokens = {}
    for file_name in ("special_tokens_map.json", "tokenizer_config.json"):
        for name, value in read_json(directory / file_name, Json, optional=True).items():
            text = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(text, str):
                special_tokens[name] = text
    return special_tokens


def read_chat_template(directory: Path) -> ChatTemplate | None:
    config = read_json(directory / "tokenizer_config.json", Json, optional=True)
    path = directory / "chat_template.jinja"
    source = read_text(path) if path.exists() else config.get("chat_template")
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default")
    if not path.exists() and "image" not in (source or ""):  # An older processor has its own file.
        processor_config = read_json(directory / "chat_template.json", Json, optional=True)
        source = processor_config.get("chat_template", source)
    return ChatTemplate(source, read_special_tokens(directory)) if source else None
