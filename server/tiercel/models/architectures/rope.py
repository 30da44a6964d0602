"""Rotary position embedding (RoPE) and its scaling methods."""

import math
import operator
from collections.abc import Sequence

import msgspec

from tiercel.errors import StartError, quote_text
from tiercel.models.config import PositiveFloat, PositiveInt, RopeConfig


class RopeParameters(msgspec.Struct):
    rope_type: str | None = None
    type: str = "default"  # the legacy name of rope_type
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: PositiveFloat | None = None
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None
    attention_factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True
    llama_4_scaling_beta: float | None = None  # Only Ministral 3 reads it.
    mrope_section: list[int] | None = None  # Only the families with M-RoPE read it.
    short_factor: list[PositiveFloat] = []
    long_factor: list[PositiveFloat] = []

    @property
    def scaling_type(self) -> str:
        return self.rope_type or self.type

    def build_rope(
        self,
        *,
        rotary_size: int,
        default_theta: float,
        original_length: int,
        max_length: int,
        is_long: bool,
    ) -> RopeConfig:
        """Return the rotation of a head's first `rotary_size` values.

        `is_long` selects LongRoPE's long_factor instead of its short_factor.
        """
        theta = self.rope_theta or default_theta
        factor = self.factor or max_length / original_length
        frequencies = [theta ** -(index / rotary_size) for index in range(0, rotary_size, 2)]
        pair_count, magnitude = len(frequencies), 1.0
        match self.scaling_type:
            case "default":
                divisors = [1.0] * pair_count
            case "linear":
                divisors = [factor] * pair_count
            case "proportional":
                # Only the first pairs rotate. Unlike in a partial RoPE, pairs span the whole head.
                count = min(int((self.partial_rotary_factor or 1) * pair_count), pair_count)
                divisors = [self.factor or 1.0] * count + [math.inf] * (pair_count - count)
            case "llama3":
                # Scale only the pairs that complete few rotations in the original context.
                bounds = self.high_freq_factor, self.low_freq_factor
                rotations = (original_length * frequency / math.tau for frequency in frequencies)
                divisors = [_interpolate_divisor(count, *bounds, factor) for count in rotations]
            case "yarn":
                # As for llama3, but interpolate over the pair index.
                low, high = (
                    rotary_size / 2 * math.log(original_length / (math.tau * count), theta)
                    for count in (self.beta_fast or 32, self.beta_slow or 1)
                )
                low, high = (math.floor(low), math.ceil(high)) if self.truncate else (low, high)
                bounds = max(low, 0), min(high, rotary_size - 1)
                divisors = [_interpolate_divisor(i, *bounds, factor) for i in range(pair_count)]
                magnitude = self.attention_factor or self._compute_yarn_magnitude(factor)
            case "longrope":
                divisors = self.long_factor if is_long else self.short_factor
                if len(divisors) != pair_count:
                    raise StartError(f"LongRoPE has {len(divisors)} factors; expected {pair_count}")
                growth = math.log(max(factor, 1), original_length)
                magnitude = self.attention_factor or math.sqrt(1 + growth)
            case other:
                raise StartError(f"rope_type {quote_text(other)} is not supported")
        return RopeConfig(tuple(map(operator.truediv, frequencies, divisors)), magnitude)

    def _compute_yarn_magnitude(self, factor: float) -> float:
        growth = 0.1 * math.log(max(factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


def assign_mrope_axes(rope: RopeConfig, section: Sequence[int]) -> RopeConfig:
    """Return `rope` as interleaved M-RoPE, whose pairs use the time, row and column in turn.

    `section` has the number of pairs of each axis. The pairs that remain use the time.
    """
    if len(section) != 3:
        raise StartError(f"mrope_section has {len(section)} entries; expected 3")
    pairs = range(len(rope.frequencies))
    axes = tuple(pair % 3 if pair // 3 < section[pair % 3] else 0 for pair in pairs)
    return msgspec.structs.replace(rope, axes=axes)


def _interpolate_divisor(value: float, start: float, end: float, factor: float) -> float:
    """Return 1 at `start` and `factor` at `end`. Between them, the reciprocal is linear."""
    weight = min(max((value - start) / (end - start or 1e-9), 0), 1)
    return 1 / (1 - weight + weight / factor)
