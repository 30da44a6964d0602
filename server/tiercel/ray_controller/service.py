"""The Ray controller's main loop, which reconciles actors and reports them to the coordinator."""

import asyncio
import logging
import os
from contextlib import suppress
from functools import partial
from typing import Any

import sqlalchemy as sa

from tiercel.errors import StartError, get_first_line
from tiercel.process.role import SupervisorChannel
from tiercel.ray_controller.actor_reconciler import POLL_INTERVAL_SECONDS, ActorReconciler
from tiercel.rpc.common import Ack
from tiercel.rpc.nodes import UpdatePlacements
from tiercel.rpc.protocol import RpcProtocol
from tiercel.settings import Settings, get_socket_path
from tiercel.store.database import format_database_error

_log = logging.getLogger(__name__)


async def serve(settings: Settings, supervisor: SupervisorChannel) -> None:
    os.environ.setdefault("RAY_AUTH_MODE", "token")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise StartError(
            "--ray-address needs the cluster extra: pip install '.[cluster]'"
        ) from None
    reconciler = ActorReconciler(settings, ray)
    supervisor.before_exit = reconciler.close
    log_options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    try:
        await asyncio.to_thread(
            ray.init, settings.ray_address, namespace=reconciler.namespace, **log_options
        )
    except Exception as error:  # Ray raises many exception types.
        cause = get_first_line(error)
        raise StartError(f"cannot join Ray at {settings.ray_address}: {cause}") from None
    supervisor.report_ready()

    loop, connection = asyncio.get_running_loop(), None
    while True:
        try:
            reconciler.reconcile_actors()
        except sa.exc.SQLAlchemyError as error:
            _log.warning("The database cannot be reached: %s", format_database_error(error))
        await asyncio.sleep(POLL_INTERVAL_SECONDS)
        with suppress(OSError):
            if connection is None or connection.closed.done():
                create_protocol = partial(RpcProtocol, is_client=True)
                _, connection = await loop.create_unix_connection(
                    create_protocol, get_socket_path("coordinator")
                )
            await connection.call_method(
                UpdatePlacements(list(reconciler.placements.values())), Ack
            )
