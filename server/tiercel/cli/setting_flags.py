"""A flag for each setting, stored under its environment variable. `Settings` validates it."""

import os
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Container, Iterator
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from tiercel.errors import StartError, quote_text
from tiercel.settings import SETTING_FIELDS, Settings, get_flag_name, get_variable_name

_REPEATABLE_FIELDS = ("adapter", "merge_adapter", "draft")


def add_setting_flags(parser: ArgumentParser, field_names: Container[str] = SETTING_FIELDS) -> None:
    parser.epilog = (
        "Each flag is also the environment variable TIERCEL_<FLAG> and a key of the --config\n"
        "file. A flag overrides its variable, which overrides the file."
    )
    for flag, options in describe_setting_flags(field_names, show_defaults=True):
        parser.add_argument(flag, **options)


def describe_setting_flags(
    field_names: Container[str], *, show_defaults: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each flag with its options for `add_argument`."""
    for field in msgspec.structs.fields(Settings):
        if get_origin(field.type) is not Annotated or field.name not in field_names:
            continue
        value_type, meta = get_args(field.type)
        options: dict[str, Any] = {
            "dest": get_variable_name(field.name),
            "help": meta.description,
        }
        if show_defaults and field.default:
            options["help"] += f" Default: {field.default}."
        if value_type in (bool, bool | None):
            options["action"] = BooleanOptionalAction
        else:
            choices = (
                "|".join(map(str, get_args(value_type)))
                if get_origin(value_type) is Literal
                else ""
            )
            options["action"] = "append" if field.name in _REPEATABLE_FIELDS else "store"
            options["metavar"] = choices or ("TEXT" if value_type is str else "N")
        yield get_flag_name(field.name), options


def export_settings(args: Namespace) -> None:
    """Copy the flags to the environment, from which every role reads its settings."""
    for variable in map(get_variable_name, SETTING_FIELDS):
        value = getattr(args, variable, None)
        if value in (None, []):
            continue
        if isinstance(value, list):
            for item in value:
                if "," in item:
                    raise StartError(
                        f"{quote_text(item)} cannot contain a comma; separate models by spaces"
                    )
            value = ",".join(value)
        os.environ[variable] = str(value)
