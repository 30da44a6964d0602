"""Checks that a draft model suits its target, and plans the memory of both."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from tiercel import _engine
from tiercel.errors import StartError, quote_text
from tiercel.models.architectures import read_model_config
from tiercel.models.config import ModelConfig
from tiercel.models.files import read_bytes
from tiercel.models.memory_plan import MIN_MODEL_LEN, DeviceMemory, MemoryPlan, plan_memory
from tiercel.models.pooler import drop_missing_lm_head
from tiercel.settings import MIB

# A draft model is profitable only in small batches, so it needs few slots of recurrent state.
_STATE_SLOT_COUNT = 32


@contextmanager
def attribute_errors_to_draft(source: str) -> Iterator[None]:
    try:
        yield
    except StartError as error:
        raise StartError(f"cannot use the draft model {source}: {error}") from None


def read_draft_config(directory: Path, target: ModelConfig) -> ModelConfig:
    """Return the draft model's config. Raises StartError unless both models can generate."""
    if not target.has_lm_head:
        raise StartError("the target model has no lm_head, so it generates no tokens")
    config = drop_missing_lm_head(directory, read_model_config(directory))
    if not config.has_lm_head:
        raise StartError("it has no lm_head, so it generates no tokens")
    return config


def check_vocabulary(directory: Path, target_directory: Path) -> None:
    """Raise StartError if a token id has a different text in the two models.

    Added tokens, and ids that only one model has, may differ: they can only cost draft tokens.
    """
    paths = [path / "tokenizer.json" for path in (directory, target_directory)]
    if read_bytes(paths[0]) == read_bytes(paths[1]):
        return
    tokens, target_tokens = map(_read_ordinary_tokens, paths)
    common_ids = tokens.keys() & target_tokens.keys()
    if conflicts := [token for token in common_ids if tokens[token] != target_tokens[token]]:
        token = min(conflicts)
        raise StartError(
            f"its vocabulary differs from the target model's in {len(conflicts)} tokens: token "
            f"{token} is {quote_text(tokens[token])} instead of {quote_text(target_tokens[token])}"
        )


def _read_ordinary_tokens(path: Path) -> dict[int, str]:
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(read_bytes(path))
    except Exception as error:  # `tokenizers` has no more specific exception type.
        raise StartError(f"{path} is not valid: {error}") from None
    added_ids = tokenizer.get_added_tokens_decoder()
    return {token: text for text, token in tokenizer.get_vocab().items() if token not in added_ids}


def plan_draft_memory(
    config: ModelConfig, target: ModelConfig, target_plan: MemoryPlan, memory: DeviceMemory
) -> tuple[MemoryPlan, DeviceMemory]:
    """Return the draft model's plan, and the memory that it leaves for the target's.

    Its KV cache is the share of the target's that would let both hold equally many tokens.
    `target_plan` is the target's plan for all of `memory`.
    """
    settings = target_plan.settings
    layout, target_layout = _engine.KvCacheLayout(config), _engine.KvCacheLayout(target)

    def count_kv_bytes(layout: _engine.KvCacheLayout, token_count: int) -> int:
        page_count = layout.count_required_pages(token_count, settings.step_tokens)
        return page_count * layout.get_page_bytes(
            on_gpu=memory.on_gpu, gpu_kv_bits=settings.gpu_kv_bits
        )

    length = min(config.max_model_len, target_plan.max_model_len)
    sequence_bytes = count_kv_bytes(layout, length)
    share = sequence_bytes / (sequence_bytes + count_kv_bytes(target_layout, length))
    kv_bytes = max(
        int(
            share
            * target_plan.page_count
            * target_layout.get_page_bytes(on_gpu=memory.on_gpu, gpu_kv_bits=settings.gpu_kv_bits)
        ),
        count_kv_bytes(layout, min(config.max_model_len, MIN_MODEL_LEN)),
    )
    draft_settings = msgspec.structs.replace(
        settings,
        context=0,
        kv_mib=-(-kv_bytes // MIB),
        state_mib=-(-_STATE_SLOT_COUNT * layout.get_state_slot_bytes() // MIB),
    )
    plan = plan_memory(config, draft_settings, memory)
    used_bytes = plan.total_bytes + plan.overhead_bytes * memory.on_gpu
    return plan, dataclasses.replace(memory, available_bytes=memory.available_bytes - used_bytes)
