"""Health probes."""

import falcon

from tiercel.api import rpc_connection
from tiercel.api.http.request import Request
from tiercel.api.translation.response_formatter import send_json
from tiercel.rpc.common import Ack, Message


class ProbeResource:
    """Responds with 200 if the RPC `check` to the coordinator succeeds, or if `check` is None."""

    def __init__(self, check: Message | None = None) -> None:
        self._check = check

    def on_get(self, request: Request, response: falcon.Response) -> None:
        """Check the server's health."""
        if self._check is not None:
            rpc_connection.get_coordinator_connection().call_method(self._check, Ack)
        send_json(response, {"status": "ok"})

    on_head = on_get
