"""Quantized checkpoints, with the values that each format's own library dequantizes them to."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize


class Quantizer(NamedTuple):
    config: dict  # quantization_config
    # Maps a matrix to its stored tensors, by the last part of their names, and to its new values.
    quantize: Callable


def _get_block_range(weight, block_shape):
    """Return the minimum and maximum of each block. The last blocks may be partial."""
    pool = partial(torch.nn.functional.max_pool2d, kernel_size=block_shape, ceil_mode=True)
    return -pool(-weight[None])[0], pool(weight[None])[0]


def make_fp8_quantizer(block_shape, scale_name="weight_scale_inv", **fields):
    """An element of `block_shape` is None for the whole dimension."""

    def quantize(weight):
        shape = [size or full for size, full in zip(block_shape, weight.shape, strict=True)]
        scales = _get_block_range(weight.abs(), shape)[1] / 448
        codes = (weight / torch.kron(scales, torch.ones(shape))).to(torch.float8_e4m3fn)
        expected = Fp8Dequantize(None)._dequantize_one(codes, scales)
        stored_scales = scales.squeeze() if scales.numel() == 1 else scales
        return {"weight": codes, scale_name: stored_scales}, expected

    return Quantizer({"quant_method": "fp8"} | fields, quantize)


def make_compressed_quantizer(format_name, **fields):
    arguments = QuantizationArgs(**fields)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(format_name)

    def quantize(weight):
        rows, columns = weight.shape
        block_shape = arguments.block_structure or (
            rows if arguments.strategy == "tensor" else 1,
            arguments.group_size or columns,
        )
        state, global_scale = {"weight": weight}, None
        if arguments.strategy == "tensor_group":
            global_scale = state["weight_global_scale"] = generate_gparam(*weight.aminmax())
        scales, zero_points = calculate_qparams(
            *_get_block_range(weight, block_shape), arguments, global_scale
        )
        state |= {"weight_scale": scales, "weight_zero_point": zero_points}
        stored = compressor.compress(state, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"].float()

    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=format_name, ignore=["lm_head"]
    )
    return Quantizer(config.model_dump(mode="json"), quantize)


def _fit_groups(weight, bits, group_size):
    """Return float16 scales and unsigned zero points, each as [rows, groups]."""
    low, high = _get_block_range(weight, (1, group_size))
    scales = ((high - low) / (2**bits - 1)).half().float()
    return scales, (-low / scales).round().clamp(0, 2**bits - 1)


def _quantize_awq(weight, group_size=64):
    """The expected values come from compressed-tensors' reader of AutoAWQ checkpoints."""

    def pack_codes(codes):
        fields = codes.T.reshape(-1, len(codes) // 8, 8)[..., [0, 2, 4, 6, 1, 3, 5, 7]].long()
        return (fields << torch.arange(0, 32, 4)).sum(-1).int()

    scales, zero_points = _fit_groups(weight, 4, group_size)
    codes = weight.unflatten(1, (-1, group_size)) / scales[..., None] + zero_points[..., None]
    stored = {
        "qweight": pack_codes(codes.round().clamp(0, 15).flatten(1)),
        "scales": scales.T.half(),
        "qzeros": pack_codes(zero_points),
    }
    arguments = QuantizationArgs(num_bits=4, group_size=group_size, symmetric=False)
    codes, scales, zero_points = AutoAWQConverter()._convert_gemm_module(**stored)
    return stored, dequantize(codes, scales.float(), zero_points, arguments)


def make_gptq_quantizer(bits=4, group_size=64, **fields):
    """AutoRound packs and dequantizes the weights. Its two modules differ in the zero points."""
    is_v2 = fields.get("checkpoint_format") == "gptq_v2"
    layer_class = (qlinear_torch if is_v2 else qlinear_torch_zp).QuantLinear

    def build_layer(weight, group_indices, size):
        rows, columns = weight.shape
        linear = torch.nn.Linear(columns, rows, bias=False)
        linear.weight.data = weight
        layer = layer_class(bits, group_size, columns, rows, bias=False)
        layer.pack(linear, *_fit_groups(weight, bits, size), device="cpu")
        # Assigning the columns to other groups afterwards gives a valid act-order checkpoint.
        layer.g_idx, layer.scales = group_indices, layer.scales.float()
        return layer

    def quantize(weight):
        columns = weight.shape[1]
        size = columns if group_size == -1 else group_size
        order = torch.arange(columns)
        if fields.get("desc_act"):  # GPTQ gives matrices that have one input the same order.
            order = torch.randperm(columns, generator=torch.Generator().manual_seed(0))
        group_indices = (order // size).int()
        # With g_idx, AutoRound cannot dequantize a matrix that has more rows than columns.
        layers = [build_layer(part, group_indices, size) for part in weight.split(columns)]
        stored = {
            name: torch.cat([getattr(layer, name) for layer in layers], dim=1)
            for name in ("qweight", "qzeros", "scales")
        }
        stored |= {"scales": stored["scales"].half(), "g_idx": group_indices}
        return stored, torch.cat([layer(torch.eye(columns)).T for layer in layers])

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size} | fields
    return Quantizer(config, quantize)


_make_fp8 = partial(make_compressed_quantizer, "float-quantized", type="float")
_make_int8 = partial(make_compressed_quantizer, "int-quantized")
_make_int4 = partial(make_compressed_quantizer, "pack-quantized", num_bits=4)
_FP4_FIELDS = {"num_bits": 4, "type": "float"}
_NVFP4 = make_compressed_quantizer(
    "nvfp4-pack-quantized",
    **_FP4_FIELDS,
    strategy="tensor_group",
    group_size=16,
    scale_dtype=torch.float8_e4m3fn,
)


def _quantize_modelopt_nvfp4(weight):
    stored, expected = _NVFP4.quantize(weight)
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"].squeeze(),
    }, expected


QUANTIZERS = {
    "fp8 block": make_fp8_quantizer((32, 64), weight_block_size=[32, 64], fmt="e4m3"),
    "fp8 tensor": make_fp8_quantizer((None, None), weight_block_size=None),
    "fp8 tensor, AutoFP8": make_fp8_quantizer((None, None), "weight_scale"),
    "fp8 channel, fbgemm": make_fp8_quantizer((1, None), "weight_scale", quant_method="fbgemm_fp8"),
    "fp8 tensor, modelopt": make_fp8_quantizer(
        (None, None), "weight_scale", quant_method="modelopt", quant_algo="FP8"
    ),
    "compressed fp8 channel": _make_fp8(strategy="channel"),
    "compressed fp8 partial blocks": _make_fp8(strategy="block", block_structure=[48, 48]),
    "compressed mxfp8": make_compressed_quantizer(
        "mxfp8-quantized", type="float", group_size=32, scale_dtype=torch.uint8
    ),
    "w8a8": _make_int8(strategy="channel"),
    "w8a8 asymmetric tensor": _make_int8(strategy="tensor", symmetric=False),
    "w8a16": _make_int4(num_bits=8, group_size=64, symmetric=False),
    "w4a16": _make_int4(group_size=128, actorder="weight"),
    "w4a16 asymmetric": _make_int4(group_size=32, symmetric=False),
    "w4a16 channel": _make_int4(strategy="channel"),
    "w4a16 groups of 16": _make_int4(group_size=16),
    "w2a16": _make_int4(num_bits=2, group_size=32, symmetric=False),
    "awq": Quantizer({"quant_method": "awq", "group_size": 64, "version": "GEMM"}, _quantize_awq),
    "gptq": make_gptq_quantizer(),
    "gptq v2": make_gptq_quantizer(checkpoint_format="gptq_v2"),
    "gptq act-order": make_gptq_quantizer(desc_act=True),
    "gptq 8-bit channel": make_gptq_quantizer(8, -1),
    "gptq 2-bit": make_gptq_quantizer(2, 32, checkpoint_format="gptq_v2"),
    "mxfp4": make_compressed_quantizer(
        "mxfp4-pack-quantized", **_FP4_FIELDS, group_size=32, scale_dtype=torch.uint8
    ),
    "nvfp4": _NVFP4,
    "nvfp4, modelopt": Quantizer(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, _quantize_modelopt_nvfp4
    ),
}


def save_checkpoint(directory, tensors, config):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, directory / "model.safetensors")
    return directory


def save_quantized_model(source, directory, quantizer, module_pattern=r"_proj|\.w[123]"):
    """Quantize the model in `source`. Return its directory, and that of a dequantized copy."""
    stored, dequantized = {}, load_file(source / "model.safetensors")
    for name, weight in dequantized.items():
        if re.search(rf"({module_pattern})\.weight$", name):
            parts, dequantized[name] = quantizer.quantize(weight.float())
            stored |= {name.removesuffix("weight") + part: parts[part] for part in parts}
        else:
            stored[name] = weight
    config = json.loads((source / "config.json").read_text())
    quantized_config = config | {"quantization_config": quantizer.config}
    return (
        save_checkpoint(directory / "quantized", stored, quantized_config),
        save_checkpoint(directory / "dequantized", dequantized, config),
    )
