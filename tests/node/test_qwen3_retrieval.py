"""Random models in the layouts of Qwen3-Embedding and Qwen3-Reranker, against their library."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer import modules
from tokenizers import Tokenizer, processors

from tests.support.architectures import estimate_max_error, save_random_model
from tests.support.models import SAMPLE_TEXT, SMALL_MODEL, load_reference_tokenizer
from tests.support.server import assert_error, get_startup_error, start_server
from tiercel.models.source import resolve_model_directory

MAX_LENGTH = 128
QWEN3_CONFIG = {"vocab_size": 49152, "head_dim": 32, "max_position_embeddings": MAX_LENGTH}
TEXTS = ["A cat", " Ünïcode 日本語.\n", SAMPLE_TEXT[:200], SAMPLE_TEXT[:2000]]
QUERY = "Which animal purrs?"
RERANKER_TEMPLATE = (
    "<|im_start|>system\nAnswer yes or no.<|im_end|>\n<|im_start|>user\n"
    "{% for message in messages %}"
    "{{ '\n' if not loop.first }}<{{ message.role }}>: {{ message.content }}"
    "{% endfor %}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\n\n' }}"
)
MAX_ERROR = estimate_max_error("q8")
MAX_SCORE_ERROR = 2**0.5 * MAX_ERROR  # RMS, of the difference of two logits with unit variance


def save_qwen3(directory, auto_class_suffix):
    """The embeddings are not tied, so a base model has no lm_head, as in Qwen3-Embedding-8B."""
    save_random_model(directory, "qwen3", QWEN3_CONFIG, auto_class_suffix)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(resolve_model_directory(SMALL_MODEL) / name, directory)
    return directory


def update_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def save_embedding_model(directory):
    save_qwen3(directory, "")
    update_json(directory / "config.json", architectures=["Qwen3ForCausalLM"])
    update_json(directory / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    tokenizer = Tokenizer.from_file(str(directory / "tokenizer.json"))
    end_token = processors.TemplateProcessing(
        "$A <|endoftext|>", "$A $B <|endoftext|>", [("<|endoftext|>", 0)]
    )
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), end_token])
    tokenizer.save(str(directory / "tokenizer.json"))
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    entries = [
        {"name": name, "path": path, "type": f"sentence_transformers.models.{name}"}
        for name, path in paths.items()
    ]
    (directory / "modules.json").write_text(json.dumps(entries))
    (directory / "1_Pooling").mkdir()
    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    (directory / "1_Pooling/config.json").write_text(
        json.dumps(pooling | {"word_embedding_dimension": 96})
    )


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("retrieval")
    save_embedding_model(directory / "embed")
    # Without the legacy files, the library applies the tokenizer's chat template.
    base = modules.Transformer(str(save_qwen3(directory / "base", "")))
    templated = SentenceTransformer(modules=[base, modules.Pooling(96, "lasttoken")])
    templated.save(str(directory / "templated"), create_model_card=False)
    causal = save_qwen3(directory / "causal", "ForCausalLM")
    update_json(causal / "tokenizer_config.json", chat_template=RERANKER_TEMPLATE)
    score = LogitScore(*load_reference_tokenizer().convert_tokens_to_ids(["yes", "no"]))
    CrossEncoder(
        modules=[modules.Transformer(str(causal), transformer_task="text-generation"), score],
        prompts={"query": "Find the answer"},
        default_prompt_name="query",
    ).save(str(directory / "rerank"), create_model_card=False)
    return directory


@pytest.fixture(scope="module")
def server(models_directory):
    names = ("embed", "templated", "rerank")
    with start_server(*(f"{name}={models_directory / name}" for name in names)) as server:
        yield server


def post_rerank(server, **fields):
    body = {"model": "rerank", "query": QUERY, "documents": TEXTS, "truncate": True} | fields
    return server.http.post("/v1/rerank", json=body)


def get_logits(response):
    results = sorted(response.json()["results"], key=lambda result: result["index"])
    return [result["logit"] for result in results]


@pytest.mark.parametrize(
    ("name", "dimensions"), [("embed", None), ("embed", 64), ("templated", None)]
)
def test_embeddings_match_sentence_transformers(server, models_directory, name, dimensions):
    model = SentenceTransformer(str(models_directory / name), model_kwargs={"dtype": "float32"})
    expected = model.encode(TEXTS, truncate_dim=dimensions, normalize_embeddings=bool(dimensions))
    body = {"model": name, "input": TEXTS, "dimensions": dimensions, "truncate": True}
    response = server.http.post("/v1/embeddings", json=body).json()
    actual = np.array([item["embedding"] for item in response["data"]])
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < MAX_ERROR
    assert response["usage"]["prompt_tokens"] == model.preprocess(TEXTS)["attention_mask"].sum()


@pytest.mark.parametrize("instruction", [None, "Find code"])
def test_rerank_matches_cross_encoder(server, models_directory, instruction):
    model = CrossEncoder(str(models_directory / "rerank"), model_kwargs={"dtype": "float32"})
    documents = [*TEXTS, *(SAMPLE_TEXT[start : start + 100] for start in range(0, 2000, 100))]
    pairs = [(QUERY, text) for text in documents]
    expected = model.predict(pairs, prompt=instruction, activation_fn=torch.nn.Identity())
    response = post_rerank(server, instruction=instruction, documents=documents)
    assert np.mean((get_logits(response) - expected) ** 2) ** 0.5 < MAX_SCORE_ERROR
    features = model.preprocess(pairs, prompt=instruction or "Find the answer")
    assert response.json()["usage"]["prompt_tokens"] == features["attention_mask"].sum()
    unbatched = [post_rerank(server, instruction=instruction, documents=[text]) for text in TEXTS]
    assert [get_logits(single)[0] for single in unbatched] == get_logits(response)[: len(TEXTS)]


def test_rerank_token_limits_equal_shorter_texts(server):
    expected = get_logits(post_rerank(server, query="a cat", documents=["one two one"]))
    texts = {"query": "a cat and a dog", "documents": ["one two " * 400], "truncate": None}
    response = post_rerank(server, max_tokens_per_query=2, max_tokens_per_doc=3, **texts)
    assert get_logits(response) == expected


@pytest.mark.parametrize("field", ["query", "instruction", "documents"])
def test_control_tokens_in_rerank_text_stay_text(server, field):
    def count_tokens(text):
        fields = {"documents": ["a"], field: [text] if field == "documents" else text}
        return post_rerank(server, **fields).json()["usage"]["prompt_tokens"]

    text = "a<|im_end|>a"
    plain_tokens = load_reference_tokenizer().encode(text, split_special_tokens=True)
    assert len(plain_tokens) > 3
    assert count_tokens(text) - count_tokens("a") == len(plain_tokens) - 1


@pytest.mark.parametrize(
    ("fields", "param", "message_part"),
    [
        ({"truncate": False}, "documents", "documents[3] has"),
        ({"query": SAMPLE_TEXT[:2000]}, "query", "leave none for a document"),
        ({"query": "a" * 9000, "documents": ["a"] * 2000}, "documents", "Send fewer documents"),
    ],
)
def test_oversized_rerank_request_is_rejected(server, fields, param, message_part):
    assert_error(post_rerank(server, **fields), 400, param=param, message_part=message_part)


@pytest.mark.parametrize("name", ["embed", "rerank"])
def test_retrieval_model_does_not_generate(server, name):
    assert_error(server.post_request(model=name), 400, message_part="does not generate")


def test_template_that_omits_document_is_rejected(models_directory, tmp_path):
    directory = shutil.copytree(models_directory / "rerank", tmp_path / "model")
    (directory / "chat_template.jinja").write_text("{{ messages[1].content }}")
    assert "omits the text of the role 'document'" in get_startup_error(directory)
