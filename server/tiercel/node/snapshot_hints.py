"""Finds the positions in a prompt at which a later prompt is likely to diverge from it.

A model with recurrent state can resume only from a snapshot, so the engine takes one at each.
"""

from collections.abc import Collection


def find_snapshot_hints(
    prompt: list[int], eos_token_ids: Collection[int], reasoning_token_id: int | None
) -> list[int]:
    """Return the ends of up to three messages. A chat template ends each with an EOS token.

    The first message is the system prompt, which other conversations share. The reply follows the
    last message, and the next prompt may rewrite it. Templates also drop the reasoning of a whole
    tool loop at the next user message, so that prompt diverges where the earliest reasoning starts.
    """
    ends = [index + 1 for index, token in enumerate(prompt) if token in eos_token_ids]
    if not ends:
        return []
    hints = {ends[0], ends[-1]}
    if reasoning_token_id is not None and reasoning_token_id in prompt[ends[0] :]:
        reasoning_start = prompt.index(reasoning_token_id, ends[0])
        hints.add(max(end for end in ends if end <= reasoning_start))
    return sorted(hints)
