"""A mock of the Hugging Face Hub that serves one directory as the repository org/model."""

import hashlib
import json
import os
from contextlib import contextmanager

from tests.support.mock_http import start_mock_server

REPOSITORY = "org/model"


@contextmanager
def start_mock_hub(
    directory, hf_home, *, supports_ranges=True, commit="a" * 40, max_offset=None, on_request=None
):
    """Yield the environment for a client, and the count of bytes sent for each file name.

    A range of a safetensors file is cut off at `max_offset`, as if the connection had failed.
    `on_request` is called with each request, before its response.
    """
    files = {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    tree = [
        {"type": "file", "path": name, "size": len(content), "oid": digests[name]}
        for name, content in files.items()
    ]
    sent_bytes = dict.fromkeys(files, 0)

    def handle_request(request, _):
        if on_request:
            on_request(request)
        path = request.path.partition("?")[0]
        if path.startswith("/api/"):
            result = tree if "/tree/" in path else {"id": REPOSITORY, "sha": commit}
            return 200, {}, json.dumps(result).encode()
        name = path.split("/", 5)[-1]
        if name not in files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        status, content = 200, files[name]
        headers = {"X-Repo-Commit": commit, "ETag": digests[name], "Content-Length": len(content)}
        if supports_ranges and (byte_range := request.headers["Range"]):
            first, last = map(int, byte_range.removeprefix("bytes=").split("-"))
            status, headers["Content-Length"] = 206, len(content[first : last + 1])
            content = content[: max_offset if name.endswith(".safetensors") else None][
                first : last + 1
            ]
        sent_bytes[name] += len(content) * (request.command == "GET")
        return status, headers, content

    with start_mock_server(handle_request) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(hf_home), "HF_HUB_OFFLINE": "0"}
        yield os.environ | variables, sent_bytes
