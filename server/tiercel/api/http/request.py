"""The request class, which reads and validates bodies within size and time limits."""

import io
import math
import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, wraps
from types import SimpleNamespace
from typing import Any, ClassVar, Concatenate, Literal, TypeVar

import falcon
import gevent
import msgspec
from falcon.media import MultipartFormHandler
from gunicorn.http.errors import ParseException

from tiercel.api.admission_client import AdmissionClient
from tiercel.api.http.body_memory_limiter import EXEMPT_BYTES, BodyMemoryLimiter
from tiercel.api.http.credentials import read_credential
from tiercel.api.http.errors import convert_validation_error
from tiercel.api.http.json_size import check_json_size
from tiercel.api.http.proxies import get_client_address
from tiercel.api.http.upload import Upload, make_size_error
from tiercel.errors import ApiError
from tiercel.rpc.control import BeginRequest, Credential
from tiercel.settings import MIB, Settings, parse_trusted_proxies

Body = TypeVar("Body")

_BODY_TIMEOUT_SECONDS = 120
_BYTES_PER_TIMEOUT = 64 * MIB  # A larger Content-Length gets a multiple of that timeout.
_FORM_OVERHEAD_BYTES = 2**16  # allowed in a multipart body in addition to the file
_UNPAIRED_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB][0-9a-fA-F]{2}(?!\\u[dD][c-fC-F])"
    rb"|(?<!\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD])[c-fC-F][0-9a-fA-F]{2})"
)


class Request(falcon.Request):
    settings: ClassVar[Settings]
    route_template = ""  # for example /v1/files/{file_id}
    admission: AdmissionClient | None = None  # None on a public route

    @cached_property
    def credential(self) -> Credential:
        return read_credential(self, self.settings)

    @property
    def client_address(self) -> str:
        peer, trusted = self.env.get("REMOTE_ADDR", ""), self.settings.trusted_proxies
        forwarded_for = self.get_header("X-Forwarded-For", default="")
        return get_client_address(peer, forwarded_for, parse_trusted_proxies(trusted))

    @cached_property
    def id(self) -> str:
        return secrets.token_hex(12)

    @cached_property
    def memory_limiter(self) -> BodyMemoryLimiter:
        return BodyMemoryLimiter(self.settings)

    @cached_property
    def resources(self) -> ExitStack:
        """The temporary files of a form, which are closed when its responder returns."""
        return ExitStack()

    @property
    def socket_descriptor(self) -> int:
        return int(self.env["gunicorn.socket"].fileno())

    def begin_admission(
        self, request_id: str, *, needs_node: bool, is_pipelined: bool = False
    ) -> AdmissionClient:
        """Ask the coordinator to admit this request as `request_id`, or raise ApiError.

        If `is_pipelined`, return immediately. A rejection is then raised by `acquire_lease`.
        """
        request_line = f"{self.method} {self.path[:300]}"
        message = BeginRequest(
            request_id,
            self.credential,
            self.client_address,
            request_line,
            self.route_template,
            needs_node,
        )
        admission = AdmissionClient(message)
        if not is_pipelined:
            admission.wait_until_admitted()
        return admission

    @contextmanager
    def open_body(
        self, max_bytes: int, size_error: ApiError, max_memory_bytes: int
    ) -> Iterator[Callable[[int], bytes]]:
        """Yield a function that reads the body. The caller keeps up to `max_memory_bytes` of it."""
        expected_bytes, read_bytes = self.content_length or 0, 0
        if expected_bytes > max_bytes:
            raise size_error

        def read_data(size: int) -> bytes:
            nonlocal read_bytes
            data: bytes = self.stream.read(size)  # `bounded_stream` would skip a chunked body.
            if not data and read_bytes < expected_bytes:
                raise ApiError.invalid("The request body is shorter than its Content-Length.")
            if read_bytes + len(data) > max_bytes:
                raise size_error
            self.memory_limiter.reserve_bytes(max(0, min(len(data), max_memory_bytes - read_bytes)))
            read_bytes += len(data)
            return data

        seconds = _BODY_TIMEOUT_SECONDS * max(1, math.ceil(expected_bytes / _BYTES_PER_TIMEOUT))
        timeout_error = ApiError(408, f"The request body was not received within {seconds} s.")
        try:
            with gevent.Timeout(seconds, timeout_error):
                yield read_data
        except (OSError, ParseException) as error:
            raise ApiError.invalid(f"The request body cannot be read: {error}") from None

    def read_body(self, max_bytes: int, size_error: ApiError) -> bytes:
        body = io.BytesIO()
        with self.open_body(max_bytes, size_error, max_bytes) as read_data:
            while body.write(read_data(EXEMPT_BYTES)):
                pass
        return body.getvalue()

    def read_json(self, input_type: type[Body]) -> Body:
        max_mib = self.settings.max_body_mib
        message = f"The request body exceeds the limit of {max_mib} MiB."
        body = self.read_body(max_mib * MIB, ApiError(413, message, "request_too_large"))
        parsed = parse_json(body.removeprefix(b"\xef\xbb\xbf"), input_type)
        # Without chunked encoding, a client cannot tell a truncated stream from a complete one.
        if getattr(parsed, "stream", None) and self.env["SERVER_PROTOCOL"] == "HTTP/1.0":
            raise ApiError.invalid(
                "Streaming requires HTTP/1.1, but the request uses HTTP/1.0. "
                "Behind nginx, set `proxy_http_version 1.1;`.",
                "stream",
                "http_version_not_supported",
            )
        return parsed

    def read_query(self, input_type: type[Body]) -> Body:
        return _convert_fields(self.params, input_type)

    def read_form(self, input_type: type[Body]) -> Body:
        """The file may have the size limit of a batch's input. The caller checks its own limit."""
        max_mib = max(self.settings.max_file_mib, self.settings.max_batch_mib)
        max_bytes = max_mib * MIB + _FORM_OVERHEAD_BYTES
        media_type = self.content_type or ""
        if not media_type.lower().startswith(falcon.MEDIA_MULTIPART):
            raise ApiError.invalid(f"Content-Type must be {falcon.MEDIA_MULTIPART}.")
        fields: dict[str | None, str | Upload] = {}
        max_memory_bytes = self.settings.max_file_mib * MIB
        with self.open_body(max_bytes, make_size_error(self.settings), max_memory_bytes) as read:
            body: Any = SimpleNamespace(read=read)
            try:
                for part in MultipartFormHandler().deserialize(body, media_type, max_bytes + 1):
                    if part.filename is None:
                        fields[part.name] = part.text or ""
                    else:
                        part.filename.encode()  # The charset of `filename*` can yield surrogates.
                        fields[part.name] = Upload(part, self.resources)
            except UnicodeError:
                message = "A file name or another header in the form is not valid UTF-8."
                raise ApiError.invalid(message, "file") from None
        return _convert_fields(fields, input_type)


_Responder = Callable[Concatenate[Any, Request, falcon.Response, Body, ...], None]


def parse_input(
    input_type: type[Body], location: Literal["json", "query", "form"] = "json"
) -> Callable[[_Responder[Body]], Callable[..., None]]:
    """Return a decorator that passes a responder its input, validated as `input_type`.

    The decorator also records `input_type` and `location` for /openapi.json.
    """
    read_method_name = f"read_{location}"

    def decorate_responder(responder: Callable[..., None]) -> Callable[..., None]:
        @wraps(responder)
        def call_responder(
            resource: object, request: Request, response: falcon.Response, **path_fields: str
        ) -> None:
            try:
                body = getattr(request, read_method_name)(input_type)
                responder(resource, request, response, body, **path_fields)
            finally:
                request.memory_limiter.release_bytes()
                if location == "form":
                    request.resources.close()

        vars(call_responder).update(input_type=input_type, input_location=location)
        return call_responder

    return decorate_responder


def _convert_fields(fields: Mapping[Any, object], input_type: type[Body]) -> Body:
    try:
        return msgspec.convert(fields, input_type, strict=False)
    except msgspec.ValidationError as error:
        raise convert_validation_error(error) from None


def parse_json(data: bytes | str, input_type: type[Body]) -> Body:
    data = data.encode() if isinstance(data, str) else data
    check_json_size(data)
    try:
        return _decode_json(data, input_type)
    except msgspec.ValidationError as error:
        raise convert_validation_error(error) from None
    except UnicodeError:
        raise ApiError.invalid("The request is not valid UTF-8.") from None
    except msgspec.DecodeError as error:
        raise ApiError.invalid(f"The request is not valid JSON: {error}.") from None


def _decode_json(data: bytes, input_type: type[Body]) -> Body:
    """Decode an unpaired surrogate as U+FFFD. JavaScript makes one when it truncates a string."""
    try:
        return msgspec.json.decode(data, type=input_type)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        # Afterwards, every backslash starts an escape sequence.
        data = data.replace(rb"\\", rb"\u005c")
        return msgspec.json.decode(
            _UNPAIRED_SURROGATE.sub("\ufffd".encode(), data), type=input_type
        )
