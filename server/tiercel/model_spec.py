"""A model to serve, as the command line or the configuration file describes it."""

import os
import re
from collections.abc import Mapping
from typing import Self

import msgspec

from tiercel.errors import StartError, quote_text

# The fields of Settings that a model may override. Deployments store these names.
MODEL_SETTINGS = (
    "context",
    "kv_mib",
    "state_mib",
    "step_tokens",
    "max_running",
    "max_queue",
    "speculation",
    "mtp",
    "draft_tokens",
    "vision",
    "image_cache_mib",
)
_LABEL_PATTERN = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


def validate_label(text: str, description: str) -> str:
    if not _LABEL_PATTERN.fullmatch(text):
        raise StartError(
            f"{quote_text(text)} is not valid as {description}: "
            "use up to 64 letters, digits, _ . or -"
        )
    return text


class ModelSpec(msgspec.Struct):
    name: str  # the `model` of a request
    source: str  # a Hub id or a path
    adapters: dict[str, str] = {}  # sources by name
    merged: bool = False
    draft: str = ""  # the source of its draft model
    precision: str = ""  # "" is the server's
    settings: dict[str, int | bool] = {}  # its own values for MODEL_SETTINGS
    preload: bool = False  # loads at startup even with --on-demand

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse MODEL or NAME=MODEL. An existing path is a MODEL even if it contains "="."""
        name, equals, source = text.partition("=")
        if not equals or os.path.lexists(text):
            return cls(text, text)
        if not name or not source:
            raise StartError(f"{quote_text(text)} should be MODEL or NAME=MODEL")
        return cls(name, source)

    def apply_table(self, tables: Mapping[str, "ModelSpec"]) -> Self:
        """Return a copy that takes what it lacks from the table for its name, or else its source.

        `tables` are the models of the configuration file, by name.
        """
        if not (table := tables.get(self.name) or tables.get(self.source)):
            return self
        return msgspec.structs.replace(
            self,
            source=tables.get(self.source, self).source,
            adapters=self.adapters or table.adapters,
            merged=self.merged if self.adapters else table.merged,
            draft=self.draft or table.draft,
            precision=self.precision or table.precision,
            settings=table.settings | self.settings,
        )


def add_adapters(specs: list[ModelSpec], adapters: list[str], merged_adapters: list[str]) -> None:
    """Add adapters to `specs`. Each is NAME@MODEL=PATH, or NAME=PATH for the first model."""
    arguments = [(text, False) for text in adapters] + [(text, True) for text in merged_adapters]
    for text, is_merged in arguments:
        label, _, source = text.partition("=")
        name, _, model = label.partition("@")
        spec = next((spec for spec in specs if model in ("", spec.name)), None)
        if not source or spec is None:
            raise StartError(
                f"{quote_text(text)} should be NAME=PATH, or NAME@MODEL=PATH with a served model"
            )
        if spec.adapters and (is_merged or spec.merged):
            raise StartError(
                f"model {spec.name} cannot have both a merged adapter and another adapter"
            )
        if validate_label(name, "an adapter name") in spec.adapters:
            raise StartError(f"two adapters of {spec.name} are named {quote_text(name)}")
        spec.adapters[name], spec.merged = source, is_merged


def add_drafts(specs: list[ModelSpec], drafts: list[str]) -> None:
    """Add draft models to `specs`. Each is NAME=DRAFT, or DRAFT for the first model."""
    for text in drafts:
        draft = ModelSpec.parse(text)
        spec = next((spec for spec in specs if draft.name in (text, spec.name)), None)
        if spec is None:
            raise StartError(
                f"--draft {quote_text(text)} should be DRAFT or NAME=DRAFT, with a served model"
            )
        if spec.draft:
            raise StartError(f"model {spec.name} cannot have two draft models; use NAME=DRAFT")
        spec.draft = draft.source
