"""A Realtime session: handles client events in order, and runs responses concurrently."""

import itertools
import secrets
from contextlib import closing
from typing import TYPE_CHECKING

import falcon
import gevent
import msgspec

from tiercel.api.coordinator_client import call_coordinator
from tiercel.api.files.attachments import AttachmentReader
from tiercel.api.files.source import HttpAttachmentSource
from tiercel.api.http import errors
from tiercel.api.http.request import Request, parse_input, parse_json
from tiercel.api.inference_stream import InferenceStream
from tiercel.api.openai.items import Item, merge_item_messages
from tiercel.api.openai.realtime.history import History
from tiercel.api.openai.realtime.protocol import (
    BETA_PROTOCOL,
    GA_PROTOCOL,
    ClientEvent,
    EventHeader,
    ProtocolVersion,
    ResponseOptions,
    SessionOptions,
)
from tiercel.api.openai.realtime.response import CANCELLED, RealtimeResponse
from tiercel.api.translation.fields import (
    Json,
    encode_template_variables,
    raise_missing_parameter,
    reject_parameter,
)
from tiercel.api.translation.generation_request import ReasoningOptions
from tiercel.errors import ApiError, quote_text
from tiercel.rpc import control
from tiercel.rpc.control import ModelSelector
from tiercel.rpc.generation import ChatMessage, Conversation, Generation, SamplingOptions

if TYPE_CHECKING:
    from tiercel.api.http.websocket import WebSocket

_MAX_CONCURRENT_RESPONSES = 16  # At most one of them adds to the conversation.


class RealtimeResource:
    @parse_input(ModelSelector, "query")
    def on_get(self, request: Request, response: falcon.Response, selector: ModelSelector) -> None:
        """Open a realtime session over a WebSocket."""
        # Imported here because wsproto slows the worker's start.
        from tiercel.api.http.websocket import WebSocket

        socket = WebSocket(request)
        call_coordinator(request, control.ListModels(selector), control.ModelList)
        is_beta = "realtime=v1" in request.get_header("OpenAI-Beta", default="")
        is_beta = is_beta or "openai-beta.realtime-v1" in socket.subprotocols
        session = RealtimeSession(
            request, socket, selector, BETA_PROTOCOL if is_beta else GA_PROTOCOL
        )
        socket.accept_connection(
            response, session.run, "realtime" if "realtime" in socket.subprotocols else None
        )


class RealtimeSession:
    def __init__(
        self,
        request: Request,
        socket: "WebSocket",
        selector: ModelSelector,
        protocol: ProtocolVersion,
    ) -> None:
        self._request, self._socket = request, socket
        self._selector, self._protocol = selector, protocol
        self._options = SessionOptions.create_default(selector.model)
        self._history = History(request.settings.max_body_mib)
        self._active_responses: dict[RealtimeResponse, gevent.Greenlet[..., None]] = {}
        self._response_indices, self._event_numbers = itertools.count(1), itertools.count()

    def run(self) -> None:
        self._send_events(self._make_session_event("session.created"))
        try:
            for message in self._socket.receive_messages():
                self._process_message(message)
        finally:
            for response in self._active_responses:
                response.stream.interrupt(CANCELLED)

    def _process_message(self, message: bytes) -> None:
        event_id = None
        try:
            event_id = parse_json(message, EventHeader).event_id
            self._handle_event(parse_json(message, ClientEvent))
        except Exception as exception:
            error = errors.convert_exception(exception, self._request)
            cause = errors.format_openai_error(error)["error"] | {"event_id": event_id}
            self._send_events({"type": "error", "error": cause})

    def _handle_event(self, event: ClientEvent) -> None:
        match event.type:
            case "session.update":
                self._options = (event.session or raise_missing_parameter("session")).merge_into(
                    self._options, "session"
                )
                self._send_events(self._make_session_event("session.updated"))
            case "conversation.item.create":
                self._create_item(
                    event.item or raise_missing_parameter("item"), event.previous_item_id
                )
            case "conversation.item.retrieve":
                item = self._history.get_entry(event.item_id, "item_id").item
                self._send_events({"type": "conversation.item.retrieved", "item": item})
            case "conversation.item.delete":
                self._history.delete_item(event.item_id or raise_missing_parameter("item_id"))
                self._send_events({"type": "conversation.item.deleted", "item_id": event.item_id})
            case "response.create":
                self._create_response(event.response or ResponseOptions())
            case "response.cancel":
                self._cancel_response(event.response_id)
            case event_type if "audio" in event_type or event_type == "conversation.item.truncate":
                reject_parameter(
                    "type",
                    f"is {quote_text(event_type)}, but audio is not supported",
                )
            case event_type:
                raise ApiError.invalid(
                    f"Unknown event type {quote_text(event_type)}.", "type", "invalid_value"
                )

    def _create_item(self, item: Item, previous_id: str | None) -> None:
        self._history.check_capacity()
        item.id = item.id or f"item_{secrets.token_hex(12)}"
        if item.id in self._history:
            raise ApiError.invalid(f"An item already has the id {quote_text(item.id)}.", "item.id")
        item.type, item.object, item.status = item.type or "message", "realtime.item", "completed"
        message = item.to_message(AttachmentReader(HttpAttachmentSource(self._request)), "item")
        # An image is decoded for a later event, so its errors identify the item to delete.
        self._history.put_item(item, message.relocate_images(f"item {item.id[:64]}"), previous_id)
        item_fields = {"item": item, "previous_item_id": self._history.get_previous_id(item.id)}
        event_types = filter(
            None, [self._protocol.item_added_event, self._protocol.item_done_event]
        )
        self._send_events(*({"type": event_type} | item_fields for event_type in event_types))

    def _create_response(self, overrides: ResponseOptions) -> None:
        options, history = overrides.merge_into(self._options, "response"), None
        if overrides.conversation != "none":
            history = self._history
            history.check_capacity()
            if any(response.history for response in self._active_responses):
                reason = "The conversation already has a response in progress."
                raise ApiError.invalid(reason, None, "conversation_already_has_active_response")
        if len(self._active_responses) >= _MAX_CONCURRENT_RESPONSES:
            raise ApiError.invalid(
                f"At most {_MAX_CONCURRENT_RESPONSES} responses may run at once."
            )
        messages = merge_item_messages(
            options.instructions or None, self._get_input_messages(overrides.input)
        )
        reasoning = options.reasoning or ReasoningOptions()
        budget = None if reasoning.max_tokens == -1 else reasoning.max_tokens
        max_tokens, temperature = options.max_output_tokens, options.temperature
        generation = Generation(
            source=Conversation(
                messages or [ChatMessage("user", "")],
                options.to_tool_options(),
                encode_template_variables(None, "none" if budget == 0 else reasoning.effort),
            ),
            sampling=SamplingOptions(temperature if isinstance(temperature, float) else None),
            max_tokens=max_tokens if isinstance(max_tokens, int) else None,
            max_reasoning_tokens=budget,
            defers_images=True,  # The session reads no event or ping until the node accepts.
        )
        stream = InferenceStream(
            self._request,
            self._selector,
            generation,
            response_index=next(self._response_indices),
            watch_client=self._socket.read_ahead,
        )
        details = {
            "conversation_id": history and f"conv_{self._request.id}",
            "metadata": overrides.metadata,
            "max_output_tokens": max_tokens or "inf",
            self._protocol.modalities_field: ["text"],
        }
        response = RealtimeResponse(stream, self._protocol, history, details)
        self._socket.active_response_count += 1
        self._send_events(response.make_created_event())
        self._active_responses[response] = gevent.spawn(self._forward_events, response)

    def _get_input_messages(self, items: list[Item] | None) -> list[ChatMessage]:
        if items is None:
            return self._history.get_messages()
        attachments = AttachmentReader(HttpAttachmentSource(self._request))
        references = [item.id for item in items if item.type == "item_reference"]
        # Otherwise a short event could expand to a very large prompt.
        if len(set(references)) < len(references):
            raise ApiError.invalid(
                "'response.input' references an item more than once.", "response.input"
            )
        return [
            self._history.get_entry(item.id, f"response.input[{index}].id").message
            if item.type == "item_reference"
            else item.to_message(attachments, f"response.input[{index}]")
            for index, item in enumerate(items)
        ]

    def _forward_events(self, response: RealtimeResponse) -> None:
        try:
            with closing(response.stream):
                for batch in response.stream.iter_batches():
                    events = [
                        translated
                        for event in batch
                        for translated in response.translate_event(event)
                    ]
                    if events and events[-1]["type"] == "response.done":
                        # The client may create the next response as soon as it receives this event.
                        del self._active_responses[response]
                    self._send_events(*events)
        finally:
            self._active_responses.pop(response, None)
            self._socket.active_response_count -= 1

    def _cancel_response(self, response_id: str | None) -> None:
        for response, greenlet in self._active_responses.items():
            if response.id == response_id or (response.history and not response_id):
                response.stream.interrupt(CANCELLED)
                greenlet.join()
                return
        reason = "No such response is in progress."
        raise ApiError.invalid(reason, "response_id", "response_cancel_not_active")

    def _make_session_event(self, event_type: str) -> Json:
        header = {
            "type": "realtime",
            "object": "realtime.session",
            "id": f"sess_{self._request.id}",
        }
        return {"type": event_type, "session": header | self._options.to_json(self._protocol)}

    def _send_events(self, *events: Json) -> None:
        numbered = (event | {"event_id": f"event_{next(self._event_numbers)}"} for event in events)
        self._socket.send_messages([msgspec.json.encode(event).decode() for event in numbered])
