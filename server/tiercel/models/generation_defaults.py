"""A model's stop tokens and sampling defaults."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from tiercel.models.config import PositiveFloat
from tiercel.models.files import read_json


class GenerationDefaults(msgspec.Struct, frozen=True):
    """The values of the parameters that a request omits."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0)] | None = None
    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, msgspec.Meta(ge=0)] | None = None
    min_p: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None
    repetition_penalty: PositiveFloat | None = None
    suppress_tokens: list[int] | None = None  # such as Gemma 4's end-of-image token

    def get_stop_token_ids(self) -> list[int]:
        token_ids = self.eos_token_id
        return [] if token_ids is None else [token_ids] if isinstance(token_ids, int) else token_ids

    def get_sampling_arguments(self) -> dict[str, Any]:
        """Return keyword arguments for `Sampling`."""
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        arguments = {name: value for name in names if (value := getattr(self, name)) is not None}
        return arguments | {"temperature": 0.0} if self.do_sample is False else arguments


class _ModelFields(GenerationDefaults, frozen=True):
    text_config: GenerationDefaults | None = None  # of a multimodal checkpoint


def read_generation_defaults(directory: Path) -> GenerationDefaults:
    defaults = read_json(directory / "generation_config.json", GenerationDefaults, optional=True)
    if defaults.eos_token_id is not None:
        return defaults
    fields = read_json(directory / "config.json", _ModelFields)
    eos_token_id = fields.eos_token_id
    if eos_token_id is None and fields.text_config:
        eos_token_id = fields.text_config.eos_token_id
    return msgspec.structs.replace(defaults, eos_token_id=eos_token_id)
