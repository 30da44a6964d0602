"""Appends an assistant prefill to a rendered prompt, and opens or closes its reasoning block."""

from tiercel.node.structured.model_formats import ModelFormat
from tiercel.node.structured.output_spec import ReasoningState


def append_prefill(
    prompt: str,
    prefill: str,
    prefill_reasoning: str,
    model_format: ModelFormat,
    *,
    reasoning_enabled: bool,
) -> tuple[str, ReasoningState]:
    """Append `prefill` to `prompt`, and return the state in which the output starts.

    Some templates open the reasoning block regardless of `enable_thinking`. It is closed here if
    `reasoning_enabled` is false, or if `prefill` is the start of an answer.
    """
    syntax, channels = model_format.reasoning, model_format.channels
    if channels and (prefill or not reasoning_enabled):
        # No single token opens a channel, so reasoning is disabled with an empty block.
        header = channels.format_header(channels.answer_channel) if prefill else ""
        block = syntax.opening + prefill_reasoning + syntax.closing
        return prompt + block + header + prefill, ReasoningState.CLOSED
    prompt_suffix = prompt[-100:].rstrip()
    prefill_opens_block = prefill.lstrip().startswith(syntax.opening)
    prefill_closes_block = syntax.closing in prefill
    if prompt_suffix.endswith(syntax.opening):
        if prefill_opens_block:
            prefill = prefill.lstrip().removeprefix(syntax.opening)
            prefill = prefill.removeprefix("\n") if prompt.endswith("\n") else prefill
        elif not prefill_closes_block and (prefill or not reasoning_enabled):
            closing_tag = syntax.padded_closing if prompt.endswith("\n") else syntax.closing
            return prompt + prefill_reasoning + closing_tag + prefill, ReasoningState.CLOSED
        is_open = not prefill_closes_block
    elif prefill or (prompt_suffix.endswith(syntax.closing) and not channels):
        is_open = prefill_opens_block and not prefill_closes_block
    else:
        return prompt, ReasoningState.MAY_OPEN
    return prompt + prefill, ReasoningState.OPEN if is_open else ReasoningState.CLOSED
