"""One request of every type, with random content, for any chat model that is served as `m`."""

import base64
import json
from collections.abc import Callable
from random import Random
from typing import Any

import httpx
from websockets.sync.client import connect

from bench.abuse.server_under_test import ServerUnderTest

_CHAT_PATH = "/v1/chat/completions"
_MAX_TOKENS = 12


class UnexpectedResponseError(Exception):
    pass


class SimulatedUser:
    """A client whose actions raise UnexpectedResponseError if a response is not as expected."""

    def __init__(self, server: ServerUnderTest, client: httpx.Client, random: Random) -> None:
        self._server, self._client, self._random = server, client, random

    def list_actions(self) -> list[Callable[[], object]]:
        return [
            self.send_chat,
            self.send_completions,
            self.send_responses,
            self.send_messages,
            self.send_realtime,
            self.send_tools,
            self.send_schema,
            self.send_embeddings,
            self.send_tokenize,
            self.upload_file,
            self.send_inline_file,
            self.disconnect_stream,
            self.send_invalid_requests,
            self.get_listings,
        ]

    def send_chat(self) -> None:
        options = {"n": 2, "logprobs": True, "top_logprobs": 3, "stop": self._make_words(2)}
        self._post_generation(_CHAT_PATH, "[DONE]", messages=self._make_messages(), **options)

    def send_completions(self) -> None:
        prompts = [self._make_words(20), self._make_words(5)]
        self._post_generation("/v1/completions", "[DONE]", prompt=prompts, echo=True, logprobs=1)

    def send_responses(self) -> None:
        fields = {"input": self._make_messages(), "max_output_tokens": _MAX_TOKENS}
        self._post_generation("/v1/responses", '"total_tokens"', **fields)

    def send_messages(self) -> None:
        self._post_generation("/v1/messages", "message_stop", messages=self._make_messages())

    def send_realtime(self) -> None:
        url = f"ws{self._server.url.removeprefix('http')}/v1/realtime?model=m"
        headers = {"x-api-key": self._client.headers["x-api-key"]}
        ssl_context = self._server.ssl_context if self._server.ca_certificate else None
        with connect(url, additional_headers=headers, ssl=ssl_context, proxy=None) as socket:
            socket.send(
                json.dumps({"type": "conversation.item.create", "item": self._make_messages()[0]})
            )
            options = {"max_output_tokens": _MAX_TOKENS}
            socket.send(json.dumps({"type": "response.create", "response": options}))
            while (event := json.loads(socket.recv(300)))["type"] != "response.done":
                if event["type"] == "error":
                    raise UnexpectedResponseError(event)
            if event["response"]["status"] == "failed":
                raise UnexpectedResponseError(event)

    def send_tools(self) -> None:
        tools = [{"type": "function", "function": {"name": "f", "parameters": self._make_schema()}}]
        self._post_generation(
            _CHAT_PATH,
            "[DONE]",
            messages=self._make_messages(),
            tools=tools,
            tool_choice="required",
        )

    def send_schema(self) -> None:
        output = {"type": "json_schema", "json_schema": {"schema": self._make_schema()}}
        self._post_generation(
            _CHAT_PATH, "[DONE]", messages=self._make_messages(), response_format=output
        )

    def send_embeddings(self) -> None:
        self._post_json("/v1/embeddings", input=[self._make_words(10) for _ in range(3)])

    def send_tokenize(self) -> None:
        tokens = self._post_json("/tokenize", prompt=self._make_words(200)).json()["tokens"]
        self._post_json("/detokenize", tokens=tokens)

    def upload_file(self) -> None:
        files, form = {"file": ("a.txt", self._make_words(20))}, {"purpose": "user_data"}
        file_id = _check_status(self._client.post("/v1/files", files=files, data=form)).json()["id"]
        self._send_file_chat({"file_id": file_id})
        _check_status(self._client.get(f"/v1/files/{file_id}/content"))
        _check_status(self._client.delete(f"/v1/files/{file_id}"))

    def send_inline_file(self) -> None:
        data = base64.b64encode(self._make_words(20).encode()).decode()
        self._send_file_chat({"file_data": data, "filename": "a.txt"})

    def disconnect_stream(self) -> None:
        body = {"model": "m", "messages": self._make_messages(), "stream": True, "ignore_eos": True}
        with self._client.stream("POST", _CHAT_PATH, json=body) as response:
            next(response.raise_for_status().iter_lines())

    def send_invalid_requests(self) -> None:
        self._post_json(_CHAT_PATH, 400, messages=self._make_messages(), temperature=9)
        self._post_json(
            _CHAT_PATH, 400, messages=self._make_messages(), guided_regex=f"({self._make_words(1)}"
        )
        self._post_json(_CHAT_PATH, 404, messages=self._make_messages(), model=self._make_words(1))
        _check_status(self._client.get(f"/{self._make_words(1)}"), 404)
        _check_status(
            self._client.get("/v1/models", headers={"x-api-key": self._make_words(1)}), 401
        )

    def get_listings(self) -> None:
        for path in ("/v1/models", "/v1/files", "/livez", "/readyz"):
            _check_status(self._client.get(path))

    def _send_file_chat(self, file: dict[str, str]) -> None:
        message = {"role": "user", "content": [{"type": "file", "file": file}]}
        self._post_generation(_CHAT_PATH, "[DONE]", messages=[message])

    def _post_generation(self, path: str, end_marker: str, **fields: Any) -> None:
        stream = self._random.random() < 0.5
        text = self._post_json(path, stream=stream, max_tokens=_MAX_TOKENS, **fields).text
        if stream and end_marker not in text.rstrip().rpartition("\n")[2]:
            raise UnexpectedResponseError(f"{path} ended with {text[-200:]!r}")

    def _post_json(self, path: str, status: int = 200, **fields: Any) -> httpx.Response:
        return _check_status(self._client.post(path, json={"model": "m"} | fields), status)

    def _make_schema(self) -> dict[str, Any]:
        properties = {name: {"type": "integer"} for name in self._make_words(3).split()}
        return {"type": "object", "properties": properties, "required": list(properties)}

    def _make_messages(self) -> list[dict[str, str]]:
        return [{"role": "user", "content": self._make_words(self._random.randrange(1, 30))}]

    def _make_words(self, count: int) -> str:
        return " ".join(self._random.randbytes(3).hex() for _ in range(count))


def _check_status(response: httpx.Response, status: int = 200) -> httpx.Response:
    if response.status_code != status:
        raise UnexpectedResponseError(
            f"{response.url.path}: {response.status_code} {response.text[:200]}"
        )
    return response
