"""`tiercel.LLM`, the Python interface to a model in the calling process."""

import io
import os
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from contextlib import closing
from difflib import get_close_matches
from itertools import batched
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import msgspec
import numpy as np
from PIL import Image

from tiercel.api.endpoints import ENDPOINTS, Translation, translate_request
from tiercel.api.openai.completions import DEFAULT_MAX_TOKENS
from tiercel.api.translation.fields import Json
from tiercel.api.translation.response_formatter import accumulate_choices
from tiercel.errors import ApiError
from tiercel.offline.progress import track_progress
from tiercel.offline.results import (
    EmbeddingResult,
    GenerationResult,
    RequestError,
    create_generation_result,
)
from tiercel.offline.runner import CompletedRequest, LocalRunner
from tiercel.rpc.generation import Generation, PoolingOutput
from tiercel.settings import SETTING_FIELDS, Settings

Result = TypeVar("Result")
Prompt = str | list[int]

_CHAT, _COMPLETIONS, _EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
_EMBEDDING_BATCH_SIZE = 64  # inputs per job, which tokenizes them in one call
_SERVER_SETTINGS = ("models", "config", "host", "port", "workers", "tls", "tls_cert", "tls_key")
# The HTTP API ignores other names. In a program's own call, they are mistakes.
_FIELD_NAMES = {
    path: set(body_type.__struct_fields__) - {"stream", "stream_options", "encoding_format"}
    for path, (body_type, _) in ENDPOINTS.items()
}


class LLM:
    """Runs `model`, a Hub id, a path or the name of a pulled model, without a server.

    `settings` are the flags of `tiercel serve`, such as `context=4096` or `precision="q4"`, and
    override the TIERCEL_* variables. Raises StartError if the model cannot be loaded.

    Each method takes one input or many, and returns a list in input order. Its `options` are the
    fields of the corresponding HTTP request. An input that fails raises RequestError, or with
    `return_exceptions` has that error as its result. By default, `progress` shows a progress bar
    on a terminal and in a notebook. Several threads may call the methods at once.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        _check_keywords("LLM", settings, set(SETTING_FIELDS) - set(_SERVER_SETTINGS))
        values = msgspec.structs.asdict(Settings.from_environment()) | {
            name: str(value)  # as for a flag
            for name, value in (settings | {"models": os.fspath(model)}).items()
            if value is not None
        }
        self._runner = LocalRunner(Settings.from_values(values))

    def __repr__(self) -> str:
        return f"<LLM {self._runner.model_name}: {self._runner.summary}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's memory. Calls that are running, and later ones, raise RuntimeError."""
        self._runner.close()

    def generate(
        self,
        prompts: Prompt | Json | Iterable[Prompt | Json],
        *,
        max_tokens: int | None = DEFAULT_MAX_TOKENS,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[GenerationResult]:
        """Continue each prompt, as /v1/completions does. A `max_tokens` of None is no limit.

        A prompt is a text, a list of token ids, or a dict with `prompt` and its own options.
        """
        _check_keywords("generate", options, _FIELD_NAMES[_COMPLETIONS] - {"prompt"})
        items = _list_inputs(prompts, lambda item: isinstance(item, int))

        def translate_prompt(item: Any) -> Translation:
            fields = _merge_options(item, "prompt", {"max_tokens": max_tokens} | options)
            if fields["max_tokens"] is None:
                fields["max_tokens"] = -1
            fields["prompt"] = [_check_prompt_type(fields.get("prompt"))]
            return self._translate_fields(_COMPLETIONS, fields)

        outcomes = self._runner.run_jobs(enumerate(items), translate_prompt, _convert_generation)
        return _collect_results("prompts", len(items), outcomes, progress, return_exceptions)

    def chat(
        self,
        conversations: list[Json] | Json | Iterable[list[Json] | Json],
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[GenerationResult]:
        """Reply to each conversation, as /v1/chat/completions does.

        A conversation is a list of messages, a dict with `messages` and its own options, or the
        text of one user message.
        """
        _check_keywords("chat", options, _FIELD_NAMES[_CHAT] - {"messages"})
        items = _list_inputs(conversations, lambda item: isinstance(item, dict) and "role" in item)

        def translate_conversation(item: Any) -> Translation:
            if isinstance(item, str):
                item = [{"role": "user", "content": item}]
            return self._translate_fields(_CHAT, _merge_options(item, "messages", options))

        outcomes = self._runner.run_jobs(
            enumerate(items), translate_conversation, _convert_generation
        )
        return _collect_results("conversations", len(items), outcomes, progress, return_exceptions)

    def embed(
        self,
        inputs: Prompt | Iterable[Prompt],
        *,
        progress: bool | None = None,
        return_exceptions: bool = False,
        **options: Any,
    ) -> list[EmbeddingResult]:
        """Embed each text or list of token ids, as /v1/embeddings does."""
        _check_keywords("embed", options, _FIELD_NAMES[_EMBEDDINGS] - {"input"})
        items = _list_inputs(inputs, lambda item: isinstance(item, int))
        outcomes = self._embed_batches(items, range(len(items)), _EMBEDDING_BATCH_SIZE, options)
        return _collect_results("inputs", len(items), outcomes, progress, return_exceptions)

    def _embed_batches(
        self, items: list[Any], indices: Iterable[int], batch_size: int, options: Json
    ) -> Generator[tuple[int, EmbeddingResult | ApiError]]:
        def translate_batch(batch: tuple[int, ...]) -> Translation:
            texts = [_check_prompt_type(items[index]) for index in batch]
            return self._translate_fields(_EMBEDDINGS, options | {"input": texts})

        batches = ((batch, batch) for batch in batched(indices, batch_size))
        with closing(self._runner.run_jobs(batches, translate_batch, _convert_vectors)) as outcomes:
            for batch, outcome in outcomes:
                if not isinstance(outcome, ApiError):
                    yield from zip(batch, outcome, strict=True)
                elif len(batch) > 1:  # Find the inputs that failed.
                    yield from self._embed_batches(items, batch, 1, options)
                else:
                    outcome.message = outcome.message.replace("input[0]", "the input")
                    yield batch[0], outcome

    def _translate_fields(self, path: str, fields: Json) -> Translation:
        if unknown := _describe_unknown_name(fields, _FIELD_NAMES[path]):
            raise ApiError.invalid(f"Unexpected field {unknown}")
        for name, value in fields.items():  # JSON would make it null, which selects the default.
            if isinstance(value, float | np.floating) and not np.isfinite(value):
                raise ApiError.invalid(f"Invalid {name!r}: expected a finite number, not {value}.")
        body = {"model": self._runner.model_name} | fields
        try:
            data = msgspec.json.encode(body, enc_hook=_encode_value)
        except (TypeError, ValueError, OSError) as error:
            raise ApiError.invalid(f"The request cannot be encoded: {error}.") from None
        translation = translate_request(path, data, self._runner.attachment_source)
        if isinstance(translation.inference_request, Generation):
            translation.inference_request.returns_token_ids = True
        return translation


def _check_keywords(function_name: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := _describe_unknown_name(names, known):
        raise TypeError(f"{function_name}() got an unexpected keyword argument {unknown}")


def _describe_unknown_name(names: Iterable[str], known: Collection[str]) -> str | None:
    for name in names:
        if name not in known:
            matches = get_close_matches(str(name), known, n=1)
            return repr(name) + (f"; did you mean {matches[0]!r}?" if matches else "")
    return None


def _list_inputs(inputs: Any, is_element: Callable[[Any], bool]) -> list[Any]:
    """Return a list of inputs. `is_element` tells whether a value is a part of a single input."""
    if isinstance(inputs, str | bytes | Mapping):
        return [inputs]
    items = inputs.tolist() if isinstance(inputs, np.ndarray) else list(inputs)
    return [items] if items and is_element(items[0]) else items


def _merge_options(item: Any, input_field: str, options: Json) -> Json:
    return options | (dict(item) if isinstance(item, Mapping) else {input_field: item})


def _check_prompt_type(prompt: object) -> object:
    if not isinstance(prompt, str | list | tuple | np.ndarray):
        raise ApiError.invalid(f"Expected a text or token ids, not {type(prompt).__name__}.")
    return prompt


def _encode_value(value: object) -> object:
    """Convert a value that JSON lacks. Bytes become base64, which is valid for images and files."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Path):
        return value.read_bytes()
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        value.save(file, "PNG", compress_level=1, exif=value.getexif())
        return file.getvalue()
    raise TypeError(f"the type {type(value).__name__} is not supported")


def _convert_generation(request: CompletedRequest) -> GenerationResult:
    generation = cast(Generation, request.translation.inference_request)
    choices = accumulate_choices(request.events, generation.choice_count)
    has_logprobs = generation.sampling.top_logprobs is not None
    return create_generation_result(choices, request.usage, has_logprobs)


def _convert_vectors(request: CompletedRequest) -> list[EmbeddingResult]:
    vectors = sorted(cast(list[PoolingOutput], request.events), key=lambda vector: vector.index)
    return [EmbeddingResult(np.frombuffer(vector.values, np.float32).copy()) for vector in vectors]


def _collect_results(
    parameter: str,
    count: int,
    outcomes: Generator[tuple[int, Result | ApiError]],
    progress: bool | None,
    return_exceptions: bool,
) -> list[Result]:
    results: list[Any] = [None] * count
    with closing(outcomes), track_progress(parameter, count, progress) as advance:
        for index, outcome in outcomes:
            if isinstance(outcome, ApiError):
                message = f"{parameter}[{index}]: {outcome.message}"
                error = RequestError(message, index, outcome.status, outcome.code, outcome.param)
                if not return_exceptions:
                    error.results = results
                    raise error
                results[index] = error
            else:
                results[index] = outcome
            advance(outcome.usage.completion_tokens if isinstance(outcome, GenerationResult) else 0)
    return results
