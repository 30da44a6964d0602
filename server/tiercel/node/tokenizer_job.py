"""Runs a tokenize or detokenize request, which does not use the engine or count as usage."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError

from tiercel.errors import ApiError
from tiercel.node.input_processor import check_token_ids
from tiercel.node.job import Job
from tiercel.node.replica_handle import ReplicaHandle
from tiercel.rpc.common import Message
from tiercel.rpc.generation import Accepted, Conversation, Detokenize, TextDelta, TokenIds, Tokenize

_MAX_TEXT_BYTES = 2**23  # of UTF-8


class TokenizerJob(Job):
    def __init__(
        self,
        replica: ReplicaHandle,
        request: Tokenize | Detokenize,
        emit: Callable[[Message], None],
    ) -> None:
        super().__init__(replica, emit)
        self._request = request

    async def run(self) -> None:
        self.replica.reserve_slots(1)
        try:
            result = await self.run_tokenizer(self._request, self._compute_result)
        finally:
            self.replica.release_slots(1)
        self.emit(Accepted(0))
        self.emit(result)

    def _compute_result(self, cancelled: threading.Event) -> Message:
        request, tokenizer = self._request, self.model.tokenizer
        if isinstance(request, Detokenize):
            check_token_ids(request.tokens, tokenizer.vocab_size, "tokens")
            _check_text_size(sum(map(len, map(tokenizer.decoder.get_token_bytes, request.tokens))))
            return TextDelta(0, tokenizer.decoder.decode(request.tokens))
        text, prompt = request.source, None
        if isinstance(text, Conversation):
            prompt = self.model.input_processor.render_conversation(text)
            text = prompt.text
        _check_text_size(len(text.encode()))
        tokens: list[int] = []
        for part in tokenizer.encode_parts(text):
            if cancelled.is_set():
                raise CancelledError
            tokens += part
        if prompt:
            tokens, _ = self.model.input_processor.expand_images(tokens, prompt)
        if request.add_special_tokens:
            tokens, _ = tokenizer.add_special_tokens(tokens)
        return TokenIds(tokens)


def _check_text_size(size_bytes: int) -> None:
    if size_bytes > _MAX_TEXT_BYTES:
        raise ApiError.invalid(f"The text has {size_bytes} bytes; the limit is {_MAX_TEXT_BYTES}.")
