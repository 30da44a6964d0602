"""Runs one line of a batch through its endpoint's resource, as if a client had sent it."""

import io

import falcon
import msgspec

from tiercel.api.batches.input_file import InputLine
from tiercel.api.endpoints import ENDPOINTS
from tiercel.api.http.errors import convert_exception
from tiercel.api.http.request import Body, Request, parse_json
from tiercel.api.translation.fields import reject_parameter
from tiercel.errors import ApiError
from tiercel.rpc.batches import BatchClaim
from tiercel.rpc.control import Credential


class LineRequest(Request):
    def __init__(self, claim: BatchClaim, line: InputLine, client_socket: object) -> None:
        """The request is cancelled when the peer of `client_socket` closes."""
        environment = {"REQUEST_METHOD": "POST", "PATH_INFO": line.url}
        streams = {"wsgi.input": io.BytesIO(), "wsgi.errors": io.StringIO()}
        super().__init__(environment | streams | {"gunicorn.socket": client_socket})
        self._batch_id, self._body, self.route_template = claim.batch.id, line.body, line.url
        # The token only names the tenant in this worker's queues.
        self.credential = Credential(f"batches-{claim.key_id}", False, "", claim.key_id)

    @property
    def client_address(self) -> str:
        return self._batch_id

    def read_json(self, input_type: type[Body]) -> Body:
        body = parse_json(self._body, input_type)
        if getattr(body, "stream", None):
            reject_parameter("stream", "cannot be true in a batch")
        return body

    def execute_request(self) -> msgspec.Raw | ApiError:
        """Return the JSON of the response, or the error."""
        response = falcon.Response()
        try:
            self.admission = self.begin_admission(self.id, needs_node=True)
            ENDPOINTS[self.path].resource.on_post(self, response)
        except Exception as exception:
            error = convert_exception(exception, self)
            if self.admission:
                self.admission.end_request(error.status, error.code, error.message)
            return error.with_traceback(None)
        assert response.data
        return msgspec.Raw(response.data)
