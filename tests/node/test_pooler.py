"""Non-default sentence-transformers pipelines, compared with that library."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.models import EMBEDDING_MODEL, SAMPLE_TEXT
from tests.support.server import start_server
from tiercel.errors import StartError
from tiercel.models.architectures import read_model_config
from tiercel.models.pooler import read_pooler
from tiercel.models.source import resolve_model_directory


def save_pipeline(directory, pooling):
    encoder = modules.Transformer(str(resolve_model_directory(EMBEDDING_MODEL)), max_seq_length=40)
    steps = [encoder, modules.Pooling(384, pooling), modules.Dense(384, 50)]
    model = SentenceTransformer(modules=steps, prompts={"q": "query: "}, default_prompt_name="q")
    model.save(str(directory), create_model_card=False)
    return model


def test_cls_pooling_with_dense_layer_prompt_and_truncation(tmp_path):
    texts = ["A cat.", SAMPLE_TEXT[:1000]]
    expected = save_pipeline(tmp_path, "cls").encode(texts)
    with start_server(f"m={tmp_path}") as server:
        response = server.post_request(path="/v1/embeddings", input=texts, truncate=True).json()
    actual = np.array([item["embedding"] for item in response["data"]])
    assert np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)


def test_unsupported_pooling_mode_is_named_in_error(tmp_path):
    save_pipeline(tmp_path, "max")
    with pytest.raises(StartError, match="'max'"):
        read_pooler(tmp_path, read_model_config(tmp_path), 512)
