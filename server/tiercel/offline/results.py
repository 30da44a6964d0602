"""The results and errors of `tiercel.LLM`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from tiercel.api.openai.chat import format_tool_calls
from tiercel.api.openai.choices import format_logprob_entries, format_prompt_logprobs
from tiercel.api.translation.choice_accumulator import ChoiceAccumulator
from tiercel.api.translation.fields import Json
from tiercel.rpc.common import Usage


@dataclass(frozen=True, slots=True)
class TokenUsage:
    prompt_tokens: int
    completion_tokens: int  # of all choices, including reasoning
    cached_tokens: int  # the prompt tokens that came from the prefix cache
    reasoning_tokens: int


@dataclass(frozen=True, slots=True)
class Choice:
    text: str
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] = field(repr=False)  # including reasoning and a stop token
    reasoning: str | None
    tool_calls: list[Json]  # as in a chat completion's message
    logprobs: list[Json] | None = field(repr=False)  # as in a chat completion's logprobs.content

    @classmethod
    def from_accumulator(cls, choice: ChoiceAccumulator, has_logprobs: bool) -> Self:
        return cls(
            choice.get_text(),
            choice.finish_event.reason,
            choice.finish_event.token_ids or [],
            choice.get_text("reasoning") or None,
            format_tool_calls(choice),
            format_logprob_entries(choice.get_logprobs()) if has_logprobs else None,
        )

    @property
    def message(self) -> Json:
        """The assistant message to append to a conversation."""
        message = {"role": "assistant", "content": self.text}
        extra_fields = {"reasoning": self.reasoning, "tool_calls": self.tool_calls}
        return message | {name: value for name, value in extra_fields.items() if value}


@dataclass(frozen=True, slots=True)
class GenerationResult(Choice):
    """The output for one prompt. The inherited fields are those of its first choice."""

    usage: TokenUsage
    choices: list[Choice] = field(repr=False)  # `n` of them
    prompt_token_ids: list[int] = field(repr=False)
    prompt_logprobs: list[Json | None] | None = field(repr=False)


@dataclass(frozen=True, slots=True, eq=False)
class EmbeddingResult:
    embedding: NDArray[np.float32]


class RequestError(ValueError):
    """The input at `index` failed. `status`, `code` and `param` are those of the HTTP API.

    When it is raised, `results` has an entry for each input: its result, or None if it had not
    finished.
    """

    def __init__(
        self, message: str, index: int, status: int, code: str | None, param: str | None
    ) -> None:
        super().__init__(message, index, status, code, param)  # Unpickling passes them all.
        self.index, self.status, self.code, self.param = index, status, code, param
        self.results: list[Any] = []

    def __str__(self) -> str:
        return str(self.args[0])


def create_generation_result(
    accumulators: list[ChoiceAccumulator], usage: Usage, has_logprobs: bool
) -> GenerationResult:
    choices = [Choice.from_accumulator(choice, has_logprobs) for choice in accumulators]
    first, prompt_logprobs = choices[0], accumulators[0].prompt_logprobs
    reasoning_tokens = sum(choice.finish_event.reasoning_tokens for choice in accumulators)
    return GenerationResult(
        **{item.name: getattr(first, item.name) for item in fields(Choice)},
        usage=TokenUsage(
            usage.prompt_tokens, usage.output_tokens, usage.cached_tokens, reasoning_tokens
        ),
        choices=choices,
        prompt_token_ids=accumulators[0].finish_event.prompt_token_ids or [],
        prompt_logprobs=format_prompt_logprobs(prompt_logprobs) if prompt_logprobs else None,
    )
