"""Database access for the operator commands, which therefore need no running server."""

import atexit

from tiercel.settings import Settings
from tiercel.store.database import Database


def open_database() -> Database:
    """Open the database that the environment names. It is closed at exit."""
    database = Database(Settings.from_environment())
    atexit.register(database.close)
    return database
