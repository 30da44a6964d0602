"""The fields that every generation API accepts, natively or as vLLM and llama-server name them."""

from itertools import pairwise
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from tiercel.api.translation.fields import (
    MAX_STOP_COUNT,
    Json,
    OptionalLimit,
    StopString,
    StopStrings,
    TokenId,
    encode_template_variables,
    reject_parameter,
)
from tiercel.api.translation.structured_output import (
    ChoiceStrings,
    GrammarSource,
    StructuredOutputs,
)
from tiercel.api.translation.unsupported_fields import UnsupportedFields
from tiercel.errors import ApiError
from tiercel.rpc.generation import Conversation, Generation, OutputFormat, Prompts

_BadWord = Annotated[str, Meta(min_length=1, max_length=128)]
_DEFAULT_PENALTY_WINDOW = 64  # llama-server's


class ReasoningOptions(msgspec.Struct):
    effort: str | None = None
    max_tokens: OptionalLimit | None = None  # OpenRouter's name for the budget


class GenerationRequest(UnsupportedFields, kw_only=True):
    stop: StopString | StopStrings | None = None
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_COUNT)] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    n_predict: OptionalLimit | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    bad_words: Annotated[list[_BadWord], Meta(max_length=1024)] | None = None
    allowed_token_ids: Annotated[list[TokenId], Meta(min_length=1, max_length=2**20)] | None = None
    repeat_last_n: int | None = None

    add_special_tokens: bool | None = None
    truncate_prompt_tokens: OptionalLimit | None = None
    truncation_side: Literal["left", "right"] | None = None
    chat_template_kwargs: Json | None = None

    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | GrammarSource | None = None
    guided_regex: GrammarSource | None = None
    guided_choice: ChoiceStrings | None = None
    guided_grammar: GrammarSource | None = None
    json_schema: Json | None = None
    grammar: GrammarSource | None = None

    reasoning: ReasoningOptions | None = None
    thinking_token_budget: OptionalLimit | None = None
    reasoning_budget_tokens: OptionalLimit | None = None
    thinking_budget_tokens: OptionalLimit | None = None

    def get_reasoning_budgets(self) -> dict[str, int | None]:
        """Return the value of each field that limits reasoning, by its name."""
        return {
            "reasoning.max_tokens": self.reasoning.max_tokens if self.reasoning else None,
            "thinking_token_budget": self.thinking_token_budget,
            "reasoning_budget_tokens": self.reasoning_budget_tokens,
            "thinking_budget_tokens": self.thinking_budget_tokens,
        }

    def encode_variables(self, defaults: Json, effort: str | None = None) -> str:
        """Encode the chat template's variables. A reasoning budget of 0 turns reasoning off."""
        variables = defaults | (self.chat_template_kwargs or {})
        if 0 in self.get_reasoning_budgets().values():
            variables["enable_thinking"] = False
        return encode_template_variables(
            variables, effort or (self.reasoning.effort if self.reasoning else None)
        )

    def build_generation(
        self,
        source: Conversation | Prompts,
        max_tokens: int | None,
        top_logprobs: int | None,
        native_format: OutputFormat | None,
    ) -> Generation:
        """`native_format` comes from the API's own field. A `max_tokens` of -1 is no limit."""
        self.reject_unsupported_fields()
        self._check_penalty_window()
        max_tokens = max_tokens if self.n_predict is None else self.n_predict
        max_tokens = None if max_tokens == -1 else max_tokens
        if max_tokens is not None and (self.min_tokens or 0) > max_tokens:
            message = f"'min_tokens' ({self.min_tokens}) exceeds the token limit ({max_tokens})."
            raise ApiError.invalid(message, "min_tokens")
        if self.truncate_prompt_tokens == 0:
            reject_parameter("truncate_prompt_tokens", "must be positive or -1")
        return Generation(
            source=source,
            sampling=self.to_sampling_options(top_logprobs),
            max_tokens=max_tokens,
            max_reasoning_tokens=self._get_reasoning_budget(source),
            stop=[self.stop] if isinstance(self.stop, str) else self.stop or [],
            stop_tokens=self.stop_token_ids or [],
            ignore_eos=bool(self.ignore_eos),
            format=self._get_output_format(native_format),
            min_tokens=self.min_tokens or 0,
            bad_words=self.bad_words or [],
            allowed_tokens=self.allowed_token_ids or [],
            includes_stop_string=bool(self.include_stop_str_in_output),
            includes_special_tokens=self.skip_special_tokens is False,
            add_special_tokens=self.add_special_tokens,
            max_prompt_tokens=self.truncate_prompt_tokens,
            keeps_prompt_start=self.truncation_side == "right",
        )

    def _check_penalty_window(self) -> None:
        has_penalty = (
            self.presence_penalty
            or self.frequency_penalty
            or {self.repetition_penalty, self.repeat_penalty} - {None, 1}
        )
        if has_penalty and self.repeat_last_n not in (None, -1, _DEFAULT_PENALTY_WINDOW):
            reject_parameter(
                "repeat_last_n", "is not supported: penalties cover the whole sequence"
            )

    def _get_reasoning_budget(self, source: Conversation | Prompts) -> int | None:
        budgets = {
            name: budget
            for name, budget in self.get_reasoning_budgets().items()
            if budget is not None and budget >= 0
        }
        if budgets and isinstance(source, Prompts):
            reject_parameter(next(iter(budgets)), "needs a chat template; use /v1/chat/completions")
        # A model can reason even if that is turned off. It is then stopped after one token.
        return max(1, min(budgets.values())) if budgets else None

    def _get_output_format(self, native_format: OutputFormat | None) -> OutputFormat | None:
        guided = (self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        outputs = StructuredOutputs(*guided).to_output_formats("guided_")
        top_level = StructuredOutputs(self.json_schema, grammar=self.grammar or None)
        outputs += top_level.to_output_formats("", json_name="json_schema")
        if self.structured_outputs:
            outputs += self.structured_outputs.to_output_formats("structured_outputs.")
        outputs += [native_format] if native_format else []
        # A client for several servers may send the same format in each one's field.
        for first, second in pairwise(outputs):
            if msgspec.structs.replace(second, param=first.param) != first:
                message = f"Set '{first.param}' or '{second.param}', not both."
                raise ApiError.invalid(message, second.param)
        return outputs[0] if outputs else None
