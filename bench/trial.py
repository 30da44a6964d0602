"""The endpoint that a workload calls, and the result of one run of a workload."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tiercel.client.timing import RequestTiming, time_chat_requests
from tiercel.client.transport import ANONYMOUS, Credentials, JsonObject


def _send_prefix_once(endpoint: "Endpoint", body: JsonObject, user_count: int) -> None:
    endpoint.send_chats([body], user_count=1)


@dataclass(frozen=True)
class Endpoint:
    url: str
    credentials: Credentials = ANONYMOUS
    # Caches the prompt of a request body for the given number of concurrent users.
    cache_prefix: Callable[["Endpoint", JsonObject, int], None] = _send_prefix_once
    reports_cached_tokens: bool = True
    extra_fields: JsonObject = field(default_factory=dict)  # Added to every chat request.

    def send_chats(self, bodies: list[JsonObject], user_count: int) -> list[RequestTiming]:
        bodies = [body | self.extra_fields for body in bodies]
        return time_chat_requests(self.url, bodies, user_count, self.credentials)


@dataclass
class TrialResult:
    score: float
    first_token_seconds: list[float] = field(default_factory=list)
    gap_seconds: list[float] = field(default_factory=list)  # Between events that contain text.
    unconstrained_score: float | None = None  # The score without the workload's JSON schema.
    peak_bytes: int | None = None
    external_cores: float = 0  # Used by other processes; measured only for a launched server.

    @property
    def is_disturbed(self) -> bool:
        # The threshold is low because a preempted thread stalls all others at the next barrier.
        return self.external_cores > 0.15
