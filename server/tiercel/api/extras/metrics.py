"""GET /metrics."""

import falcon

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.http.request import Request
from tiercel.rpc import control


class MetricsResource:
    def on_get(self, request: Request, response: falcon.Response) -> None:
        """Read the metrics, in Prometheus's format."""
        response.data = call_coordinator(request, control.ReadMetrics(), control.MetricsText).text
        response.content_type = "text/plain; version=0.0.4; charset=utf-8"
