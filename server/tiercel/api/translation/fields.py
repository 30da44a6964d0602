"""Request fields that several API formats share, with their limits."""

import re
from typing import Annotated, Any, NoReturn

import msgspec
from msgspec import Meta

from tiercel.api.http.errors import make_missing_parameter_error
from tiercel.api.translation.user_fields import UserFields
from tiercel.errors import ApiError, quote_text
from tiercel.rpc.generation import SamplingOptions
from tiercel.settings import MIB

Json = dict[str, Any]

MAX_MESSAGES = 10_000
MAX_BATCH_SIZE = 2048  # prompts times n, texts to embed, documents to rank
MAX_STOP_COUNT = 64
MAX_SCHEMA_BYTES = MIB
_MAX_SCHEMA_DEPTH = 100
_RANDOM_SEED = -1  # llama-server's default, which its clients send
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?: *+[\w.-]++=[^;\s]*+;?)*+\s*+")

TokenId = Annotated[int, Meta(ge=0, le=2**31 - 1)]
TokenCount = Annotated[int, Meta(ge=1, le=2**63 - 1)]
OptionalLimit = Annotated[int, Meta(ge=-1, le=2**63 - 1)]  # -1 is no limit
TopLogprobCount = Annotated[int, Meta(ge=0, le=20)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Temperature = Annotated[float, Meta(ge=0, le=2)]
StopString = Annotated[str, Meta(max_length=4096)]
StopStrings = Annotated[list[StopString], Meta(max_length=MAX_STOP_COUNT)]
# msgspec allows one list type in a union, so `to_batch` checks that a list is uniform.
TextOrTokens = str | Annotated[list[str | TokenId | list[TokenId]], Meta(min_length=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


def reject_parameter(param: str, reason: str = "is not supported") -> NoReturn:
    raise ApiError.invalid(f"'{param}' {reason}.", param, "unsupported_parameter")


def reject_if_set(body: object, *names: str, reason: str = "is not supported") -> None:
    for name in names:
        if getattr(body, name) not in (None, False, [], {}, ""):
            reject_parameter(name, reason)


def reject_content_part(param: str, part_type: str) -> NoReturn:
    message = f"'{param}' has type {quote_text(part_type)}; use text, an image or a file."
    raise ApiError.invalid(message, param)


def check_modalities(modalities: list[str] | None, param: str) -> None:
    if set(modalities or ()) - {"text"}:
        reject_parameter(param, "can only be ['text']: the model generates text only")


def check_truncation(truncation: object, param: str) -> None:
    if truncation not in (None, "disabled"):
        reject_parameter(param, "can only be 'disabled': prompts are never truncated")


def raise_missing_parameter(param: str) -> NoReturn:
    raise make_missing_parameter_error(param)


def remove_billing_header(system_text: str) -> str:
    """Remove the line that starts Claude Code's system prompt, which would defeat the prefix cache.

    It changes with each request, and is addressed to Anthropic's servers instead of the model.
    """
    return _BILLING_HEADER.sub("", system_text, count=1)


def to_batch(value: TextOrTokens, param: str) -> list[str | list[int]]:
    if isinstance(value, str):
        return [value]
    tokens = [item for item in value if isinstance(item, int)]
    if len(tokens) == len(value):
        return [tokens]
    if len(set(map(type, value))) > 1:
        raise ApiError.invalid(f"'{param}' mixes strings, token ids or lists of them.", param)
    if len(value) > MAX_BATCH_SIZE:
        raise ApiError.invalid(
            f"'{param}' has {len(value)} items; the limit is {MAX_BATCH_SIZE}.", param
        )
    return [item for item in value if not isinstance(item, int)]


def encode_bounded_json(value: Json | list[str], param: str) -> str:
    """Encode a schema or other client JSON for a node, after checking its size and depth."""
    text = msgspec.json.encode(value)
    if len(text) > MAX_SCHEMA_BYTES:
        raise ApiError.invalid(f"'{param}' exceeds the limit of {MAX_SCHEMA_BYTES} bytes.", param)
    level: list[Any] = [value]
    for _ in range(_MAX_SCHEMA_DEPTH):
        nested = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for item in nested for child in item if isinstance(child, dict | list)]
        if not level:
            return text.decode()
    raise ApiError.invalid(f"'{param}' is nested more than {_MAX_SCHEMA_DEPTH} levels deep.", param)


def encode_template_variables(variables: Json | None, reasoning_effort: str | None = None) -> str:
    """Encode the chat template's variables, with `reasoning_effort` under its usual names."""
    for name in ("messages", "tools"):
        if variables and name in variables:
            reject_parameter(f"chat_template_kwargs.{name}", "is set from the request itself")
    defaults = (
        {"reasoning_effort": reasoning_effort, "enable_thinking": reasoning_effort != "none"}
        if reasoning_effort
        else {}
    )
    return encode_bounded_json(defaults | (variables or {}), "chat_template_kwargs")


class SamplingRequest(UserFields, kw_only=True):
    """The sampling fields of a request. Every API accepts them, natively or as extensions."""

    stream: bool | None = None
    ignore_eos: bool | None = None
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] | None = None  # 0 and -1 keep every token
    min_p: Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: _RepetitionPenalty | None = None
    repeat_penalty: _RepetitionPenalty | None = None  # llama-server's name
    # llama-server also takes pairs, in which false bans the token.
    logit_bias: dict[TokenId, _Bias] | list[tuple[TokenId, _Bias | bool]] | None = None
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None

    def to_sampling_options(self, top_logprobs: int | None = None) -> SamplingOptions:
        logit_bias = self.logit_bias
        if isinstance(logit_bias, list):
            logit_bias = {
                token: -100.0 if bias is False else float(bias) for token, bias in logit_bias
            }
        return SamplingOptions(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k and max(self.top_k, 0),
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty or self.repeat_penalty,
            logit_bias=logit_bias,
            seed=None if self.seed is None or self.seed == _RANDOM_SEED else self.seed % 2**64,
            top_logprobs=top_logprobs,
        )
