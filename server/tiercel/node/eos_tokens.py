"""Collects a model's end-of-sequence tokens from its configuration, tokenizer and chat template."""

from tiercel.node.chat_template import ChatTemplate
from tiercel.node.tokenizer import Tokenizer


def collect_eos_token_ids(
    configured_ids: list[int],
    eos_token: str | None,
    tokenizer: Tokenizer,
    template: ChatTemplate | None,
) -> list[int]:
    """Extend `configured_ids`, which a fine-tune often inherits unchanged from its base model."""
    eos_ids = list(configured_ids)
    if eos_token and (eos_id := tokenizer.find_token_id(eos_token)) is not None:
        eos_ids.append(eos_id)
    if template:
        eos_ids += _find_message_terminator(eos_ids, tokenizer, template)
    return list(dict.fromkeys(eos_ids))


def _find_message_terminator(
    eos_ids: list[int], tokenizer: Tokenizer, template: ChatTemplate
) -> list[int]:
    """Return the control token after an answer, unless one of `eos_ids` already ends the message.

    In that case the first control token may only close a block, which more blocks can follow.
    """
    final_suffix, suffix_before_user = template.render_answer_suffixes()
    if set(eos_ids) & set(tokenizer.encode([suffix_before_user], add_special_tokens=False)[0]):
        return []
    # Some templates have no terminator: the model ends its answer with the next role's token.
    [suffix] = tokenizer.encode(
        [final_suffix.strip() or suffix_before_user.strip()], add_special_tokens=False
    )
    return [token for token in suffix[:1] if token in tokenizer.control_tokens.ids.values()]
