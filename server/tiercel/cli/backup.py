"""`tiercel backup` and `tiercel restore`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from tiercel.settings import Settings
from tiercel.store.backup import create_backup, restore_backup


def configure_backup(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="The backup file to create.")
    parser.set_defaults(handler=_back_up_database)


def _back_up_database(args: Namespace) -> None:
    source = create_backup(Settings.from_environment(), args.file)
    print(f"Backed up {source} to {args.file}. Keep it private: it contains the CA's private key.")


def configure_restore(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="A file from `tiercel backup`.")
    parser.set_defaults(handler=_restore_database)


def _restore_database(args: Namespace) -> None:
    result = restore_backup(Settings.from_environment(), args.file)
    print(f"Restored {result.path} from {args.file}.")
    if result.previous_path:
        print(f"The previous database is {result.previous_path}.")
    if not result.key_count:
        print("The backup has no keys, so requests on loopback need none.")
    elif not result.kept_revocations:
        print("Keys revoked since the backup are active again; see `tiercel keys list`.")
