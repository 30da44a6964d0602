"""Formats the input of an embedding or rerank request with the model's chat template."""

from typing import Any

from tiercel.errors import ApiError, StartError
from tiercel.models.pooler import Pooler
from tiercel.node.chat_template import ChatTemplate
from tiercel.node.tokenizer import Tokenizer

_SAMPLE_INSTRUCTION = "sample_instruction"


class PoolingTemplate:
    """Uses the roles of sentence-transformers. Raises StartError if the template omits a text."""

    def __init__(self, template: ChatTemplate | None, tokenizer: Tokenizer, pooler: Pooler) -> None:
        if template is None:
            raise StartError("modality_config has 'message', but the model has no chat template")
        self._template, self._escape = template, tokenizer.control_tokens.escape
        self._variables: dict[str, Any] = {"add_generation_prompt": False}
        self._variables |= pooler.template_variables or {}
        self._roles = ("query", "document") if pooler.is_reranker else ("user",)
        samples = [f"sample_{role}" for role in self._roles]
        try:
            prompt = self.render_prompt(pooler.default_prompt, *samples)
            other_prompt = self.render_prompt(pooler.default_prompt, *samples[:-1], "0")
        except ApiError as error:
            raise StartError(error.message) from None
        for role, sample in zip(self._roles, samples, strict=True):
            if sample not in prompt:
                raise StartError(f"the chat template omits the text of the role {role!r}")
        try:
            instructed_prompt = self.render_prompt(_SAMPLE_INSTRUCTION, *samples)
        except ApiError:
            instructed_prompt = ""
        self.renders_instruction = _SAMPLE_INSTRUCTION in instructed_prompt
        # The tokens after the last text. Truncation keeps them, because the last one is pooled.
        self.suffix_tokens = _find_common_suffix(
            *tokenizer.encode([prompt, other_prompt], add_special_tokens=False)
        )

    def render_prompt(self, instruction: str, *texts: str) -> str:
        """Control tokens in the arguments are escaped, so they are encoded as plain text."""
        contents = [("system", instruction)] if instruction else []
        contents += zip(self._roles, texts, strict=True)
        messages = [{"role": role, "content": self._escape(text)} for role, text in contents]
        return self._template.render(messages, self._variables)


def _find_common_suffix(first: list[int], second: list[int]) -> list[int]:
    length = 0
    while length < min(len(first), len(second)) and first[-1 - length] == second[-1 - length]:
        length += 1
    return first[len(first) - length :]
