import enum
import json
import re
from datetime import date
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from bench.abuse.grammars import PATHOLOGICAL_GRAMMARS
from tests.support.models import SMALL_MODEL
from tests.support.scripted_model import CITY_SCHEMA
from tests.support.server import assert_error

PATH = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Describe a pet."}]


class Colour(enum.Enum):
    RED = "red"
    GREEN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    name: str = pydantic.Field(max_length=6, pattern="^[A-Z][a-z]*$")


class Owner(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    colour: Colour
    born: date | None
    pair: tuple[bool, Literal[1, 2]]
    scores: dict[str, bool] = pydantic.Field(max_length=0)


class Tree(pydantic.BaseModel):
    leaf: bool
    children: list["Tree"] = pydantic.Field(max_length=1)


# The schema that Zod 4 generates for z.email(), z.record() and a recursive object.
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "mail": {"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 16},
        "count": {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
        "flags": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["mail", "count", "flags", "next"],
    "additionalProperties": False,
}


def make_schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def generate_texts(client, model="tiny:1b", n=12, **extra):
    """Return the completed outputs. The default model is random, so only the grammar limits it."""
    response = client.chat.completions.create(
        model=model, messages=MESSAGES, n=n, seed=1, temperature=1, max_tokens=200, extra_body=extra
    )
    completed = [
        choice.message.content for choice in response.choices if choice.finish_reason == "stop"
    ]
    assert len(completed) >= n // 2
    return completed


@pytest.mark.parametrize("schema", [Owner.model_json_schema(), Tree.model_json_schema(), ZOD])
def test_output_conforms_to_schema(client, schema):
    for text in generate_texts(client, response_format=make_schema_format(schema)):
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_sdk_parses_real_model_output(client):
    class Capital(pydantic.BaseModel):
        capital_city: str

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    options = {
        "model": SMALL_MODEL,
        "messages": messages,
        "temperature": 0,
        "response_format": Capital,
    }
    assert (
        client.chat.completions.parse(**options).choices[0].message.parsed.capital_city == "Paris"
    )
    with client.chat.completions.stream(**options) as stream:
        assert stream.get_final_completion().choices[0].message.parsed.capital_city == "Paris"


def test_json_object_format_yields_object(client):
    for text in generate_texts(
        client, SMALL_MODEL, n=4, response_format={"type": "json_object"}, top_k=3
    ):
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"structured_outputs": {"regex": r"[é/]{2}-\d{3}"}}, r"[é/]{2}-\d{3}"),
        ({"guided_regex": r"^a+b$"}, r"a+b"),
        ({"guided_choice": ['ye"s', "n\\o\n", "日本"]}, r'ye"s|n\\o\n|日本'),
        ({"structured_outputs": {"grammar": 'start: "(" start ")" | "x"'}}, r"\(*x\)*"),
        ({"guided_json": '{"enum": [1, "a"]}'}, r'1|"a"'),
    ],
)
def test_vllm_extensions_constrain_output(client, extra, pattern):
    for text in generate_texts(client, **extra):
        assert re.fullmatch(pattern, text)


def test_completions_accept_output_format(client):
    extra = {"guided_choice": ["left", "right"]}
    response = client.completions.create(model="tiny:1b", prompt="Go", extra_body=extra)
    assert response.choices[0].text in ("left", "right")


def test_seeded_constrained_output_is_batch_invariant(client):
    options = {"response_format": make_schema_format(Owner.model_json_schema())}
    assert generate_texts(client, n=1, **options) == generate_texts(client, n=32, **options)[:1]


def make_nested_schema(depth):
    return {"type": "array", "items": make_nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "message_part"),
    [
        ({"response_format": make_schema_format({"type": "string", "pattern": "(["})}, "regex"),
        ({"response_format": make_schema_format({"$ref": "#/$defs/absent"})}, "absent"),
        (
            {"response_format": make_schema_format({"$ref": "http://127.0.0.1:1/schema"})},
            "cannot be enforced",
        ),
        ({"response_format": make_schema_format({"$ref": "#"})}, "cannot be enforced"),
        (
            {
                "response_format": make_schema_format(
                    {"type": "integer", "minimum": 2, "maximum": 1}
                )
            },
            "minimum",
        ),
        (
            {"response_format": make_schema_format({"properties": 3, "format": []})},
            "cannot be enforced",
        ),
        ({"response_format": make_schema_format(make_nested_schema(200))}, "nested"),
        ({"response_format": make_schema_format({"title": "x" * 2**20})}, "limit"),
        ({"response_format": {"type": "json_schema"}}, "required"),
        ({"response_format": make_schema_format(CITY_SCHEMA), "guided_regex": "a"}, "not both"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structural_tag"),
        ({"guided_grammar": "start: missing"}, "missing"),
        ({"guided_grammar": "start: " + "(" * 100_000 + '"a"' + ")" * 100_000}, "enforced"),
        ({"guided_regex": "(" * 100_000 + ")" * 100_000}, "enforced"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unenforceable_format_is_rejected(server, fields, message_part):
    response = server.http.post(PATH, json={"model": "tiny:1b", "messages": MESSAGES} | fields)
    assert_error(response, 400, message_part=message_part)


def test_same_schema_in_two_fields_is_accepted(server):
    schema = {"const": "Paris"}
    fields = {"structured_outputs": {"json": schema}, "json_schema": schema}
    response = server.http.post(PATH, json={"model": "tiny:1b", "messages": MESSAGES} | fields)
    assert response.json()["choices"][0]["message"]["content"] == '"Paris"'


@pytest.mark.parametrize("name", PATHOLOGICAL_GRAMMARS)
def test_pathological_grammar_does_not_restart_node(server, name):
    node_pid = server.get_role_process("node").pid
    body = {"model": "tiny:1b", "messages": MESSAGES, "max_tokens": 3} | PATHOLOGICAL_GRAMMARS[name]
    assert server.http.post(PATH, json=body).status_code in (200, 400)
    assert server.get_role_process("node").pid == node_pid


def test_sdk_raises_for_invalid_schema_when_streaming(client):
    with pytest.raises(openai.BadRequestError):
        client.chat.completions.create(
            model=SMALL_MODEL,
            messages=MESSAGES,
            stream=True,
            response_format=make_schema_format({"type": "nonsense"}),
        )
