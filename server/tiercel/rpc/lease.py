"""Signed leases, with which a node authorizes a request without calling the coordinator.

The coordinator creates a signing key for each connection to a node, and the node discards the key
when that connection closes. A lease is therefore valid on one node only, and not after either
process restarts. The API worker that carries the lease never sees the key.
"""

import hmac
import secrets

import msgspec

from tiercel.errors import ApiError
from tiercel.rpc.nodes import NODE_LOST

# A key's batches run as the tenant with this offset. It has its own share of a node's queues, and
# the engine schedules it in the background (kFirstBackgroundTenant).
FIRST_BACKGROUND_TENANT = 2**31
_SIGNATURE_BYTES = 32


class LeaseInfo(msgspec.Struct, array_like=True, gc=False):
    id: str
    request_id: str
    deployment_id: str
    adapter: str
    tenant: int
    audit_content: bool  # store the prompt and the reply in the audit record
    expires_at: float  # on the node's monotonic clock, so machines' clocks need not agree


_encoder, _decoder = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(LeaseInfo)


def generate_signing_key() -> bytes:
    return secrets.token_bytes(32)


def sign_lease(lease: LeaseInfo, signing_key: bytes) -> bytes:
    """Return the HMAC-SHA256 of the encoded `lease`, followed by that encoding."""
    payload = _encoder.encode(lease)
    return hmac.digest(signing_key, payload, "sha256") + payload


def verify_lease(signed_lease: bytes, signing_key: bytes) -> LeaseInfo:
    """Return the lease, or raise ApiError if its signature is wrong. Expiry is not checked."""
    signature, payload = signed_lease[:_SIGNATURE_BYTES], signed_lease[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(signature, hmac.digest(signing_key, payload, "sha256")):
        raise make_lease_error("was not signed for the current coordinator connection")
    return _decoder.decode(payload)


def make_lease_error(reason: str) -> ApiError:
    """Return an error that makes the API worker retry with a new lease."""
    return ApiError.unavailable(f"the request's lease {reason}", NODE_LOST)
