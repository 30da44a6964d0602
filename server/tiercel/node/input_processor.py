"""Validates a generation request, and converts its conversation or prompts to token ids."""

from typing import TYPE_CHECKING

from tiercel.errors import ApiError
from tiercel.node.chat_renderer import ChatRenderer, RenderedPrompt
from tiercel.node.chat_template import ChatTemplate
from tiercel.node.conversation_truncation import truncate_conversation
from tiercel.node.grammar_compiler import GrammarCompiler
from tiercel.node.image_template import remove_images
from tiercel.node.infill import InfillTemplate
from tiercel.node.structured.model_formats import HERMES
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.tokenizer import Tokenizer
from tiercel.rpc.generation import Conversation, Generation

if TYPE_CHECKING:
    from tiercel.node.image_planner import PlannedImage
    from tiercel.node.loaded_vision import LoadedVision

NO_VISION_ENCODER = "it has no vision encoder"


class InputProcessor:
    """One model's input processing. It can be slow, so callers run it off the event loop."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        vocab_size: int,
        max_model_len: int,
        eos_token_ids: list[int],
        vision: "LoadedVision | None" = None,
        text_only_reason: str = NO_VISION_ENCODER,
    ) -> None:
        self._image_planner = vision.planner if vision else None
        self._text_only_reason = text_only_reason
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._max_model_len = max_model_len
        image_template = vision.template if vision else None
        self._renderer = ChatRenderer(template, tokenizer, image_template) if template else None
        markup = (self._renderer.model_format if self._renderer else HERMES).markup
        # The tokens that produce no text in structured output.
        self.hidden_token_ids = frozenset(
            token_id
            for token_id, token in tokenizer.special_tokens.items()
            if token.content not in markup
        )
        self.infill_template = InfillTemplate(tokenizer)
        self.grammar_compiler = GrammarCompiler(
            tokenizer, vocab_size, eos_token_ids, self.hidden_token_ids
        )

    @property
    def supports_reasoning(self) -> bool:
        return bool(self._renderer and self._renderer.supports_reasoning)

    @property
    def renderer(self) -> ChatRenderer:
        if self._renderer is None:
            raise ApiError.invalid(
                "This model has no chat template; use /v1/completions.", "messages"
            )
        return self._renderer

    def process_request(
        self, request: Generation
    ) -> tuple[list[list[int]], OutputSpec, list["PlannedImage"]]:
        """Return each prompt's token ids, the output's structure and a conversation's images."""
        check_token_ids(list(request.sampling.logit_bias or ()), self._vocab_size, "logit_bias")
        check_token_ids(request.stop_tokens, self._vocab_size, "stop_token_ids")
        check_token_ids(request.allowed_tokens, self._vocab_size, "allowed_token_ids")
        _check_output_format(request)
        source = request.source
        if not isinstance(source, Conversation):
            prompts = [
                self._encode_prompt(self._add_suffix(item, source.suffix), request, "prompt")
                for item in source.items
            ]
            return prompts, OutputSpec(request.format), []
        rendered = self.render_conversation(source, request.max_tokens)
        if rendered.images and request.max_prompt_tokens:
            message = "'truncate_prompt_tokens' cannot be combined with images."
            raise ApiError.invalid(message, "truncate_prompt_tokens", "unsupported_parameter")
        spec = OutputSpec(
            request.format,
            source.tools,
            rendered.model_format,
            rendered.reasoning_state,
            rendered.suppressed_tokens,
        )
        tokens = self._encode_prompt(rendered.text, request, source.param)
        check_token_ids(source.context_tokens, self._vocab_size, "context")
        tokens, images = self.expand_images(source.context_tokens + tokens, rendered)
        self._check_length(len(tokens), self._get_max_length(request), source.param, is_exact=True)
        return [tokens], spec, images

    def expand_images(
        self, tokens: list[int], prompt: RenderedPrompt
    ) -> tuple[list[int], list["PlannedImage"]]:
        """Replace the image placeholders in `tokens`, which encode `prompt`."""
        if not (prompt.images and self._image_planner):
            return tokens, []
        return self._image_planner.expand_prompt(tokens, list(prompt.images))

    def render_conversation(
        self, conversation: Conversation, max_tokens: int | None = None
    ) -> RenderedPrompt:
        if conversation.list_images():
            conversation = self._check_images(conversation)
        if conversation.can_truncate:
            length = min(filter(None, (conversation.truncation_length, self._max_model_len)))
            conversation = truncate_conversation(
                conversation, self._count_tokens, length, max_tokens
            )
        return self.renderer.render(conversation)

    def _check_images(self, conversation: Conversation) -> Conversation:
        """Return a conversation with only images that the model can take, or raise ApiError."""
        if not self._image_planner:
            return remove_images(conversation, self._text_only_reason)
        for message in conversation.messages:
            if message.images and message.role == "assistant":
                param = message.images[0].param
                reason = f"'{param}' is an image, which an assistant message cannot contain."
                raise ApiError.invalid(reason, param, "invalid_value")
        return conversation

    def _count_tokens(self, conversation: Conversation) -> int:
        """Return the prompt's token count, or a lower bound that exceeds the context length."""
        prompt = self.renderer.render(conversation)
        text, image_token_count = prompt.text, 0
        if self._image_planner:
            if (count := self._image_planner.count_tokens(list(prompt.images))) is None:
                return self._max_model_len + 1
            image_token_count = count
        min_count = self._tokenizer.estimate_min_token_count(text, self._max_model_len)
        if min_count > self._max_model_len:
            return min_count
        return len(self._tokenizer.encode([text], add_special_tokens=False)[0]) + image_token_count

    def _get_max_length(self, request: Generation) -> int:
        return self._max_model_len - (request.max_tokens != 0)

    def _add_suffix(self, prompt: str | list[int], suffix: str) -> str | list[int]:
        if suffix and isinstance(prompt, str):
            return self.infill_template.render_prompt(prompt, suffix)
        return prompt

    def _truncate_prompt(
        self, prompt: str | list[int], request: Generation, add_special_tokens: bool
    ) -> list[int]:
        """Apply `max_prompt_tokens`. The special tokens that the tokenizer adds are kept."""
        assert request.max_prompt_tokens
        max_count = min(request.max_prompt_tokens, self._get_max_length(request))
        if max_count == -1:  # The output gets its limit, up to half of the context.
            output_count = 1 if request.max_tokens is None else request.max_tokens
            max_count = self._max_model_len - min(output_count, self._max_model_len // 2)
        if not isinstance(prompt, str):
            return prompt[:max_count] if request.keeps_prompt_start else prompt[-max_count:]
        prefix, suffix = self._tokenizer.get_enclosing_tokens() if add_special_tokens else ([], [])
        text_count = max(0, max_count - len(prefix) - len(suffix))
        keeps_start = request.keeps_prompt_start
        return (
            prefix
            + self._tokenizer.encode_truncated(prompt, text_count, keeps_start=keeps_start)
            + suffix
        )

    def _encode_prompt(self, prompt: str | list[int], request: Generation, param: str) -> list[int]:
        max_length = self._get_max_length(request)
        add_special_tokens = request.add_special_tokens
        if add_special_tokens is None:  # A chat template writes its own BOS token.
            add_special_tokens = not isinstance(request.source, Conversation)
        if request.max_prompt_tokens:
            prompt = self._truncate_prompt(prompt, request, add_special_tokens)
        elif isinstance(prompt, str):
            min_count = self._tokenizer.estimate_min_token_count(prompt, max_length)
            self._check_length(min_count, max_length, param, is_exact=False)
            [prompt] = self._tokenizer.encode([prompt], add_special_tokens=add_special_tokens)
        if not prompt:
            raise ApiError.invalid("The prompt is empty.", param)
        self._check_length(len(prompt), max_length, param, is_exact=True)
        check_token_ids(prompt, self._vocab_size, param)
        return prompt

    def _check_length(
        self, token_count: int, max_length: int, param: str, *, is_exact: bool
    ) -> None:
        if token_count > max_length:
            # To decide to compact a conversation, clients match OpenAI's "maximum context length"
            # or Anthropic's "prompt is too long: N tokens > M maximum".
            count = f"{'' if is_exact else 'over '}{token_count} tokens"
            raise ApiError.invalid(
                f"This model's maximum context length is {self._max_model_len} tokens, including "
                f"the output, and the prompt has {count} "
                f"(prompt is too long: {count} > {max_length} maximum).",
                param,
                "context_length_exceeded",
            )


def _check_output_format(request: Generation) -> None:
    if not (output_format := request.format):
        return
    tools = request.source.tools if isinstance(request.source, Conversation) else None
    if output_format.kind != "json_schema" and tools and tools.allowed_names:
        param = output_format.param
        message = f"'{param}' can be combined with 'tools' only if it is a JSON schema."
        raise ApiError.invalid(message, param, "unsupported_parameter")


def check_token_ids(tokens: list[int], vocab_size: int, param: str) -> None:
    if tokens and max(tokens) >= vocab_size:
        raise ApiError.invalid(
            f"Token id {max(tokens)} in {param} is out of range: "
            f"the model's vocabulary size is {vocab_size}.",
            param,
        )
