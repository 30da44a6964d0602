"""Buffers the results of a claimed batch, and commits them through the coordinator."""

import copy

import msgspec

from tiercel.api import rpc_connection
from tiercel.api.batches.input_file import InputLine, RequestBitmap
from tiercel.api.batches.results import LineResult, encode_record
from tiercel.rpc import batches
from tiercel.rpc.common import Ack
from tiercel.rpc.files import CHUNK_BYTES


class _TokenDetails(msgspec.Struct):
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class _Usage(msgspec.Struct):
    """Responses has the second name of each pair, and the other endpoints the first."""

    prompt_tokens: int = 0
    input_tokens: int = 0
    completion_tokens: int = 0
    output_tokens: int = 0
    prompt_tokens_details: _TokenDetails | None = None
    input_tokens_details: _TokenDetails | None = None
    completion_tokens_details: _TokenDetails | None = None
    output_tokens_details: _TokenDetails | None = None


class _ResponseBody(msgspec.Struct):
    usage: _Usage


class ResultWriter:
    """After a failed commit, the writer is unusable: the batch must be claimed again."""

    def __init__(self, claim: batches.BatchClaim) -> None:
        self._token, self._file_sizes = claim.token, claim.file_sizes
        self.progress, self.answered = claim.batch.progress, RequestBitmap(claim.answered)
        self._buffers = {name: bytearray() for name in batches.RESULT_FILES}

    @property
    def buffered_bytes(self) -> int:
        return sum(map(len, self._buffers.values()))

    def add_result(self, line: InputLine, result: LineResult, *, list_error: bool = True) -> None:
        progress = self.progress
        if result.error:
            progress.failed_count += 1
            if list_error and len(progress.errors) < batches.MAX_LISTED_ERRORS:
                progress.errors.append(result.error)
        else:
            progress.completed_count += 1
            self._add_usage(result.record["response"]["body"])
        self._buffers["error" if result.error else "output"] += encode_record(result.record)
        self.answered.add(line.index)

    def commit_results(self) -> batches.BatchDirective:
        """Other greenlets may add results meanwhile, which belong to the next commit."""
        call_method = rpc_connection.get_coordinator_connection().call_method
        if not self.buffered_bytes:
            return call_method(batches.CheckBatch(self._token), batches.BatchDirective)
        buffers, self._buffers = self._buffers, {name: bytearray() for name in self._buffers}
        progress, answered = copy.copy(self.progress), bytes(self.answered.data)
        progress.errors = list(progress.errors)
        for name, buffer in buffers.items():
            for offset in range(0, len(buffer), CHUNK_BYTES):
                data, position = (
                    bytes(buffer[offset : offset + CHUNK_BYTES]),
                    self._file_sizes[name],
                )
                call_method(batches.WriteBatchResults(self._token, name, position, data), Ack)
                self._file_sizes[name] += len(data)
        commit = batches.CommitBatchResults(self._token, progress, answered, self._file_sizes)
        return call_method(commit, batches.BatchDirective)

    def _add_usage(self, body: msgspec.Raw) -> None:
        usage, progress = msgspec.json.decode(body, type=_ResponseBody).usage, self.progress
        progress.input_tokens += usage.prompt_tokens + usage.input_tokens
        progress.output_tokens += usage.completion_tokens + usage.output_tokens
        if details := usage.prompt_tokens_details or usage.input_tokens_details:
            progress.cached_tokens += details.cached_tokens
        if details := usage.completion_tokens_details or usage.output_tokens_details:
            progress.reasoning_tokens += details.reasoning_tokens
