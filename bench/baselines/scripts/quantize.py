"""Quantize a BERT model to int8.

Usage: quantize.py OUTPUT_DIRECTORY openvino|onnxruntime MODEL CALIBRATION_TEXT...
"""

import shutil
import sys
from pathlib import Path

import torch
import transformers

output_directory, runtime, source, texts = (
    Path(sys.argv[1]),
    sys.argv[2],
    Path(sys.argv[3]),
    sys.argv[4:],
)
output_directory.mkdir(exist_ok=True)
shutil.copy(source / "tokenizer.json", output_directory)
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
config = transformers.AutoConfig.from_pretrained(source)
INPUT_NAMES = ["input_ids", "attention_mask", "token_type_ids"]


def make_inputs(*batch: str) -> dict[str, torch.Tensor]:
    encoded = tokenizer(list(batch), padding=True, return_tensors="pt", return_token_type_ids=True)
    return {name: encoded[name] for name in INPUT_NAMES}


if runtime == "openvino":
    import nncf
    import openvino
    from optimum import intel

    is_reranker = "Classification" in config.architectures[0]
    model_class = (
        intel.OVModelForSequenceClassification if is_reranker else intel.OVModelForFeatureExtraction
    )
    model = model_class.from_pretrained(
        source, export=True, compile=False, library_name="transformers"
    ).model
    samples = nncf.Dataset(
        [{name: ids.numpy() for name, ids in make_inputs(text).items()} for text in texts]
    )
    model = nncf.quantize(
        model, samples, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(texts)
    )
    openvino.save_model(model, output_directory / "model.xml")
else:
    from huggingface_hub import hf_hub_download
    from onnx import TensorProto
    from onnxruntime import quantization
    from onnxruntime.transformers.optimizer import optimize_model

    # ONNX Runtime's optimizer recognizes and fuses the attention pattern of this export.
    exported = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    fused = optimize_model(exported, "bert", config.num_attention_heads, config.hidden_size)
    fused.save_model_to_file(str(output_directory / "float.onnx"))
    quantization.quantize_dynamic(
        output_directory / "float.onnx",
        output_directory / "model.onnx",
        extra_options={"DefaultTensorType": TensorProto.FLOAT},
    )
