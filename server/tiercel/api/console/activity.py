"""GET /console/activity: the console's chart data, models and CA certificate."""

import falcon
import msgspec

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.http.request import Request
from tiercel.api.openai.models import format_model
from tiercel.api.translation.response_formatter import send_json
from tiercel.rpc import control
from tiercel.settings import Settings, get_run_path


class ActivityResource:
    def on_get(self, request: Request, response: falcon.Response) -> None:
        activity = call_coordinator(request, control.ReadActivity(), control.Activity)
        fields = msgspec.structs.asdict(activity)
        if activity.models is not None:
            fields["models"] = [format_model(request, model) for model in activity.models]
        send_json(response, fields | {"ca_certificate": _read_ca_certificate(request.settings)})
        response.cache_control = ["no-store"]


def _read_ca_certificate(settings: Settings) -> str | None:
    """Return the CA's public certificate in PEM, if that CA issues the server's certificate."""
    if not settings.uses_tls or settings.tls_cert:
        return None
    return get_run_path("https-ca.pem").read_text()
