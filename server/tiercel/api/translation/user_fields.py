"""The fields in which a request names its end user, for the audit log."""

from typing import Any

from tiercel.rpc.control import ModelSelector

_MAX_USER_LENGTH = 512


def to_user_text(value: object) -> str | None:
    """Return a string or an integer as truncated text, and None for any other JSON value."""
    return str(value)[:_MAX_USER_LENGTH] or None if type(value) in (str, int) else None


class UserFields(ModelSelector, kw_only=True):
    # These do not affect the response, so no value is a reason to reject the request.
    user: Any = None
    safety_identifier: Any = None

    def get_user(self) -> str | None:
        return to_user_text(self.user) or to_user_text(self.safety_identifier)
