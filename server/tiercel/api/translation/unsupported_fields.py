"""The request fields of vLLM and llama-server that change the output and are not implemented."""

from typing import Any

from tiercel.api.translation.fields import SamplingRequest, reject_parameter

_DEFAULT_SAMPLER_ORDER = [
    *("penalties", "dry", "top_n_sigma", "top_k", "typ_p"),
    *("top_p", "min_p", "xtc", "temperature"),
]
# The values with which a field has no effect, if they are not the empty and zero ones.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "typical_p": (1,),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "adaptive_target": (-1,),
    "min_keep": (0, 1),
    "t_max_predict_ms": (-1, 0),
    "reasoning_format": ("auto", "deepseek"),
    "samplers": (_DEFAULT_SAMPLER_ORDER,),
}
_ALTERNATIVES = {
    "cache_salt": "each API key has its own prefix cache",
    "lora": "select an adapter with 'model'",
    "n_probs": "use 'logprobs'",
    "return_token_ids": "use /tokenize",
}


class UnsupportedFields(SamplingRequest, kw_only=True):
    """These are declared only so that they can be rejected."""

    # vLLM
    use_beam_search: Any = None
    watermarking: Any = None
    repetition_detection: Any = None
    logits_processors: Any = None
    logprob_token_ids: Any = None
    return_tokens_as_token_ids: Any = None
    return_token_ids: Any = None
    return_prompt_text: Any = None
    prompt_embeds: Any = None
    chat_template: Any = None
    structural_tag: Any = None
    guided_whitespace_pattern: Any = None
    previous_input_messages: Any = None
    enable_response_messages: Any = None
    cache_salt: Any = None
    kv_transfer_params: Any = None
    ec_transfer_params: Any = None
    vllm_xargs: Any = None
    # llama-server
    typical_p: Any = None
    tfs_z: Any = None
    top_n_sigma: Any = None
    xtc_probability: Any = None
    dynatemp_range: Any = None
    dry_multiplier: Any = None
    mirostat: Any = None
    adaptive_target: Any = None
    min_keep: Any = None
    samplers: Any = None
    n_indent: Any = None
    t_max_predict_ms: Any = None
    n_probs: Any = None
    post_sampling_probs: Any = None
    return_tokens: Any = None
    response_fields: Any = None
    lora: Any = None
    grammar_lazy: Any = None
    preserved_tokens: Any = None
    reasoning_format: Any = None
    reasoning_control: Any = None
    reasoning_budget_message: Any = None
    reasoning_budget_start_tag: Any = None
    reasoning_budget_end_tag: Any = None
    reasoning_budget_end_tags: Any = None

    def reject_unsupported_fields(self) -> None:
        for name in _FIELD_NAMES:
            value = getattr(self, name)
            if value is not None and value not in _NEUTRAL_VALUES.get(name, (0, "", [], {})):
                hint = f"; {_ALTERNATIVES[name]}" if name in _ALTERNATIVES else ""
                reject_parameter(name, f"is not supported{hint}")


_FIELD_NAMES = UnsupportedFields.__struct_fields__[len(SamplingRequest.__struct_fields__) :]
