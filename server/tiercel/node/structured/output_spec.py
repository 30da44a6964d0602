"""The structure of one request's output, from which its grammar and its parser are both built."""

import enum
from dataclasses import dataclass, field

from tiercel.node.structured.model_formats import HERMES, ModelFormat
from tiercel.node.structured.schema_lowering import Fidelity
from tiercel.node.structured.tagged_values import TaggedValue
from tiercel.rpc.generation import OutputFormat, Tool, ToolOptions


class ReasoningState(enum.Enum):
    """The state of the reasoning block at the end of the prompt."""

    CLOSED = enum.auto()  # the output has no reasoning
    MAY_OPEN = enum.auto()  # the model may start its output with the opening tag
    OPEN = enum.auto()  # the prompt ends inside the tags


@dataclass(frozen=True)
class OutputSpec:
    output_format: OutputFormat | None = None
    tools: ToolOptions | None = None
    model_format: ModelFormat = HERMES
    reasoning_state: ReasoningState = ReasoningState.CLOSED
    suppressed_tokens: tuple[int, ...] = ()  # ids that must not be sampled
    # The next two are keyed by a tool's name, or None for the output format. The first has the
    # schemas that did not compile in full, and the second those whose output must be validated.
    fidelities: dict[str | None, Fidelity] = field(default_factory=dict, compare=False)
    validation_schemas: dict[str | None, str] = field(default_factory=dict, compare=False)
    # For TaggedSyntax, the arguments of each tool by name. `build_definitions` fills it in, so
    # that the parser does not analyze schemas on the event loop.
    tagged_values: dict[str, dict[str | None, TaggedValue]] = field(
        default_factory=dict, compare=False
    )

    @property
    def allows_tool_calls(self) -> bool:
        return bool(self.tools and self.tools.allowed_names)

    @property
    def call_separators(self) -> tuple[str, ...]:
        """The markers that may start a further call."""
        return self.model_format.call_separators if self.tools and self.tools.parallel else ()

    @property
    def callable_tools(self) -> list[Tool]:
        if not self.tools:
            return []
        return [tool for tool in self.tools.definitions if tool.name in self.tools.allowed_names]

    @property
    def allows_reasoning(self) -> bool:
        return self.reasoning_state is not ReasoningState.CLOSED

    @property
    def needs_parser(self) -> bool:
        return self.allows_tool_calls or self.allows_reasoning or bool(self.model_format.channels)

    @property
    def needs_grammar(self) -> bool:
        return bool(self.output_format or self.tools)

    @property
    def is_anchored(self) -> bool:
        """Whether calls must start the answer, as when formatted output could contain a trigger."""
        return self.model_format.is_anchored or self.output_format is not None

    @property
    def triggers(self) -> tuple[str, ...]:
        """The format's triggers, except any with which a JSON answer could start."""
        triggers = self.model_format.triggers
        return tuple(text for text in triggers if not (self.output_format and text[0] == "{"))

    @property
    def openings(self) -> tuple[str, ...]:
        return tuple(text for text in self.model_format.openings if text.startswith(self.triggers))
