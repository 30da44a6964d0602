"""Checks in a subprocess that a grammar is safe to compile in the node.

llguidance recurses along a chain of references or rules, and a long one overflows its stack,
which would crash the node. The subprocess gets a quarter of the node's stack size as a margin.
"""

import sys
import threading

from tiercel.node.structured.limited_process import apply_limits, run_limited_process

STACK_BYTES = 2**24
MAX_UNCHECKED_CHARACTERS = 2048


def check_grammar_in_subprocess(source: str, cancelled: threading.Event) -> None:
    """Raise ValueError if compiling `source` exceeds the stack, memory or time limit.

    Other errors are left for the compiler to report. Once `cancelled` is set, kill the subprocess
    and raise CancelledError.
    """
    if len(source) > MAX_UNCHECKED_CHARACTERS:
        run_limited_process(__name__, source, "compiling the grammar", cancelled)


if __name__ == "__main__":
    from llguidance import LLMatcher

    apply_limits()
    threading.stack_size(STACK_BYTES // 4)
    threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.read()]).start()
