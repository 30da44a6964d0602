"""RPC messages between API workers and nodes: one inference request, one stream of events.

The stream is Accepted, then the output events, then Usage. A Failure can replace any of them and
ends the stream. Each choice's events arrive in order and end with ChoiceFinished. JSON from clients
is sent as text, because MessagePack cannot represent every JSON number.

With --audit-content, the audit stores an InferenceRequest as JSON, so the encoded names of its
tags and fields must not change.
"""

import json
import re
import secrets
import struct
from typing import Literal, Self

import msgspec

from tiercel.rpc.common import Message

CUSTOM_TOOL_ARGUMENT = "input"
# The position of an image in a message's text. It is random, so that a client cannot write it.
IMAGE_MARKER = re.compile("(\ufffc[0-9a-f]{24}\ufffc)")


def create_image_marker() -> str:
    return f"\ufffc{secrets.token_hex(12)}\ufffc"


class ToolCall(msgspec.Struct):
    id: str
    name: str
    arguments: str

    @classmethod
    def from_custom_input(cls, call_id: str, name: str, text: str) -> Self:
        return cls(call_id, name, json.dumps({CUSTOM_TOOL_ARGUMENT: text}, ensure_ascii=False))


class ImageInput(msgspec.Struct, omit_defaults=True):
    marker: str
    data: bytes  # the content of an image file
    param: str  # the request field that errors name
    is_low_detail: bool = False
    # A model that takes no images gets `fallback_text`. If that is None, the request fails with
    # `rejection`, an error code and a message, or else with an error that names the cause.
    fallback_text: str | None = None
    rejection: tuple[str, str] | None = None


class ChatMessage(msgspec.Struct, omit_defaults=True):
    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = []
    tool_call_id: str | None = None
    images: list[ImageInput] = []  # `content` has the marker of each

    def relocate_images(self, param: str) -> Self:
        """Return a copy whose images' errors name `param`."""
        images = [msgspec.structs.replace(image, param=param) for image in self.images]
        return msgspec.structs.replace(self, images=images)


class Tool(msgspec.Struct, omit_defaults=True):
    """A function, as the model sees it. A custom tool is a function of CUSTOM_TOOL_ARGUMENT."""

    name: str
    description: str | None
    parameters: str | None  # a JSON schema
    strict: bool = False  # also enforce the keywords that a grammar cannot express
    namespace: str | None = None  # `name` includes it
    is_custom: bool = False
    input_format: "OutputFormat | None" = None  # the grammar of a custom tool's input

    @property
    def local_name(self) -> str:
        return self.name.removeprefix(qualify_tool_name(self.namespace, ""))


def qualify_tool_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class ToolOptions(msgspec.Struct, rename={"definitions": "offered", "allowed_names": "allowed"}):
    definitions: list[Tool]
    allowed_names: list[str]  # the tools that the model may call in this reply
    required: bool
    parallel: bool


class Conversation(
    msgspec.Struct, tag=True, rename={"messages": "turns", "continue_final_message": "continues"}
):
    messages: list[ChatMessage]
    tools: ToolOptions | None = None
    variables: str = "{}"  # a JSON object for the chat template
    continue_final_message: bool = False  # the reply extends the final assistant message
    instructions: str = ""  # added to the system message
    param: str = "messages"  # the request field that errors name
    can_truncate: bool = False  # the oldest messages are dropped if the context is full
    context_tokens: list[int] = []  # precede the rendered messages, which then have no images
    truncation_length: int = 0  # a shorter context for `can_truncate`; 0 is the model's

    def list_images(self) -> list[ImageInput]:
        return [image for message in self.messages for image in message.images]


class Prompts(msgspec.Struct, tag=True):
    """Prompts, as text or token ids, that bypass the chat template."""

    items: list[str | list[int]]
    echo: bool = False  # a choice starts with its prompt
    suffix: str = ""  # the text after the output, which then fills in the middle


class OutputFormat(msgspec.Struct):
    kind: Literal["json_schema", "regex", "choice", "lark", "gbnf"]
    source: str  # for "choice", a JSON list
    param: str  # the request field that errors name


class SamplingOptions(msgspec.Struct, omit_defaults=True):
    """An option that is None takes the model's default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    top_logprobs: int | None = None  # None for no logprobs, 0 for only the sampled token's


class Generation(msgspec.Struct, tag=True, kw_only=True):
    source: Conversation | Prompts
    sampling: SamplingOptions = msgspec.field(default_factory=SamplingOptions)
    n: int = 1  # choice `c` of prompt `p` has the index p * n + c
    max_tokens: int | None = None
    max_reasoning_tokens: int | None = None
    stop: list[str] = []
    stop_tokens: list[int] = []
    ignore_eos: bool = False
    format: OutputFormat | None = None
    min_tokens: int = 0  # Stop tokens and stop strings apply only after this many.
    bad_words: list[str] = []
    allowed_tokens: list[int] = []  # Empty allows all.
    includes_stop_string: bool = False
    includes_special_tokens: bool = False
    add_special_tokens: bool | None = None  # None adds them unless there is a chat template.
    max_prompt_tokens: int | None = None  # A longer prompt is truncated. -1 is the most that fit.
    keeps_prompt_start: bool = False  # when truncating
    prompt_logprobs: int | None = None  # the number of top logprobs in PromptLogprobs
    defers_images: bool = False  # Accepted is sent before the images are decoded and encoded.
    returns_token_ids: bool = False  # in ChoiceFinished

    @property
    def choice_count(self) -> int:
        return self.n * (len(self.source.items) if isinstance(self.source, Prompts) else 1)


class Embedding(msgspec.Struct, tag=True):
    """Yields a PoolingOutput for each input."""

    inputs: list[str | list[int]]
    dimensions: int | None
    truncate: bool
    max_input_tokens: int | None = None  # lowers the model's limit
    normalize: bool | None = None  # None does as the model's configuration says.
    prompt_name: str | None = None


class Rerank(msgspec.Struct, tag=True):
    """Yields a PoolingOutput of one logit for each document."""

    query: str
    documents: list[str]
    truncate: bool
    instruction: str | None = None
    max_input_tokens: int | None = None  # lowers the model's limit
    max_query_tokens: int | None = None
    max_document_tokens: int | None = None


class Tokenize(msgspec.Struct, tag=True):
    """Yields TokenIds."""

    source: Conversation | str
    add_special_tokens: bool = False


class Detokenize(msgspec.Struct, tag=True):
    """Yields a TextDelta."""

    tokens: list[int]


InferenceRequest = Generation | Embedding | Rerank | Tokenize | Detokenize


class RunInference(Message):
    signed_lease: bytes
    coordinator_id: str  # the coordinator that granted the lease
    request: InferenceRequest


class Accepted(Message):
    prompt_tokens: int


class TokenLogprob(msgspec.Struct, array_like=True, gc=False):
    piece: bytes
    logprob: float | None  # None for a prompt's first token
    top: list[tuple[bytes, float]]
    offset: int  # of its first character in the choice's text
    is_stop_token: bool = False  # the token that ended the choice; it has no text


class TextDelta(Message):
    choice_index: int
    text: str
    logprobs: list[TokenLogprob] | None = None


class ScoredToken(msgspec.Struct, array_like=True, gc=False):
    id: int
    piece: bytes
    logprob: float
    rank: int | None  # from 1; None if the token is not among the top logprobs


class PromptLogprobs(Message):
    """Sent for the first choice of each prompt. Positions start at the prompt's second token."""

    choice_index: int
    positions: list[list[ScoredToken]]  # the prompt's token, and then the other top tokens


class ReasoningDelta(Message):
    choice_index: int
    text: str


class ToolCallStart(Message):
    choice_index: int
    index: int  # among the choice's tool calls
    id: str
    name: str  # without the namespace
    namespace: str | None = None
    is_custom: bool = False  # If so, the deltas are its input instead of JSON arguments.


class ToolCallDelta(Message):
    choice_index: int
    index: int
    text: str


class ChoiceFinished(Message):
    choice_index: int
    reason: Literal["stop", "length", "tool_calls"]
    stop_string: str | None = None
    reasoning_tokens: int = 0
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None  # the output, including a stop token


class PoolingOutput(Message):
    index: int
    values: bytes  # little-endian float32

    def to_floats(self) -> tuple[float, ...]:
        return struct.unpack(f"<{len(self.values) // 4}f", self.values)


class TokenIds(Message):
    ids: list[int]
