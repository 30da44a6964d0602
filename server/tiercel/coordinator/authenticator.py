"""Authentication and authorization of API keys."""

import hmac

from tiercel.errors import ApiError
from tiercel.rpc.control import Credential
from tiercel.settings import API_KEY_VARIABLE
from tiercel.store.keys import PREFIX_LENGTH, ApiKey, hash_token

# The identity of loopback clients while the server has no API key.
ANONYMOUS_KEY = ApiKey(id=0, name="", role="any")
# Has the id of ANONYMOUS_KEY, so that it owns the files that anonymous clients stored.
_SERVER_KEY = ApiKey(id=0, name=API_KEY_VARIABLE, role="any")
_CHALLENGE_HEADERS = {"WWW-Authenticate": "Bearer"}


class Authenticator:
    def __init__(self, keys: list[ApiKey], server_key: str = "") -> None:
        """`server_key` is the value of TIERCEL_API_KEY."""
        self._server_digest = server_key and hash_token(server_key)
        self._keys_by_prefix = {key.prefix: key for key in keys}
        self.requires_key = bool(keys or server_key)
        self._keys_by_id = {key.id: key for key in keys}
        if server_key or not keys:
            self._keys_by_id[0] = _SERVER_KEY if server_key else ANONYMOUS_KEY

    def find_key(self, key_id: int) -> ApiKey | None:
        """Return None if no client of this server can have `key_id`."""
        return self._keys_by_id.get(key_id)

    def require_key(self, key_id: int) -> ApiKey:
        if key := self.find_key(key_id):
            return key
        raise _make_unauthorized_error("The API key is not valid.", "invalid_api_key")

    def identify_key(self, credential: Credential) -> ApiKey:
        """Return the key for `credential`, or raise ApiError.

        The key may be expired or revoked; `authorize_key` checks that.
        """
        if credential.batch_key_id is not None:
            return self.require_key(credential.batch_key_id)
        if not self.requires_key and credential.is_loopback:
            if credential.cross_origin_reason:
                raise ApiError(403, credential.cross_origin_reason)
            return ANONYMOUS_KEY
        if not credential.token:
            raise _make_unauthorized_error(
                "An API key is required, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'. "
                "The operator issues one with `tiercel keys create`.",
                "missing_api_key",
            )
        key = self._keys_by_prefix.get(credential.token[:PREFIX_LENGTH])
        digest = hash_token(credential.token)
        # A stored key takes precedence, so that its limits and its revocation apply.
        if key and hmac.compare_digest(digest, key.digest):
            return key
        if hmac.compare_digest(digest, self._server_digest):
            return _SERVER_KEY
        raise _make_unauthorized_error("The API key is not valid.", "invalid_api_key")


def authorize_key(key: ApiKey, *, for_metrics: bool) -> ApiKey:
    """Return `key`, or raise ApiError if it is inactive or has the wrong role."""
    if key.state != "active":
        raise _make_unauthorized_error(f"The API key is {key.state}.", "invalid_api_key")
    if key.role not in ("any", "metrics" if for_metrics else "application"):
        flag_usage = "with" if for_metrics else "without"
        message = f"This route requires a key from `tiercel keys create` {flag_usage} --metrics."
        raise ApiError(403, message, "forbidden")
    return key


def _make_unauthorized_error(message: str, code: str) -> ApiError:
    return ApiError(401, message, code, headers=_CHALLENGE_HEADERS)
