"""Checks a request's output against the schema keywords that its grammar does not enforce."""

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

from tiercel.errors import ApiError, quote_text
from tiercel.node.structured.grammar_builder import create_part_error
from tiercel.node.structured.output_spec import OutputSpec
from tiercel.node.structured.schema_validation import find_violation
from tiercel.rpc.common import Message
from tiercel.rpc.generation import ChoiceFinished, TextDelta, ToolCallDelta, ToolCallStart

# Maps the digest of a request's schemas to an event that is set once the validator accepts them.
_get_checked_flag = lru_cache(1024)(lambda _: threading.Event())


@dataclass
class _Choice:
    tool_name: str | None = None  # of the call in progress; None during the answer
    fragments: list[str] = field(default_factory=list)  # of that call or answer
    is_held: bool = False


class OutputValidator:
    """Forwards events, but holds back the one that ends a value to validate and all later ones.

    A client therefore sees no call or choice end before it has been validated.
    """

    def __init__(self, spec: OutputSpec, emit: Callable[[Message], None]) -> None:
        self._spec, self._emit = spec, emit
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._texts: dict[str | None, list[str]] = {key: [] for key in spec.validation_schemas}
        self._held_events: list[Message] = []

    def check_schemas(self, cancelled: threading.Event) -> None:
        """Raise ApiError if the validator cannot use a schema. This blocks."""
        sources = "\n".join(self._spec.validation_schemas.values())
        checked = _get_checked_flag(hashlib.sha256(sources.encode()).digest())
        if not checked.is_set() and (violation := self._find_violation(cancelled)):
            name, description = violation
            tool = next((tool for tool in self._spec.callable_tools if tool.name == name), None)
            raise create_part_error(self._spec, tool, ValueError(description))
        checked.set()

    def process_event(self, event: Message) -> None:
        if not isinstance(event, TextDelta | ToolCallStart | ToolCallDelta | ChoiceFinished):
            self._emit(event)
            return
        choice = self._choices[event.choice_index]
        if isinstance(event, ToolCallStart):
            self._end_value(choice, is_complete=choice.tool_name is not None)
            choice.tool_name = event.name
        elif isinstance(event, ChoiceFinished):
            self._end_value(choice, is_complete=event.reason != "length" and not event.stop_string)
        elif choice.tool_name in self._texts:
            choice.fragments.append(event.text)
        if choice.is_held:
            self._held_events.append(event)
        else:
            self._emit(event)

    def check_output(self, cancelled: threading.Event) -> None:
        """Raise ApiError if a complete value violates its schema. This blocks."""
        if self._held_events and (violation := self._find_violation(cancelled)):
            name, description = violation
            subject = "answer" if name is None else f"call of the tool {quote_text(name)}"
            raise ApiError.invalid(
                f"The model's {subject} does not match its schema: {description}.",
                self._spec.output_format.param
                if self._spec.output_format and not name
                else "tools",
                "output_validation_failed",
            )

    def release_events(self) -> None:
        for event in self._held_events:
            self._emit(event)

    def _end_value(self, choice: _Choice, *, is_complete: bool) -> None:
        if is_complete and choice.tool_name in self._texts:
            self._texts[choice.tool_name].append("".join(choice.fragments))
            choice.is_held = True
        choice.fragments.clear()

    def _find_violation(self, cancelled: threading.Event) -> tuple[str | None, str] | None:
        names = list(self._texts)
        checks = [(self._spec.validation_schemas[name], self._texts[name]) for name in names]
        try:
            violation = find_violation(checks, cancelled)
        except ValueError as error:
            raise create_part_error(self._spec, None, error) from None
        return violation and (names[violation[0]], violation[1])
