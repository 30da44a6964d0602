"""Time the matmul and attention kernels of each instruction set, and compare their results.

It needs no model. The times include quantizing the input and the call from Python. Exits with
status 1 if an extension fails its self-check, or its int8 results differ from those of its base.
"""

import argparse
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tiercel import _engine
from tiercel.ops import TILE, KVCache, Matrix, Processor, supported_isas

_BASE_BY_EXTENSION = {"amx": "avx512_vnni", "avx512_bf16": "avx512_vnni", "neon_i8mm": "neon"}
_MATRIX_SHAPES = ((1536, 384), (5120, 960), (2048, 8192))
_TOKEN_COUNTS = (1, 5, 8, 16, 32, 512)
_CONTEXT_LENGTH = 2048

# The name of a case, its operation count, and a function that runs it.
Case = tuple[str, int, Callable[[], NDArray[np.float32]]]


def make_cases(cpu: Processor) -> Iterator[Case]:
    """Yield the same operands for every `cpu`."""
    random = np.random.default_rng(0)

    def generate_values(shape: tuple[int, ...]) -> NDArray[np.float32]:
        return random.standard_normal(shape, dtype=np.float32)

    for rows, columns in _MATRIX_SHAPES:
        weights, x = generate_values((rows, columns)), generate_values((512, columns))
        for precision in ("q8", "q4", "bf16"):
            matrix = Matrix(cpu, weights, format=precision)
            for token_count in _TOKEN_COUNTS if precision == "q8" else (1, 512):
                name = f"{precision} {rows}x{columns}, {token_count} tokens"
                yield name, 2 * rows * columns * token_count, partial(matrix, x[:token_count])
    pages = list(range(_CONTEXT_LENGTH // TILE))
    for head_size in (64, 128):
        cache = KVCache(cpu, pages=len(pages), query_heads=32, kv_heads=8, head_size=head_size)
        keys, values = generate_values((2, _CONTEXT_LENGTH, 8, head_size))
        cache.write(pages, 0, keys, values)
        queries = generate_values((256, 32, head_size))
        start = _CONTEXT_LENGTH - len(queries)
        operation_count = 4 * queries.size * (start + len(queries) // 2)
        run_attention = partial(cache.attend, pages, start, queries)
        yield f"attention, head size {head_size}", operation_count, run_attention


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.isas", description=__doc__)
    parser.add_argument("isas", nargs="*", help="default: the first three supported ones")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    isas, errors = arguments.isas or supported_isas()[:3], _engine.get_isa_warnings()
    print(f"{'billion operations per second':32}", *(f"{isa:>12}" for isa in isas))
    cases_by_isa = [make_cases(Processor(arguments.threads, isa)) for isa in isas]
    for cases in zip(*cases_by_isa, strict=True):
        name, operation_count, _ = cases[0]
        results, rates = {}, []
        for isa, (_, _, run_case) in zip(isas, cases, strict=True):
            results[isa] = run_case()
            rates.append(operation_count / min(timeit.repeat(run_case, number=1, repeat=5)))
        print(f"{name:32}", *(f"{rate / 1e9:12.0f}" for rate in rates), flush=True)
        errors += [
            f"{name}: {isa} differs from {base}"
            for isa, base in _BASE_BY_EXTENSION.items()
            if {isa, base} <= results.keys()
            and not name.startswith("bf16")
            and not np.array_equal(results[isa], results[base])
        ]
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    main()
