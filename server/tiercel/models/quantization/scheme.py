"""How a checkpoint's matrices are quantized, in terms that do not depend on the producer."""

import re
from typing import Literal

import msgspec

Encoding = Literal[
    "fp8",  # E4M3
    "int8",
    "packed_int",  # compressed-tensors' pack-quantized format
    "awq",
    "gptq",  # Each zero point is stored minus 1.
    "gptq_v2",
    "mxfp4",
    "nvfp4",
]

Q4_GROUP_SIZE, _FP4_GROUP_SIZE = 32, 16  # as in csrc/tensor/weight_format.h
# Patterns refer to full module names, but the tensor table's names have no base-model prefix.
_MODULE_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")


class WeightScheme(msgspec.Struct, frozen=True):
    """A weight is (code - zero point) * scale. Each block has one scale and one zero point."""

    encoding: Encoding
    bits: int
    block_shape: tuple[int, int]  # rows and columns; 0 stands for the whole dimension
    is_symmetric: bool = True  # If not, the checkpoint must contain zero points.
    has_act_order: bool = False  # If so, an index tensor assigns each column to its block.

    @property
    def grid_format(self) -> str | None:
        """The 4-bit format whose groups each lie within one block, if there is one."""
        is_fp4 = self.encoding in ("mxfp4", "nvfp4")
        if self.bits > 4 or self.block_shape[1] % (_FP4_GROUP_SIZE if is_fp4 else Q4_GROUP_SIZE):
            return None
        return "fp4" if is_fp4 else "q4_unrotated"


class ModuleRule(msgspec.Struct, frozen=True):
    pattern: str  # a regular expression that matches at the start of a module's name
    scheme: WeightScheme | None  # None if the module is not quantized


class QuantizationConfig(msgspec.Struct, frozen=True):
    method: str  # quant_method in config.json
    rules: tuple[ModuleRule, ...]  # The first rule that matches a module applies to it.

    def find_scheme(self, module_name: str) -> WeightScheme | None:
        """Return the scheme that the rules predict. Producers omit some exclusions from them."""
        for rule in self.rules:
            if any(re.match(rule.pattern, prefix + module_name) for prefix in _MODULE_PREFIXES):
                return rule.scheme
        return None

    def list_schemes(self) -> list[WeightScheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))
