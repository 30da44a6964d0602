"""Reads the quantization_config of config.json. An unsupported value is rejected by name.

Each quant_method is a struct with the fields that its producer writes. Fields that describe
activations or the KV cache are ignored, because the engine quantizes those itself.
"""

import fnmatch
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Protocol

import msgspec
from msgspec import UNSET, UnsetType

from tiercel.errors import StartError
from tiercel.models.files import read_json, require_values
from tiercel.models.quantization.scheme import (
    Encoding,
    ModuleRule,
    QuantizationConfig,
    WeightScheme,
)

_BlockSize = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
_PER_TENSOR, _PER_CHANNEL = (0, 0), (1, 0)
_ALL_MODULES = ""
_PACKED_BITS = (2, 4, 8)  # Codes of other widths would cross the boundaries of 32-bit words.
_MXFP4, _NVFP4 = WeightScheme("mxfp4", 4, (1, 32)), WeightScheme("nvfp4", 4, (1, 16))


class _Method(Protocol):
    def iter_rules(self) -> Iterator[ModuleRule]: ...


class _Fp8(msgspec.Struct):
    weight_block_size: tuple[_BlockSize, _BlockSize] | UnsetType | None = UNSET
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    weight_scale_semantics: str = "multiplier"  # GPTQModel can store divisors instead.

    def iter_rules(self) -> Iterator[ModuleRule]:
        require_values(self, fmt="e4m3", expert_dtype="fp8", weight_scale_semantics="multiplier")
        block_shapes = [_PER_TENSOR, _PER_CHANNEL]
        if self.weight_block_size is UNSET:
            block_shapes.append((128, 128))  # the default in transformers
        elif self.weight_block_size:
            block_shapes = [self.weight_block_size]
        return (ModuleRule(_ALL_MODULES, WeightScheme("fp8", 8, shape)) for shape in block_shapes)


class _Awq(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None  # the earlier name of `format`
    format: str = "gemm"
    backend: str | None = None
    modules_to_not_convert: list[str] | None = None

    def iter_rules(self) -> Iterator[ModuleRule]:
        require_values(self, bits=4, zero_point=True)
        _require_choice("version", (self.version or self.format).lower(), ["gemm"])
        if self.backend == "llm-awq":
            raise StartError("backend 'llm-awq' is not supported")
        for module_name in self.modules_to_not_convert or []:
            yield ModuleRule(rf"(.*\.)?{re.escape(module_name.strip('.'))}(\.|$)", None)
        yield ModuleRule("lm_head", None)
        block_shape = _get_group_shape(self.group_size)
        yield ModuleRule(_ALL_MODULES, WeightScheme("awq", 4, block_shape, is_symmetric=False))


class _Gptq(msgspec.Struct):
    bits: int
    group_size: int = 128
    desc_act: bool = False
    static_groups: bool = False  # If so, desc_act leaves each group's columns adjacent.
    checkpoint_format: str | None = None  # the earlier name of `format`
    format: str = "gptq"
    is_marlin_format: bool = False
    pack_dtype: str = "int32"
    lm_head: bool = False
    rotation: str | None = None
    adapter: Any = None
    # By pattern: the fields that differ in the matching modules. The prefix `-:` excludes them.
    dynamic: dict[str, dict[str, Any]] | None = None

    def iter_rules(self) -> Iterator[ModuleRule]:
        if not self.lm_head:
            yield ModuleRule("lm_head", None)
        for pattern, overrides in (self.dynamic or {}).items():
            if pattern.startswith("-:"):
                yield ModuleRule(_validate_pattern(pattern.removeprefix("-:")), None)
            else:
                scheme = msgspec.convert(msgspec.structs.asdict(self) | overrides, _Gptq)
                yield ModuleRule(
                    _validate_pattern(pattern.removeprefix("+:")), scheme.build_scheme()
                )
        yield ModuleRule(_ALL_MODULES, self.build_scheme())

    def build_scheme(self) -> WeightScheme:
        require_values(
            self, is_marlin_format=False, pack_dtype="int32", rotation=None, adapter=None
        )
        _require_choice("bits", self.bits, _PACKED_BITS)
        format_name = (self.checkpoint_format or self.format).lower()
        _require_choice("checkpoint_format", format_name, ["gptq", "gptq_v2"])
        return WeightScheme(
            "gptq" if format_name == "gptq" else "gptq_v2",
            self.bits,
            _get_group_shape(self.group_size),
            is_symmetric=False,  # A symmetric checkpoint stores its zero points too.
            has_act_order=self.desc_act and not self.static_groups and self.group_size != -1,
        )


# By compressed-tensors' format, type and num_bits.
_COMPRESSED_ENCODINGS: dict[tuple[str, str, int], Encoding] = {
    ("float-quantized", "float", 8): "fp8",
    ("naive-quantized", "float", 8): "fp8",
    ("mxfp8-quantized", "float", 8): "fp8",
    ("int-quantized", "int", 8): "int8",
    ("naive-quantized", "int", 8): "int8",
    **{("pack-quantized", "int", bits): "packed_int" for bits in _PACKED_BITS},
    ("mxfp4-pack-quantized", "float", 4): "mxfp4",
    ("nvfp4-pack-quantized", "float", 4): "nvfp4",
}


class _CompressedWeights(msgspec.Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[_BlockSize, _BlockSize] | None = None
    actorder: str | bool | None = None
    dynamic: str | bool = False

    def build_scheme(self, format_name: str) -> WeightScheme:
        require_values(self, dynamic=False)
        encoding = _COMPRESSED_ENCODINGS.get((format_name, self.type.lower(), self.num_bits))
        if not encoding:
            raise StartError(
                f"format {format_name!r} with weights of type {self.type!r} "
                f"and num_bits {self.num_bits} is not supported"
            )
        has_act_order = self.actorder in (True, "group", "dynamic")
        block_shape = self._get_block_shape()
        return WeightScheme(encoding, self.num_bits, block_shape, self.symmetric, has_act_order)

    def _get_block_shape(self) -> tuple[int, int]:
        match self.strategy and self.strategy.lower(), self.group_size, self.block_structure:
            case "tensor" | None, None, None:
                return _PER_TENSOR
            case "channel", None | -1, None:
                return _PER_CHANNEL
            case "group" | "tensor_group" | None, int(group_size), None:
                return _get_group_shape(group_size)
            case "block", None, (rows, columns):
                return rows, columns
        raise StartError(
            f"strategy {self.strategy!r} with group_size {self.group_size} "
            f"and block_structure {self.block_structure} is not supported"
        )


class _CompressedGroup(msgspec.Struct):
    targets: list[str]
    weights: _CompressedWeights | None = None
    format: str | None = None


class _CompressedTensors(msgspec.Struct):
    config_groups: dict[str, _CompressedGroup] | None = None
    format: str = "dense"
    ignore: list[str] | None = None
    sparsity_config: dict[str, Any] | None = None
    transform_config: dict[str, Any] | None = None
    moe_sparsity_config: dict[str, Any] | None = None

    def iter_rules(self) -> Iterator[ModuleRule]:
        sparsity_format = (self.sparsity_config or {}).get("format", "dense")
        _require_choice("sparsity_config.format", sparsity_format, ["dense"])
        for name in ("transform_config", "moe_sparsity_config"):
            if getattr(self, name):
                raise StartError(f"{name} is not supported")
        yield from self._iter_target_rules(self.ignore or [], None)
        rules: list[ModuleRule] = []
        for group in (self.config_groups or {}).values():
            format_name = group.format or self.format
            scheme = group.weights.build_scheme(format_name) if group.weights else None
            rules += self._iter_target_rules(group.targets, scheme)
        # A module's name takes precedence over its class.
        yield from sorted(rules, key=lambda rule: rule.pattern == _ALL_MODULES)

    @staticmethod
    def _iter_target_rules(targets: list[str], scheme: WeightScheme | None) -> Iterator[ModuleRule]:
        """A target is a module's name, its class, or `re:` and a regular expression."""
        if names := [re.escape(target) for target in targets if not target.startswith("re:")]:
            yield ModuleRule(_ALL_MODULES if "Linear" in names else f"({'|'.join(names)})$", scheme)
        for target in targets:
            if target.startswith("re:"):
                yield ModuleRule(_validate_pattern(target.removeprefix("re:")), scheme)


class _Mxfp4(msgspec.Struct):
    def iter_rules(self) -> Iterator[ModuleRule]:
        yield ModuleRule(r".*\.experts\.", _MXFP4)  # transformers quantizes no other module.


_MODELOPT_SCHEMES = {
    "FP8": WeightScheme("fp8", 8, _PER_TENSOR),
    "FP8_PER_CHANNEL_PER_TOKEN": WeightScheme("fp8", 8, _PER_CHANNEL),
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


class _ModelOptLayer(msgspec.Struct):
    quant_algo: str
    group_size: int | None = None

    def build_scheme(self) -> WeightScheme:
        _require_choice("quant_algo", self.quant_algo, _MODELOPT_SCHEMES)
        scheme = _MODELOPT_SCHEMES[self.quant_algo]
        if scheme == _NVFP4 and self.group_size is not None:
            require_values(self, group_size=_NVFP4.block_shape[1])
        return scheme


class _ModelOpt(_ModelOptLayer):
    quantized_layers: dict[str, _ModelOptLayer] = {}
    # Shell patterns of unquantized modules, under their names in the two config files.
    ignore: list[str] | None = None
    exclude_modules: list[str] | None = None

    def iter_rules(self) -> Iterator[ModuleRule]:
        if patterns := self.ignore or self.exclude_modules:
            yield ModuleRule("|".join(map(fnmatch.translate, patterns)), None)
        if self.quant_algo != "MIXED_PRECISION":
            yield ModuleRule(_ALL_MODULES, self.build_scheme())
            return
        # All experts are listed by their parent module or one by one. The tensors' dtypes and
        # shapes identify each one's scheme, so their indices are dropped to keep the rules short.
        names: dict[WeightScheme, dict[str, None]] = {}
        for name, layer in self.quantized_layers.items():
            pattern = re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(name))
            names.setdefault(layer.build_scheme(), {})[pattern] = None
        for scheme, scheme_patterns in names.items():
            yield ModuleRule(rf"({'|'.join(scheme_patterns)})(\.|$)", scheme)


_METHODS: dict[str, type[_Method]] = {
    "awq": _Awq,
    "compressed-tensors": _CompressedTensors,
    "fbgemm_fp8": _Fp8,
    "fp8": _Fp8,
    "gptq": _Gptq,
    "modelopt": _ModelOpt,
    "mxfp4": _Mxfp4,
}


class _ModelFields(msgspec.Struct):
    quantization_config: dict[str, Any] | None = None
    compression_config: dict[str, Any] | None = None  # its name in early compressed-tensors
    quantization: Any = None  # MLX's description
    text_config: "_ModelFields | None" = None


# Older exporters describe the quantization only in one of these files, and omit its quant_method.
QUANTIZATION_FILE_METHODS = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}
_EARLY_AWQ_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


def read_quantization_config(directory: Path) -> QuantizationConfig | None:
    """Return None if the checkpoint is not quantized. Raises StartError if it is unsupported."""
    location, fields = _find_quantization_fields(directory)
    if not fields:
        return None
    method = fields.get("quant_method")
    try:
        _require_choice("quant_method", method, _METHODS)
        rules = tuple(msgspec.convert(fields, _METHODS[str(method)]).iter_rules())
    except (StartError, msgspec.ValidationError) as error:
        raise StartError(f"{location}: {error}") from None
    return QuantizationConfig(str(method), rules)


def _find_quantization_fields(directory: Path) -> tuple[str, dict[str, Any] | None]:
    """Return where the checkpoint describes its quantization, and the fields that it has there."""
    model = read_json(directory / "config.json", _ModelFields, optional=True)
    if isinstance(model.quantization, dict) and "bits" in model.quantization:
        return "quantization", {"quant_method": "mlx"}
    if fields := model.quantization_config or (model.text_config or model).quantization_config:
        return "quantization_config", fields
    if model.compression_config:
        return "compression_config", model.compression_config
    for name, method in QUANTIZATION_FILE_METHODS.items():
        if fields := read_json(directory / name, dict[str, Any], optional=True):
            if isinstance(fields.get("quantization"), dict):
                fields = fields["quantization"]
            if fields.get("quant_algo", "") is None:  # ModelOpt quantized only the KV cache.
                break
            renamed = {_EARLY_AWQ_NAMES.get(key, key): value for key, value in fields.items()}
            return name, {"quant_method": method} | renamed
    return "", None


def _require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in list(choices):
        supported_values = ", ".join(map(str, choices))
        raise StartError(f"{name} {value!r:.80} is not supported; supported: {supported_values}")


def _get_group_shape(group_size: int) -> tuple[int, int]:
    if group_size == -1:
        return _PER_CHANNEL
    if not 1 <= group_size <= 2**24:
        raise StartError(f"group_size must be -1 or between 1 and 2^24, got {group_size}")
    return 1, group_size


def _validate_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise StartError(f"{pattern!r:.80} is not a valid regular expression: {error}") from None
    return pattern
