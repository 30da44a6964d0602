import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.models import (
    EMBEDDING_MODEL,
    RERANKER_MODEL,
    SAMPLE_TEXT,
    SMALL_MODEL,
    load_reference_tokenizer,
)
from tests.support.server import assert_error
from tiercel.models.source import resolve_model_directory

PATH = "/v1/embeddings"
TEXTS = ["a", "Ünïcode 日本語 🦊", "title [SEP] abstract", " ", *SAMPLE_TEXT.split("\n\n")[:40]]
TEXTS = [text[:700] for text in TEXTS]


def embed_texts(client, texts, model=EMBEDDING_MODEL, **options):
    response = client.embeddings.create(
        model=model, input=texts, encoding_format="float", **options
    )
    assert [item.index for item in response.data] == list(range(len(response.data)))
    return np.array([item.embedding for item in response.data], np.float32)


def load_sentence_transformer(source):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(
        str(resolve_model_directory(source)), model_kwargs={"dtype": "float32"}
    )


def test_vectors_match_sentence_transformers(client):
    texts = [*TEXTS, SAMPLE_TEXT, " " * 50_000 + "late words"]
    actual = embed_texts(client, texts, extra_body={"truncate": True})
    cosines = (actual * load_sentence_transformer(EMBEDDING_MODEL).encode(texts)).sum(axis=1)
    print(f"minimum cosine {cosines.min():.5f}")
    assert cosines.min() >= 0.999
    np.testing.assert_allclose(np.linalg.norm(actual, axis=1), 1, rtol=1e-5)


def test_decoder_embedding_is_last_hidden_state(client):
    texts, model = [SAMPLE_TEXT[:2000], "The cat sat."], load_sentence_transformer(SMALL_MODEL)
    model.tokenizer.chat_template = None  # The library would wrap the texts in it.
    features = [model.tokenizer(text, return_tensors="pt") for text in texts]
    expected = np.array(
        [model(dict(feature))["sentence_embedding"][0].detach() for feature in features]
    )
    cold = embed_texts(client, texts, SMALL_MODEL)
    assert ((cold * expected).sum(axis=1) / np.linalg.norm(expected, axis=1)).min() > 0.995
    np.testing.assert_array_equal(embed_texts(client, texts, SMALL_MODEL), cold)


def test_embedding_is_batch_invariant(client):
    batched = embed_texts(client, TEXTS)
    with ThreadPoolExecutor(8) as pool:
        chat = pool.submit(client.completions.create, model=SMALL_MODEL, prompt="Hi", max_tokens=50)
        unbatched = list(pool.map(lambda text: embed_texts(client, text)[0], TEXTS))
    np.testing.assert_array_equal(unbatched, batched)
    assert chat.result().choices


def test_base64_output_and_token_input_match_defaults(server):
    floats = embed_texts(server.client, TEXTS[:3])
    ids = load_reference_tokenizer(EMBEDDING_MODEL)(TEXTS[:3])["input_ids"]
    body = {"model": EMBEDDING_MODEL, "input": ids, "encoding_format": "base64"}
    response = server.http.post(PATH, json=body).json()
    decoded = [
        np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in response["data"]
    ]
    np.testing.assert_array_equal(decoded, floats)
    assert response["usage"]["prompt_tokens"] == sum(map(len, ids))
    lenient = server.client.with_options(_extra_kwargs={"_strict_response_validation": False})
    by_default = lenient.embeddings.create(model=EMBEDDING_MODEL, input=ids[0]).data[0].embedding
    np.testing.assert_array_equal(by_default, floats[0])


def test_truncated_token_ids_equal_truncated_text(client):
    text, options = "word " * 300, {"extra_body": {"truncate": True}}
    ids = load_reference_tokenizer(EMBEDDING_MODEL).encode(text)
    np.testing.assert_array_equal(
        embed_texts(client, [ids], **options), embed_texts(client, text, **options)
    )


@pytest.mark.parametrize("model", [EMBEDDING_MODEL, SMALL_MODEL])
def test_openai_token_ids_are_rejected(server, model):
    # GPT-2's tokenizer is OpenAI's r50k_base. Ids that are out of range would be rejected anyway.
    ids = AutoTokenizer.from_pretrained("openai-community/gpt2").encode(SAMPLE_TEXT[:600])
    body = {"model": model, "input": [[token for token in ids if token < 30000]]}
    response = server.http.post(PATH, json=body)
    assert_error(response, 400, param="input", message_part="check_embedding_ctx_length=False")


def test_decoder_accepts_any_slice_of_its_token_ids(client):
    text = "🦊🦊 " + SAMPLE_TEXT[:100] + " 日本語 🦊"
    ids = load_reference_tokenizer().encode(text)
    chunks = [ids[start : len(ids) - end] for start in range(4) for end in range(4)]
    vectors = embed_texts(client, chunks, SMALL_MODEL)
    np.testing.assert_array_equal(vectors[0], embed_texts(client, text, SMALL_MODEL)[0])


def test_dimensions_truncates_and_renormalizes(client):
    full_vector = embed_texts(client, "cat")
    np.testing.assert_array_equal(embed_texts(client, "cat", dimensions=384), full_vector)
    expected = full_vector[:, :100] / np.linalg.norm(full_vector[:, :100])
    np.testing.assert_allclose(embed_texts(client, "cat", dimensions=100), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "param", "message_part"),
    [
        ({"input": ["a", "word " * 300]}, "input", "256 tokens, and input[1] has 302"),
        ({"input": "word " * 10**6}, "input", "has over"),
        ({"input": "a" * 7_000_000}, "input", "too long"),
        ({"input": [101, *[5] * 255, 102]}, "input", "has 257"),
        ({"input": [101, 2000]}, "input", "ends with [102]"),
        ({"input": [[30522]]}, "input", "vocabulary"),
        ({"input": [[]]}, "input", "empty"),
        ({"input": []}, "input", ""),
        ({"input": ["a"] * 2049}, "input", "limit"),
        ({"dimensions": 385}, "dimensions", "384"),
        ({"model": RERANKER_MODEL}, "model", "reranker"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_is_rejected(server, fields, param, message_part):
    response = server.http.post(PATH, json={"model": EMBEDDING_MODEL, "input": "a"} | fields)
    assert_error(response, 400, param=param, message_part=message_part)


def test_model_with_wrong_task_is_rejected(server):
    body = {"model": EMBEDDING_MODEL, "prompt": "a", "query": "a", "documents": ["b"]}
    assert_error(
        server.http.post("/v1/completions", json=body), 400, message_part="does not generate"
    )
    assert_error(server.http.post("/v1/rerank", json=body), 400, message_part="not a reranker")
    body |= {"model": RERANKER_MODEL, "instruction": "a"}
    assert_error(server.http.post("/v1/rerank", json=body), 400, param="instruction")


@pytest.mark.parametrize("query", ["When is an object garbage collected?", SAMPLE_TEXT[:1500]])
def test_rerank_matches_cross_encoder(server, query):
    from sentence_transformers import CrossEncoder

    documents = [*SAMPLE_TEXT.split("\n\n")[40:70], SAMPLE_TEXT]
    expected = CrossEncoder(str(resolve_model_directory(RERANKER_MODEL))).predict(
        [(query, text) for text in documents]
    )
    body = {"model": RERANKER_MODEL, "query": query, "documents": documents}
    assert_error(server.http.post("/v1/rerank", json=body), 400, code="context_length_exceeded")
    results = server.http.post("/v1/rerank", json=body | {"truncate": True}).json()["results"]
    assert sorted(result["index"] for result in results) == list(range(len(documents)))
    assert results[0]["index"] == expected.argmax()
    for result in results:
        # Logits span about ±11.
        assert result["logit"] == pytest.approx(expected[result["index"]], abs=0.25)
        assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(-result["logit"])))
        assert result["document"] == {"text": documents[result["index"]]}
    top_n_options = {"truncate": True, "top_n": 2, "return_documents": False}
    top = server.http.post("/v1/rerank", json=body | top_n_options).json()["results"]
    assert top == [{k: v for k, v in result.items() if k != "document"} for result in results[:2]]
