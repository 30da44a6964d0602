import os
import resource
import sys

from tiercel.documents import (
    MAX_MEMORY_BYTES,
    MAX_TEXT_BYTES,
    REJECTED_EXIT_CODE,
    RENDER_OPTION,
    RESOURCE_LIMIT_MESSAGE,
    SCANNED_EXIT_CODE,
    TIMEOUT_SECONDS,
)
from tiercel.documents.errors import DocumentError, ScannedPdfError
from tiercel.documents.readers import read_document


def _convert_document(data: bytes, arguments: list[str]) -> bytes:
    if arguments[0] != RENDER_OPTION:
        return read_document(data, format_hint=arguments[0]).encode(errors="replace")
    import msgspec

    from tiercel.documents.pdf import render_scanned_pages

    return msgspec.msgpack.encode(render_scanned_pages(data, map(int, arguments[1:])))


def main(arguments: list[str]) -> int:
    os.nice(10)  # Inference has priority.
    sys.setrecursionlimit(10_000)  # Unclosed HTML tags can nest thousands of elements.
    limits = {
        resource.RLIMIT_AS: MAX_MEMORY_BYTES,
        resource.RLIMIT_CPU: TIMEOUT_SECONDS
        + 5,  # The CPU limit applies if the worker has exited and cannot kill this process.
        resource.RLIMIT_CORE: 0,
    }
    for name, limit in limits.items():
        hard_limit = resource.getrlimit(name)[1]
        resource.setrlimit(name, (limit if hard_limit < 0 else min(limit, hard_limit), hard_limit))
    try:
        output, exit_code = _convert_document(sys.stdin.buffer.read(), arguments), 0
        if len(output) > MAX_TEXT_BYTES:
            raise MemoryError
    except ScannedPdfError as error:
        output, exit_code = error.text.encode(), SCANNED_EXIT_CODE
    except DocumentError as error:
        output, exit_code = " ".join(error.args).encode(errors="replace"), REJECTED_EXIT_CODE
    except (MemoryError, RecursionError):
        output, exit_code = f"file_too_large {RESOURCE_LIMIT_MESSAGE}".encode(), REJECTED_EXIT_CODE
    sys.stdout.buffer.write(output)
    return exit_code


sys.exit(main(sys.argv[1:]))
