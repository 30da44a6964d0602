import jsonschema
import pytest
from openapi_spec_validator import OpenAPIV31SpecValidator

from tests.support.models import EMBEDDING_MODEL, SAMPLE_TEXT, SMALL_MODEL, load_reference_tokenizer
from tests.support.server import assert_error


def test_openapi_document_is_valid_and_matches_server(server):
    document = server.http.get("/openapi.json").json()
    OpenAPIV31SpecValidator(document).validate()
    path = "/v1/chat/completions"
    schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
    body = {"model": "scripted", "messages": [{"role": "user", "content": "greet"}]}
    for fields in ({}, {"temperature": 3}, {"n": 2}, {"messages": []}):
        is_accepted = server.http.post(path, json=body | fields).status_code == 200
        assert is_accepted == validator.is_valid(body | fields)


@pytest.mark.parametrize(
    "path", ["assistants", "threads/1/runs", "fine_tuning/jobs", "responses/1/cancel"]
)
def test_unsupported_api_returns_explanatory_404(server, path):
    assert_error(server.http.post(f"/v1/{path}"), 404, message_part="not offered")


@pytest.mark.parametrize("model", [SMALL_MODEL, EMBEDDING_MODEL])
def test_tokenize_and_detokenize_match_transformers(server, model):
    tokenizer, text = load_reference_tokenizer(model), "Café 🦊 " + SAMPLE_TEXT[:500]
    response = server.http.post("/tokenize", json={"model": model, "prompt": text}).json()
    assert (response["tokens"], response["count"]) == (
        tokenizer.encode(text),
        len(response["tokens"]),
    )
    body = {"model": model, "tokens": response["tokens"]}
    decoded = tokenizer.decode(response["tokens"], clean_up_tokenization_spaces=False)
    assert server.http.post("/detokenize", json=body).json() == {"prompt": decoded}
    assert_error(server.http.post("/detokenize", json=body | {"tokens": [10**6]}), 400)


def test_tokenize_accepts_messages(server):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": SMALL_MODEL, "messages": messages, "add_generation_prompt": False}
    expected = load_reference_tokenizer().apply_chat_template(messages)["input_ids"]
    assert server.http.post("/tokenize", json=body).json()["tokens"] == expected
