"""Ollama's `keep_alive`, which sets the idle timeout of an on-demand model."""

import math
import re
from typing import Literal

from tiercel.api.coordinator_client import call_coordinator, notify_coordinator
from tiercel.api.http.request import Request
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.translation.fields import reject_parameter
from tiercel.errors import quote_text
from tiercel.rpc.common import Ack
from tiercel.rpc.control import ModelSelector, SetIdleTimeout
from tiercel.rpc.generation import InferenceRequest, TokenIds, Tokenize
from tiercel.settings import ON_DEMAND_VERSION

_MAX_SECONDS = 100 * 365 * 86400  # A longer timeout never expires.
_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"[0-9]++\.?+[0-9]*+|\.[0-9]++"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:(?:{_TERM.pattern})+|(?P<seconds>{_NUMBER}))")
_MAX_DURATION_LENGTH = 64


class KeepAliveRequest(ModelSelector, kw_only=True):
    keep_alive: float | str | None = None  # seconds, or a Go duration such as 1h30m

    def parse_idle_timeout(self) -> float | None:
        """Return `keep_alive` in seconds, or raise ApiError. A negative value is infinite."""
        value = (
            _parse_duration(self.keep_alive)
            if isinstance(self.keep_alive, str)
            else self.keep_alive
        )
        return value if value is None or 0 <= value <= _MAX_SECONDS else math.inf


def _parse_duration(text: str) -> float | None:
    if not text:
        return None
    if len(text) > _MAX_DURATION_LENGTH or not (match := _DURATION.fullmatch(text)):
        reason = f"({quote_text(text)}) must be a number of seconds, or a duration such as 10m"
        reject_parameter("keep_alive", reason)
    seconds = float(match["seconds"] or 0)
    seconds += sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(text))
    return -seconds if text.startswith("-") else seconds


def start_inference(
    request: Request,
    body: KeepAliveRequest,
    selector: ModelSelector,
    inference_request: InferenceRequest,
) -> InferenceStream:
    idle_timeout = body.parse_idle_timeout()
    stream = InferenceStream(request, selector, inference_request)
    # Before the request has its lease, a short timeout would unload the model that it needs.
    if idle_timeout is not None and stream.model.version == ON_DEMAND_VERSION:
        notify_coordinator(request, SetIdleTimeout(selector, idle_timeout))
    return stream


def load_or_unload_model(
    request: Request, body: KeepAliveRequest, selector: ModelSelector
) -> Literal["load", "unload"]:
    """Handle a request that has no input, and return its `done_reason`."""
    if body.parse_idle_timeout() == 0:
        call_coordinator(request, SetIdleTimeout(selector, 0), Ack)
        return "unload"
    start_inference(request, body, selector, Tokenize("")).collect_events(TokenIds)
    return "load"
