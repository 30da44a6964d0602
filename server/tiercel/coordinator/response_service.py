"""Handles RPC calls on stored responses."""

import logging

from sqlalchemy.exc import DBAPIError

from tiercel.errors import ApiError
from tiercel.rpc import responses
from tiercel.rpc.common import Ack, Message
from tiercel.store.database import format_database_error
from tiercel.store.responses import ResponseStore

_log = logging.getLogger(__name__)


def handle_response_call(store: ResponseStore, call: responses.ResponseCall) -> Message:
    try:
        match call:
            case responses.ReadResponse():
                return responses.ResponseData(store.read_chunk(call))
            case responses.WriteResponse():
                store.write_chunks(call)
            case responses.DeleteResponse(response_id):
                store.delete_response(response_id)
    except DBAPIError as error:
        _log.error("Cannot store or read a response: %s", format_database_error(error))
        message = "The server cannot access its stored responses; see the server log."
        raise ApiError.unavailable(message) from None
    return Ack()
