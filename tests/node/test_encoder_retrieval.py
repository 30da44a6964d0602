"""Random ModernBERT and EmbeddingGemma pipelines, served and compared with their library."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.architectures import estimate_max_error, save_random_model
from tests.support.models import MODERNBERT_MODEL, SAMPLE_TEXT
from tests.support.server import assert_error, run_cli, start_server
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.pooler import read_pooler
from tiercel.models.source import resolve_model_directory

MAX_LENGTH, WINDOW = 160, 16
COMMON_CONFIG = {"vocab_size": 50368, "max_position_embeddings": MAX_LENGTH}
MODERNBERT_CONFIG = COMMON_CONFIG | {"local_attention": WINDOW, "num_labels": 1}
GEMMA_CONFIG = COMMON_CONFIG | {
    "use_bidirectional_attention": True,
    "sliding_window": WINDOW,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
}
CLASSIFIERS = {
    "mean": {"classifier_pooling": "mean"},
    "cls": {"classifier_activation": "silu", "classifier_bias": True, "norm_bias": True},
}
PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
TEXTS = ["A cat", " Ünïcode   日本語, e\u0301.\n", SAMPLE_TEXT[:200], SAMPLE_TEXT[:2000]]
QUERY = "Which animal purrs?"
MAX_ERROR = estimate_max_error("q8")


def save_encoder(directory, model_type, fields, auto_class_suffix=""):
    save_random_model(directory, model_type, fields, auto_class_suffix, torch.float32)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(resolve_model_directory(MODERNBERT_MODEL) / name, directory)
    return directory


def write_gguf(directory, architecture, metadata, extra_tensors):
    """Write `directory`.gguf as llama.cpp's converter does. `extra_tensors` have GGUF names."""
    config = json.loads((directory / "config.json").read_text())
    writer = gguf.GGUFWriter(directory.with_suffix(".gguf"), gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(MAX_LENGTH)
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_sliding_window(WINDOW)
    writer.add_rope_freq_base(config["rope_parameters"]["full_attention"]["rope_theta"])
    for key, value in metadata.items():
        writer.add_key_value(f"{writer.arch}.{key}", value, gguf.GGUFValueType.get_type(value))

    source = json.loads((directory / "tokenizer.json").read_text())
    added = {token["content"]: token for token in source["added_tokens"]}
    token_ids = source["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(token_ids, key=token_ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("modern-bert")
    writer.add_token_list(tokens)
    writer.add_token_types([4 - added[text]["special"] if text in added else 1 for text in tokens])
    writer.add_token_merges(
        [m if isinstance(m, str) else " ".join(m) for m in source["model"]["merges"]]
    )
    writer.add_bos_token_id(token_ids["[CLS]"])
    writer.add_eos_token_id(token_ids["[SEP]"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)

    name_map = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    is_gemma = architecture == gguf.MODEL_ARCH.GEMMA_EMBEDDING
    for name, tensor in load_file(directory / "model.safetensors").items():
        name = name.removeprefix("model.").replace("classifier.", "classifier.out_proj.")
        offset = is_gemma and name.endswith("norm.weight")
        gguf_name = name_map.get_name(name, (".weight", ".bias"))
        writer.add_tensor(
            gguf_name or name_map.get_name(f"model.{name}", (".weight",)), tensor.numpy() + offset
        )
    for name, tensor in extra_tensors.items():
        writer.add_tensor(name, tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def save_embedding_gemma(directory):
    base = save_encoder(directory / "gemma-base", "gemma3_text", GEMMA_CONFIG)
    up, down = (modules.Dense(*sizes, False, None) for sizes in ((96, 384), (384, 96)))
    steps = [modules.Transformer(str(base)), modules.Pooling(96), up, down, modules.Normalize()]
    model = SentenceTransformer(modules=steps, prompts=PROMPTS)
    model.save(str(directory / "gemma"), create_model_card=False)
    metadata = {"attention.head_count_kv": 2, "attention.key_length": 32, "pooling_type": 1}
    weights = {"dense_2.weight": up.linear.weight, "dense_3.weight": down.linear.weight}
    write_gguf(directory / "gemma", gguf.MODEL_ARCH.GEMMA_EMBEDDING, metadata, weights)


def save_modernbert_models(directory):
    base = save_encoder(directory / "base", "modernbert", MODERNBERT_CONFIG)
    encoder = [modules.Transformer(str(base)), modules.Pooling(96, "cls")]
    SentenceTransformer(modules=[*encoder, modules.Normalize()]).save(
        str(directory / "embed"), create_model_card=False
    )
    head = [modules.Dense(96, 96, False, torch.nn.GELU()), modules.LayerNorm(96)]
    head.append(modules.Dense(96, 1, True, None, module_output_name="scores"))
    torch.nn.init.normal_(head[1].norm.weight, mean=1, std=0.3)
    torch.nn.init.normal_(head[1].norm.bias, std=0.3)
    CrossEncoder(modules=encoder + head).save(str(directory / "modular"), create_model_card=False)
    for name, fields in CLASSIFIERS.items():
        fields = MODERNBERT_CONFIG | fields
        save_encoder(directory / name, "modernbert", fields, "ForSequenceClassification")
    for name, metadata in (("embed", {"pooling_type": 2}), ("mean", {})):
        metadata["attention.layer_norm_rms_epsilon"] = 1e-5
        write_gguf(directory / name, gguf.MODEL_ARCH.MODERN_BERT, metadata, {})


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("encoders")
    save_embedding_gemma(directory)
    save_modernbert_models(directory)
    return directory


@pytest.fixture(scope="module")
def server(models_directory):
    names = ("gemma", "embed", "modular", *CLASSIFIERS, "gemma.gguf", "embed.gguf", "mean.gguf")
    with start_server(*(f"{name}={models_directory / name}" for name in names)) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "prompt_name", "dimensions"),
    [
        ("gemma", None, None),
        ("gemma", "query", None),
        ("gemma", "document", 64),
        ("gemma.gguf", None, None),
        ("embed", None, None),
        ("embed.gguf", None, None),
    ],
)
def test_embeddings_match_library(server, models_directory, name, prompt_name, dimensions):
    model = SentenceTransformer(str(models_directory / name.removesuffix(".gguf")))
    expected = model.encode(
        TEXTS, prompt_name=prompt_name, truncate_dim=dimensions, normalize_embeddings=True
    )
    body = {"model": name, "input": TEXTS, "dimensions": dimensions, "prompt_name": prompt_name}
    response = server.http.post("/v1/embeddings", json=body | {"truncate": True}).json()
    actual = np.array([item["embedding"] for item in response["data"]])
    assert np.linalg.norm(actual - expected, axis=1).max() < MAX_ERROR
    features = model.preprocess(TEXTS, prompt=PROMPTS.get(prompt_name))
    assert response["usage"]["prompt_tokens"] == features["attention_mask"].sum()


@pytest.mark.parametrize("name", ["modular", *CLASSIFIERS, "mean.gguf"])
def test_rerank_matches_library(server, models_directory, name):
    model = CrossEncoder(str(models_directory / name.removesuffix(".gguf")))
    documents = [*TEXTS, *(SAMPLE_TEXT[start : start + 100] for start in range(0, 2000, 100))]
    pairs = [(QUERY, text) for text in documents]
    expected = model.predict(pairs, activation_fn=torch.nn.Identity())
    body = {"model": name, "query": QUERY, "documents": documents, "truncate": True}
    response = server.http.post("/v1/rerank", json=body).json()
    errors = [result["logit"] - expected[result["index"]] for result in response["results"]]
    assert np.mean(np.square(errors)) ** 0.5 < MAX_ERROR  # The logits have about unit variance.
    assert response["usage"]["prompt_tokens"] == model.preprocess(pairs)["attention_mask"].sum()


@pytest.mark.parametrize(
    ("fields", "message_part"),
    [
        ({"prompt_name": "passage"}, "Its prompts: 'document', 'query'"),
        ({"prompt_name": "query", "input": [50281, 5, 50282]}, "not token ids"),
    ],
)
def test_unusable_prompt_name_is_rejected(server, fields, message_part):
    response = server.http.post("/v1/embeddings", json={"model": "gemma", "input": "a"} | fields)
    assert_error(response, 400, param="prompt_name", message_part=message_part)


def test_dense_module_on_token_vectors_is_rejected(models_directory, tmp_path):
    """ColBERT models have this layout, and yield one vector for each token."""
    directory = shutil.copytree(models_directory / "gemma", tmp_path / "model")
    entries = json.loads((directory / "modules.json").read_text())
    (directory / "modules.json").write_text(json.dumps([entries[0], entries[2]]))
    with pytest.raises(StartError, match="Dense' is not supported at its position"):
        read_pooler(directory, read_model_config(directory), MAX_LENGTH)


@pytest.mark.parametrize("name", ["gemma", "mean"])
def test_doctor_needs_no_weights_and_applies_context(models_directory, tmp_path, name):
    directory = shutil.copytree(
        models_directory / name, tmp_path / name, ignore=shutil.ignore_patterns("*.safetensors")
    )
    output = run_cli(os.environ, "doctor", str(directory), "--context", "100")
    assert f"an encoder with 2 layers and a context of up to {MAX_LENGTH}" in output
    assert output.rstrip().endswith("a context of 100")
