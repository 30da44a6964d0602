"""Report each CPU kernel's share of its instruction set's measured peak, on one core.

Kernels for many tokens are compared with the int8 rate, and kernels for a few tokens with the
memory bandwidth. The portable kernels have no dot-product instruction, so they have no peak.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.machine import ISA_COMPILER_FLAGS, measure_hardware_limits
from tiercel import _engine
from tiercel.ops import TILE, KVCache, Matrix, Processor, supported_isas

_REPEAT_COUNT = 5
_UNCACHED_BYTES = 2**28
_CACHE_LINE_BYTES = 64
_BATCH_MATRIX_BYTES = 2**22
_MATMUL_FORMATS = ("q8", "q4", "q4_unrotated")
_QUERY_HEADS, _KV_HEADS = 32, 8


@dataclass(frozen=True)
class Case:
    label: str
    run: Callable[[], object]
    operation: str  # the name of the engine's loop
    work: int  # bytes if `is_memory_bound`, or else int8 operations
    is_memory_bound: bool


def _make_matmul(
    cpu: Processor, format: str, columns: int, size: int
) -> tuple[_engine.Matmul, int, int]:
    """Return a matmul of about `size` bytes, its rows and its bytes. It repeats one packed tile."""
    weights = np.random.default_rng(0).standard_normal((TILE, columns))
    single_tile = Matrix(cpu, weights, format=format).packed
    tile_bytes = _engine.get_packed_size(2 * TILE, columns, format) - single_tile.size
    header_bytes, tile_count = single_tile.size - tile_bytes, size // tile_bytes
    # A model's file aligns its matrices to cache lines, but NumPy does not.
    memory = np.empty(header_bytes + tile_count * tile_bytes + _CACHE_LINE_BYTES, np.uint8)
    packed = memory[-memory.ctypes.data % _CACHE_LINE_BYTES :][: memory.size - _CACHE_LINE_BYTES]
    packed[:header_bytes] = single_tile[:header_bytes]
    packed[header_bytes:].reshape(tile_count, tile_bytes)[:] = single_tile[header_bytes:]
    rows = tile_count * TILE
    return _engine.Matmul(cpu, packed, rows, columns, format), rows, packed.size


def _generate_matmul_cases(cpu: Processor, format: str) -> Iterator[Case]:
    random = np.random.default_rng(0)
    for columns, token_count in ((384, 256), (2048, 256), (2048, 16)):
        matmul, rows, _ = _make_matmul(cpu, format, columns, _BATCH_MATRIX_BYTES * columns // 2048)
        run = partial(matmul, random.standard_normal((token_count, columns)))
        label = f"{format} matmul, {columns} columns, {token_count} tokens"
        yield Case(label, run, "matmul", 2 * token_count * rows * columns, False)
    matmul, _, size = _make_matmul(cpu, format, 2048, _UNCACHED_BYTES)
    for token_count in (1, 2, 4):
        run = partial(matmul, random.standard_normal((token_count, 2048)))
        yield Case(
            f"{format} matmul from memory, batch of {token_count}", run, "matmul", size, True
        )


def _generate_attention_cases(cpu: Processor, head_size: int) -> Iterator[Case]:
    random = np.random.default_rng(0)
    position_bytes = 2 * _KV_HEADS * head_size
    page_count = _UNCACHED_BYTES // (TILE * position_bytes)
    cache = KVCache(
        cpu, pages=page_count, query_heads=_QUERY_HEADS, kv_heads=_KV_HEADS, head_size=head_size
    )
    keys, values = random.standard_normal((2, TILE, _KV_HEADS, head_size))
    cache.write([0], 0, keys, values)
    pages = list(range(page_count))
    for page in pages:
        cache.copy_page(0, page)
    start, token_count = 2048, 96
    queries = random.standard_normal((token_count, _QUERY_HEADS, head_size))
    score_count = _QUERY_HEADS * sum(range(start + 1, start + token_count + 1))
    label = f"attention, head size {head_size}"
    run = partial(cache.attend, pages, start, queries)
    yield Case(
        f"{label}, {token_count} tokens", run, "attention", 4 * head_size * score_count, False
    )
    run = partial(cache.attend, pages, page_count * TILE - 1, queries[:1])
    yield Case(f"{label}, from memory", run, "attention", page_count * TILE * position_bytes, True)


def _generate_cases(cpu: Processor) -> Iterator[Case]:
    for format in _MATMUL_FORMATS:
        yield from _generate_matmul_cases(cpu, format)
    for head_size in (64, 128):
        yield from _generate_attention_cases(cpu, head_size)


def _measure_rate(cpu: Processor, case: Case) -> float:
    """Return the work per second of the fastest run, because noise only adds time."""
    durations = []
    for _ in range(_REPEAT_COUNT):
        cpu.drain_profile()
        case.run()
        durations.append(cpu.drain_profile()[case.operation].work_seconds)
    return case.work / min(durations)


def main() -> None:
    isas = [isa for isa in supported_isas() if isa in ISA_COMPILER_FLAGS]
    parser = argparse.ArgumentParser(prog="python -m bench.kernels", description=__doc__)
    parser.add_argument("--isas", nargs="+", choices=isas, default=isas)
    for isa in parser.parse_args().isas:
        limits = measure_hardware_limits(isa, thread_count=1)
        print(
            f"\n{isa}: {limits.ops_per_second / 1e9:.0f} GOP/s of int8 and "
            f"{limits.bytes_per_second / 1e9:.1f} GB/s on one core\n\n"
            "| Kernel | Rate | Share of the peak |\n|---|---|---|"
        )
        cpu = Processor(1, isa, profiled=True)
        for case in _generate_cases(cpu):
            rate = _measure_rate(cpu, case)
            peak = limits.bytes_per_second if case.is_memory_bound else limits.ops_per_second
            unit = "GB/s" if case.is_memory_bound else "GOP/s"
            print(f"| {case.label} | {rate / 1e9:.1f} {unit} | {rate / peak:.0%} |", flush=True)


if __name__ == "__main__":
    main()
