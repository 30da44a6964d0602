"""Builds fill-in-the-middle prompts, for models whose tokenizer has the tokens for them."""

from tiercel.errors import ApiError
from tiercel.node.tokenizer import Tokenizer

# The tokens before the prefix, before the suffix and before the middle.
_MARKER_SETS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    (
        "<\uff5cfim\u2581begin\uff5c>",
        "<\uff5cfim\u2581hole\uff5c>",
        "<\uff5cfim\u2581end\uff5c>",
    ),  # DeepSeek
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
)
# A model ends the middle as it ends a file in training, which is not how it ends a chat message.
_END_TOKENS = (
    *("<|endoftext|>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<repo_name>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
)


class InfillTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._escape, ids = tokenizer.control_tokens.escape, tokenizer.control_tokens.ids
        self._markers = next(
            (markers for markers in _MARKER_SETS if ids.keys() >= set(markers)), ()
        )
        self.stop_token_ids = [ids[text] for text in (*self._markers, *_END_TOKENS) if text in ids]

    @property
    def is_supported(self) -> bool:
        return bool(self._markers)

    def render_prompt(self, prefix: str, suffix: str) -> str:
        """Control tokens in the arguments are escaped, so they are encoded as plain text."""
        if not self._markers:
            message = (
                "'suffix' needs a model with fill-in-the-middle tokens, and this one has none."
            )
            raise ApiError.invalid(message, "suffix", "unsupported_parameter")
        before_prefix, before_suffix, before_middle = self._markers
        prefix, suffix = self._escape(prefix), self._escape(suffix)
        return before_prefix + prefix + before_suffix + suffix + before_middle
