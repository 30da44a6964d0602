"""The fields that embedding and rerank requests share, most of them from vLLM."""

from typing import Literal

from tiercel.api.translation.fields import Json, OptionalLimit, reject_if_set, reject_parameter
from tiercel.api.translation.user_fields import UserFields


class PoolingRequest(UserFields, kw_only=True):
    truncate: bool | None = None
    truncate_prompt_tokens: OptionalLimit | None = None  # -1 is the model's limit
    use_activation: bool | None = None
    # Declared only so that they can be rejected.
    truncation_side: Literal["left", "right"] | None = None
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None

    def check_supported(self) -> None:
        reject_if_set(self, "chat_template_kwargs")
        if self.truncation_side == "left":
            reject_parameter("truncation_side", "can only be 'right'")
        if self.add_special_tokens is False:
            reject_parameter("add_special_tokens", "cannot be false: the model needs them")
        if self.truncate_prompt_tokens == 0:
            reject_parameter("truncate_prompt_tokens", "must be positive or -1")

    @property
    def can_truncate(self) -> bool:
        return bool(self.truncate or self.truncate_prompt_tokens)

    @property
    def max_input_tokens(self) -> int | None:
        return None if self.truncate_prompt_tokens == -1 else self.truncate_prompt_tokens
