"""User-facing exceptions, and helpers that format their messages."""

from typing import Self


class StartError(Exception):
    """Startup or a CLI command failed. The message is one line that says what to change."""


class ApiError(Exception):
    """A request failed. `param` names the request field at fault, if there is one."""

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param = status, message, code, param
        self.headers = headers

    @classmethod
    def invalid(cls, message: str, param: str | None = None, code: str | None = None) -> Self:
        return cls(400, message, code, param)

    @classmethod
    def unavailable(cls, message: str, code: str = "service_unavailable") -> Self:
        return cls(503, message, code)

    @classmethod
    def internal(cls) -> Self:
        """Return a 500 error for a server bug. The caller logs the details."""
        return cls(500, "The server failed on this request; its log has the details.")


def quote_text(text: str, max_length: int = 100) -> str:
    """Quote untrusted `text` on one line, truncated to `max_length` characters."""
    return repr(text if len(text) <= max_length else text[:max_length] + "...")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`."""
    return str(error).strip().partition("\n")[0]


def format_size(size_bytes: float) -> str:
    return (
        f"{size_bytes / 2**30:.1f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:.0f} MiB"
    )
