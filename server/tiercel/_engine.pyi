"""The C++ engine. `tiercel.ops` is the public part; the rest serves `tiercel.node`."""

import enum
from collections.abc import Mapping, Sequence
from typing import Final, Protocol, TypeAlias, final

import numpy as np
from llguidance import LLMatcher
from numpy.typing import ArrayLike, NDArray

TILE: Final[int]  # tokens per KV page, rows per weight tile, and the alignment of row widths
GPU_LOGIT_ROWS: Final[int]  # the rows of logits that a GPU holds at once

def supported_isas() -> list[str]:
    """Return the instruction sets that this machine can run, with the default first."""

def get_isa_warnings() -> list[str]:
    """Return a message for each instruction set of the processor that this process cannot use."""

@final
class LoopStats:
    loop_count: int
    task_count: int
    barrier_count: int  # the loops that involve other threads
    serial_seconds: float  # outside any loop, since the previous loop ended
    work_seconds: float  # the sum of the tasks' durations
    span_seconds: float  # the duration if each task runs on the first idle thread

@final
class NumaNode:
    """A Processor's threads are assigned to its nodes in order."""

    def __init__(self, id: int, cpus: Sequence[int], thread_count: int) -> None: ...

@final
class Processor:
    """A thread pool and an instruction set. Operations that share one run one at a time."""

    def __init__(
        self,
        threads: int,
        isa: str = "",
        *,
        profiled: bool = False,
        numa_nodes: Sequence[NumaNode] = (),
    ) -> None:
        """If `profiled`, partition the work for `threads` threads, but run and time it on one."""

    def drain_profile(self) -> dict[str, LoopStats]: ...
    @property
    def cpu(self) -> Processor: ...
    @property
    def threads(self) -> int: ...
    @property
    def isa(self) -> str: ...

def has_cuda() -> bool:
    """Whether this build has the CUDA backend."""

@final
class Gpu:
    def __init__(self, cpu: Processor, index: int, cublas_path: str, kv_bits: int) -> None:
        """Checks each of its operations against the processor's. Raises RuntimeError."""

    @property
    def cpu(self) -> Processor:
        """It packs the weights."""

    @property
    def index(self) -> int: ...

def get_packed_size(rows: int, columns: int, format: str) -> int: ...
def pack_rows(
    cpu: Processor,
    weights: ArrayLike,
    balance: ArrayLike,
    first_row: int,
    packed: NDArray[np.uint8],
    format: str,
) -> None:
    """Pack `weights` into `packed` as the rows from `first_row`, a multiple of TILE."""

@final
class Matmul:
    def __init__(
        self,
        device: Processor | Gpu,
        packed: NDArray[np.uint8],
        rows: int,
        columns: int,
        format: str,
    ) -> None: ...
    def __call__(self, x: ArrayLike) -> NDArray[np.float32]: ...

@final
class KVCache:
    """Keys and values as int8, in pages of TILE tokens.

    The caller owns the page tables: position p of a sequence is in `pages[p // TILE]`. With
    `rope_frequencies` [head_size / 2], RoPE is applied to the keys and the queries.
    """

    def __init__(
        self,
        cpu: Processor | Gpu,
        *,
        pages: int,
        query_heads: int,
        kv_heads: int,
        head_size: int,
        layers: int = 1,
        rope_frequencies: Sequence[float] = (),
    ) -> None: ...
    def write(
        self, pages: Sequence[int], start: int, keys: ArrayLike, values: ArrayLike, layer: int = 0
    ) -> None:
        """Store `keys` and `values` [tokens, kv_heads, head_size] from position `start`."""

    def attend(
        self, pages: Sequence[int], start: int, queries: ArrayLike, layer: int = 0
    ) -> NDArray[np.float32]:
        """Return causal attention for `queries` [tokens, query_heads, head_size] from `start`."""

    def copy_page(self, source: int, target: int) -> None: ...

@final
class Sampling:
    """Applied in this order: penalties, logit_bias, temperature, top_k, top_p, min_p."""

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        logit_bias: Mapping[int, float] = ...,
        seed: int = 0,
        choice: int = 0,
        top_logprobs: int | None = None,
    ) -> None: ...

@final
class Sample:
    """Logprobs are those of the raw logits, and are set only if `top_logprobs` is given."""

    @property
    def token(self) -> int: ...
    @property
    def logprob(self) -> float: ...
    @property
    def top(self) -> list[tuple[int, float]]: ...

def sample(
    cpu: Processor | Gpu,
    logits: ArrayLike,
    sampling: Sampling,
    prompt: Sequence[int] = (),
    generated: Sequence[int] = (),
) -> Sample:
    """Sample from `logits` [vocab_size]. The RNG depends only on seed, choice and position."""

@final
class TokenBytes:
    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        """Take the bytes of each token. Those of a special token start with 0xFF."""

@final
class GrammarState:
    """One sequence's position in a grammar."""

    @property
    def error(self) -> str:
        """Why the grammar failed the sequence, or an empty string."""

@final
class Grammar:
    def __init__(self, token_bytes: TokenBytes, matcher: LLMatcher) -> None:
        """Take ownership of a matcher that has consumed no token, or raise its error."""

    def create_state(self) -> GrammarState: ...

def normalize_vector(floats: bytes) -> bytes:
    """Scale a float32 vector to length 1."""

@final
class LoraAdapter:
    """A LoRA adapter for one engine."""

class FinishReason(enum.Enum):
    STOP = 1
    LENGTH = 2
    FAILED = 3

class Pooling(enum.Enum):
    FIRST = 1
    MEAN = 2
    LAST = 3

# request ID, token (-1 for none), is_prompt_token, finish_reason, num_cached_tokens, logprob,
# top logprobs, and the logits or the pooled vector
_EngineOutput: TypeAlias = tuple[
    int, int, bool, FinishReason | None, int, float, list[tuple[int, float]], bytes | None
]

class _ModelConfig(Protocol):
    @property
    def layers(self) -> Sequence[object]: ...

class TensorKind(enum.Enum):
    MATRIX = 0
    NORM = 1
    EMBEDDING = 2
    VECTOR = 3

@final
class TensorInfo:
    """One row of the tensor table. csrc/model/weights.h documents the fields."""

    name: str
    role: str
    layer_index: int | None
    expert_index: int | None
    kind: TensorKind
    rows: int
    part_rows: list[int]
    columns: int
    has_bias: bool
    is_gated: bool
    input_name: str

@final
class VisionEncoder:
    """A vision transformer and its mergers, with a backend of its own on `device`."""

    def __init__(
        self,
        device: Processor | Gpu,
        config: _ModelConfig,
        tensors: Mapping[str, memoryview],
        *,
        max_patch_count: int,
        block_rows: int,  # a power of two: the patches that one operation processes
    ) -> None: ...
    @property
    def merge_size(self) -> int:
        """The patches of one token, on each side."""

    def encode_patches(
        self, patches: ArrayLike, position_embeddings: ArrayLike, coordinates: ArrayLike
    ) -> NDArray[np.float32]:
        """Return a row for each token. It blocks without the GIL, and calls take turns.

        Each argument has a row for each patch, and the patches of a token are consecutive.
        `coordinates` holds the row and the column of each patch.
        """

@final
class KvCacheLayout:
    """The cache groups of a model's layers. All groups allocate pages from one pool."""

    def __init__(self, config: _ModelConfig) -> None: ...
    def get_state_slot_bytes(self) -> int:
        """Return the size of one sequence's recurrent state, or 0 if the model has none."""

    def get_page_bytes(self, *, on_gpu: bool, gpu_kv_bits: int = 16) -> int: ...
    def count_required_pages(self, token_count: int, max_num_batched_tokens: int) -> int:
        """Return the number of pages that one sequence of `token_count` tokens needs to run."""

def list_tensors(config: _ModelConfig) -> list[TensorInfo]:
    """Return the tensor table. Raises ValueError if the engine cannot run `config`."""

@final
class EngineStats:
    num_running: int
    num_waiting: int
    num_used_pages: int  # referenced by a sequence, and so not evictable
    num_steps: int
    num_preemptions: int
    num_batched_tokens: int
    num_overlapped_steps: int  # that started before the previous step's tokens were known
    num_draft_tokens: int
    num_accepted_tokens: int
    num_draft_model_rows: int  # that a draft model computed to propose tokens
    step_seconds: float  # how long the current step has run; 0 when idle

class _MemoryPlan(Protocol):
    @property
    def max_model_len(self) -> int: ...
    @property
    def page_count(self) -> int: ...
    @property
    def state_slot_count(self) -> int: ...
    @property
    def offloaded_layer_count(self) -> int: ...

class _DraftModel(Protocol):
    @property
    def config(self) -> _ModelConfig: ...
    @property
    def tensors(self) -> Mapping[str, memoryview]: ...
    @property
    def plan(self) -> _MemoryPlan: ...

@final
class DraftTrace:
    """Records what a draft model predicts for one request. Read it once that has finished."""

    def __init__(self) -> None: ...
    def list_entries(self) -> list[tuple[list[int], int, bytes]]:
        """Return each input, the number of draft tokens that end it, and its float32 logits."""

@final
class ImageSpan:
    """The placeholder tokens from `start` on that stand for one image or tile, row by row.

    `embeddings` is [rows * columns, hidden_size * (1 + deepstack_layer_count)], and must not be
    modified later. A tenant's spans with equal digests and grids share the prefix cache.
    """

    def __init__(
        self, start: int, embeddings: NDArray[np.float32], digest: bytes, rows: int, columns: int
    ) -> None: ...

@final
class Engine:
    """One model's step loop, on a native thread. Only `add_lora_weights` waits for a step."""

    def __init__(
        self,
        device: Processor | Gpu,
        config: _ModelConfig,
        tensors: Mapping[str, memoryview],
        *,
        max_model_len: int,
        page_count: int,
        max_num_batched_tokens: int,
        max_num_seqs: int,
        speculation: bool = True,
        state_slot_count: int = 16,  # ignored if the model has no recurrent layer
        draft: _DraftModel | None = None,
        draft_token_count: int = 0,  # per sequence and step; 0 adapts it
        offloaded_layer_count: int = 0,  # MoE layers whose experts run on a GPU's CPU
    ) -> None: ...
    def submit_request(
        self,
        id: int,
        prompt: Sequence[int],
        max_tokens: int,
        sampling: Sampling,
        *,
        stop_token_ids: Sequence[int] = (),
        tenant: int = 0,
        prompt_logprobs: bool = False,
        return_logits: bool = False,
        grammar_state: GrammarState | None = None,
        adapter: LoraAdapter | None = None,
        snapshot_hints: Sequence[int] = (),  # prompt positions for snapshots of recurrent state
        draft_trace: DraftTrace | None = None,
        images: Sequence[ImageSpan] = (),  # in ascending order
    ) -> None:
        """Reduce `max_tokens` to fit `max_model_len`. Raises ValueError for invalid input."""

    def submit_pooling_request(
        self,
        id: int,
        tokens: Sequence[int],
        pooling: Pooling,
        *,
        second_segment_start: int = ...,
        tenant: int = 0,
        adapter: LoraAdapter | None = None,
        defer_output: bool = False,
    ) -> None:
        """Request one output: the mean final hidden state of the positions that `pooling` selects.

        With `defer_output`, it is flushed with another output, or when the engine is idle.
        """

    def add_lora_weights(
        self, adapter: LoraAdapter, name: str, lora_a: ArrayLike, lora_b: ArrayLike
    ) -> None:
        """Make `adapter`, which must not be in use yet, add `lora_b @ lora_a` to matrix `name`."""

    def cancel_request(self, id: int) -> None: ...
    def fileno(self) -> int:
        """Readable when drain_outputs() should be called. Mid-stream tokens may wait 25 ms."""

    def drain_outputs(self) -> list[_EngineOutput]:
        """A request's outputs are in order, and only the last has a finish reason."""

    def get_stats(self) -> EngineStats: ...
