"""The `tiercel` command. `parser` lists the subcommands and the modules that implement them."""

import os
import sys

from tiercel.cli.parser import run_command
from tiercel.errors import StartError


def main() -> None:
    try:
        run_command(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # The reader of stdout has exited, as in `tiercel audit | head`.
        # Redirect stdout, or the flush at interpreter exit would report the error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except StartError as error:
        sys.exit(f"tiercel: {error}")
    except Exception as error:
        from sqlalchemy.exc import DBAPIError

        from tiercel.store.database import format_database_error

        if isinstance(error, DBAPIError):
            sys.exit(f"tiercel: the database failed: {format_database_error(error)}")
        raise
