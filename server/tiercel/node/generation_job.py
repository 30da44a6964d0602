"""Runs a text generation request."""

import asyncio
import secrets
import time
from bisect import bisect_left
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from tiercel import _engine
from tiercel._engine import FinishReason, Sampling
from tiercel.errors import ApiError
from tiercel.node._detokenizer import StopStrings
from tiercel.node.engine_job import (
    EngineJob,
    create_non_finite_output_error,
    create_unsupported_model_error,
)
from tiercel.node.fair_executor import FairExecutor
from tiercel.node.output_processor import (
    EchoedPrompt,
    OutputProcessor,
    StructuredOutputProcessor,
    TextOptions,
    TopLogprobs,
)
from tiercel.node.replica_handle import ReplicaHandle
from tiercel.node.snapshot_hints import find_snapshot_hints
from tiercel.node.structured.output_spec import OutputSpec, ReasoningState
from tiercel.node.structured.output_validator import OutputValidator
from tiercel.node.token_filter import TokenFilter
from tiercel.node.tool_call_converter import convert_tool_calls
from tiercel.rpc.common import Message
from tiercel.rpc.generation import Accepted, Generation, Prompts
from tiercel.rpc.nodes import INTER_TOKEN_BUCKETS

# Separate from the tokenizer's threads, so that no prompt waits behind slow grammars.
_grammar_executor = FairExecutor("compile", shared_slots=4, max_slots=8)
_MAX_ECHOED_TOKENS = 2**21  # A prompt is computed once, but echoed for each choice.
_TIME_SLICE_SECONDS = 0.002  # for submitting choices, before yielding the event loop


class GenerationJob(EngineJob):
    def __init__(
        self, replica: ReplicaHandle, request: Generation, emit: Callable[[Message], None]
    ) -> None:
        super().__init__(replica, convert_tool_calls(request, emit), request.choice_count)
        self.request = request
        self.reasoning_budget: int | None = None
        self.answer_grammar: _engine.Grammar | None = None  # used once the budget is reached
        self.token_filters: list[TokenFilter] = []  # one for each grammar
        self._stop_token_ids: list[int] = []
        self._start_time = time.monotonic()
        self._sampling_arguments: dict[str, Any] = {}
        self._grammar: _engine.Grammar | None = None
        self._validator: OutputValidator | None = None
        self._unsubmitted: Iterator[_Sequence] = iter(())
        self._image_spans: list[_engine.ImageSpan] = []
        self._exit_stack, self._is_accepted = AsyncExitStack(), False

    async def run(self) -> None:
        async with self._exit_stack:
            self._exit_stack.callback(self._image_spans.clear)
            await super().run()

    async def submit_request(self) -> None:
        request, model = self.request, self.model
        if not model.is_generative:
            raise create_unsupported_model_error(
                "does not generate text; it is for embeddings or reranking"
            )
        prompts, spec, images = await self.run_tokenizer(
            request, lambda _: model.input_processor.process_request(request)
        )
        self._stop_token_ids = self._list_stop_token_ids(spec)
        self._grammar = await self._compile_grammar(spec, request.min_tokens)
        self.reasoning_budget = request.max_reasoning_tokens if spec.allows_reasoning else None
        if self.reasoning_budget:
            answer_spec = replace(spec, reasoning_state=ReasoningState.CLOSED)
            self.answer_grammar = await self._compile_grammar(
                answer_spec, max(0, request.min_tokens - self.reasoning_budget)
            )
        if spec.validation_schemas:
            self._validator = validator = OutputValidator(spec, self.emit)
            await _grammar_executor.run_function(self.replica.tenant, validator.check_schemas)
            self.emit = validator.process_event
        self._sampling_arguments = self._build_sampling_arguments(spec)

        # The engine validates the first sequence before the request is accepted, and
        # emit_results() submits the rest.
        sequences = self._create_sequences(prompts, spec)
        first_sequence, accepted = next(sequences), Accepted(sum(map(len, prompts)))
        if images and model.vision:
            if request.defers_images:
                self._emit_accepted(accepted)
            self._image_spans += await self._exit_stack.enter_async_context(
                model.vision.embedder.embed_images(self.replica.tenant, images, self.usage)
            )
        self.submit_sequence(first_sequence, self._grammar)
        self._unsubmitted = sequences
        self.usage.prompt_tokens = accepted.prompt_tokens
        self.usage.image_tokens = sum(len(image.plan.tokens) for image in images)

    async def emit_results(self, completion: Awaitable[None]) -> None:
        self._emit_accepted(Accepted(self.usage.prompt_tokens))
        slice_end = time.monotonic() + _TIME_SLICE_SECONDS
        # The generator refers to this job, so keeping it in an attribute makes a reference cycle.
        unsubmitted, self._unsubmitted = self._unsubmitted, iter(())
        for sequence in unsubmitted:
            self.submit_sequence(sequence, self._grammar)
            if time.monotonic() > slice_end:
                await asyncio.sleep(0)
                slice_end = time.monotonic() + _TIME_SLICE_SECONDS
        await completion
        if self._validator:
            await _grammar_executor.run_function(self.replica.tenant, self._validator.check_output)
            self._validator.release_events()

    def submit_sequence(self, sequence: "_Sequence", grammar: _engine.Grammar | None) -> None:
        request = self.request
        sequence.grammar_state = grammar.create_state() if grammar else None
        sequence_id = self.replica.submit_generation(
            self.guard_listener(sequence.process_output),
            sequence.prompt,
            sequence.max_tokens,
            Sampling(**self._sampling_arguments, choice=sequence.processor.index % request.n),
            stop_token_ids=self._stop_token_ids,
            prompt_logprobs=sequence.reports_prompt_logprobs
            or (sequence.echo is not None and request.sampling.top_logprobs is not None),
            grammar_state=sequence.grammar_state,
            snapshot_hints=sequence.snapshot_hints,
            images=self._image_spans,
        )
        self.sequence_ids.append(sequence_id)

    def record_token_time(self, previous_time: float | None) -> float:
        """Record a token's latency, and return the `previous_time` for the sequence's next one."""
        now, timing = time.monotonic(), self.timing
        if previous_time is not None:
            timing.inter_token_seconds += now - previous_time
            timing.inter_token_counts[bisect_left(INTER_TOKEN_BUCKETS, now - previous_time)] += 1
        elif timing.first_token_seconds is None:
            timing.first_token_seconds = now - self._start_time
        return now

    def _emit_accepted(self, event: Accepted) -> None:
        if not self._is_accepted:
            self._is_accepted = True
            self.emit(event)

    def _list_stop_token_ids(self, spec: OutputSpec) -> list[int]:
        request, model = self.request, self.model
        # A complete grammar allows only an EOS token, so it overrides ignore_eos.
        if request.ignore_eos and not spec.needs_grammar:
            return request.stop_tokens
        token_ids = model.eos_token_ids + request.stop_tokens
        if isinstance(request.source, Prompts) and request.source.suffix:
            token_ids += model.input_processor.infill_template.stop_token_ids
        return token_ids

    async def _compile_grammar(self, spec: OutputSpec, min_tokens: int) -> _engine.Grammar | None:
        request, compiler = self.request, self.model.input_processor.grammar_compiler
        stop_token_ids = [token for token in self._stop_token_ids if token < self.model.vocab_size]
        token_filter = TokenFilter(
            request.allowed_tokens, request.bad_words, min_tokens, stop_token_ids
        )
        if not (spec.needs_grammar or token_filter.is_active):
            return None
        self.token_filters.append(token_filter)
        compile_spec = partial(compiler.compile_grammar, spec, token_filter)
        return await _grammar_executor.run_function(self.replica.tenant, compile_spec)

    def _build_sampling_arguments(self, spec: OutputSpec) -> dict[str, Any]:
        options = self.request.sampling
        overrides = {
            name: value
            for name, value in msgspec.structs.asdict(options).items()
            if value is not None
        }
        if (top_count := self.request.prompt_logprobs) is not None:
            overrides["top_logprobs"] = max(top_count, options.top_logprobs or 0)
        tokens = (*spec.suppressed_tokens, *(self.model.generation_defaults.suppress_tokens or ()))
        if suppression := {token: -100.0 for token in tokens if 0 <= token < self.model.vocab_size}:
            overrides["logit_bias"] = suppression | (options.logit_bias or {})
        defaults = self.model.generation_defaults.get_sampling_arguments()
        return {"seed": secrets.randbits(64)} | defaults | overrides

    def _create_sequences(
        self, prompts: list[list[int]], spec: OutputSpec
    ) -> Iterator["_Sequence"]:
        request, model = self.request, self.model
        echo = isinstance(request.source, Prompts) and request.source.echo
        token_count = sum(map(len, prompts))
        if echo:
            _check_echo_size("echo", request.n * token_count, request.sampling.top_logprobs or 0)
        if request.prompt_logprobs is not None:
            _check_echo_size("prompt_logprobs", request.n * token_count, request.prompt_logprobs)
        options = TextOptions(
            StopStrings(request.stop),
            request.sampling.top_logprobs,
            delays_stop_strings=bool(request.min_tokens and request.stop),
            includes_stop_string=request.includes_stop_string,
        )
        max_tokens = model.max_model_len
        if request.max_tokens is not None:
            max_tokens = min(request.max_tokens, max_tokens)
        for prompt_index, prompt in enumerate(prompts):
            echoed_prompt = EchoedPrompt(model.tokenizer.decoder, prompt) if echo else None
            hints = self._find_snapshot_hints(prompt, spec)
            for index in range(prompt_index * request.n, (prompt_index + 1) * request.n):
                processor = self._create_processor(index, spec, options)
                yield _Sequence(self, processor, prompt, max_tokens, echoed_prompt, hints)

    def _find_snapshot_hints(self, prompt: list[int], spec: OutputSpec) -> list[int]:
        if not self.model.has_recurrent_state:
            return []
        reasoning_id = self.model.tokenizer.find_token_id(spec.model_format.reasoning.opening)
        return find_snapshot_hints(prompt, self.model.eos_token_ids, reasoning_id)

    def _create_processor(
        self, index: int, spec: OutputSpec, options: TextOptions
    ) -> OutputProcessor:
        tokenizer, source = self.model.tokenizer, self.request.source
        hidden_ids = tokenizer.special_token_ids
        if spec.needs_parser or spec.needs_grammar:
            hidden_ids = self.model.input_processor.hidden_token_ids
        if self.request.includes_special_tokens:
            hidden_ids = frozenset()
        at_text_start = not (
            isinstance(source, Prompts) or source.continue_final_message or spec.output_format
        )
        decode_token = tokenizer.decoder.create_stream(hidden_ids, at_text_start=at_text_start)
        arguments = (index, tokenizer.decoder, decode_token, self.emit, options)
        if spec.needs_parser:
            return StructuredOutputProcessor(*arguments, spec)
        return OutputProcessor(*arguments)


class _Sequence:
    """Passes the engine's outputs for one choice to its processor, and updates the job's usage."""

    def __init__(
        self,
        job: GenerationJob,
        processor: OutputProcessor,
        prompt: list[int],
        max_tokens: int,
        echo: EchoedPrompt | None,
        snapshot_hints: list[int],
    ) -> None:
        self._job, self.processor = job, processor
        self.prompt, self.max_tokens, self.echo = prompt, max_tokens, echo
        self.snapshot_hints = snapshot_hints
        self.grammar_state: _engine.GrammarState | None = None
        # A prompt's cached tokens are counted once, by its first choice.
        self._counts_cached_tokens = processor.index % job.request.n == 0
        self.reports_prompt_logprobs = (
            self._counts_cached_tokens and job.request.prompt_logprobs is not None
        )
        self._tokens_until_stop = job.request.min_tokens
        self._last_token_time: float | None = None
        self._prompt_logprobs: list[tuple[float, TopLogprobs]] = []
        self._prompt_length = len(prompt)  # `prompt` grows when a reasoning budget is reached.
        self._output_tokens: list[int] = []  # since `prompt`
        self._keeps_output_tokens = job.request.returns_token_ids or bool(job.reasoning_budget)

    def process_output(self, output: "_engine._EngineOutput") -> None:
        sequence_id, token, in_prompt, finish_reason, cached_count, logprob, top_logprobs, _ = (
            output
        )
        job, processor = self._job, self.processor
        if finish_reason is FinishReason.FAILED:
            if self.grammar_state and (error := self.grammar_state.error):
                raise ApiError.invalid(f"Grammar matching failed during generation: {error[:300]}")
            if any(token_filter.has_masked_all for token_filter in job.token_filters):
                message = "'allowed_token_ids', 'bad_words' and the output format allow no token."
                raise ApiError.invalid(
                    message, "allowed_token_ids" if job.request.allowed_tokens else "bad_words"
                )
            raise create_non_finite_output_error()
        if in_prompt:
            self._prompt_logprobs.append((logprob, top_logprobs))
            return
        if self._counts_cached_tokens:
            self._counts_cached_tokens = False
            job.usage.cached_tokens += cached_count
        if self.echo or self.reports_prompt_logprobs:
            self._emit_prompt()

        job.usage.output_tokens += token >= 0
        if self._keeps_output_tokens and token >= 0:
            self._output_tokens.append(token)
        self._last_token_time = job.record_token_time(self._last_token_time)
        if finish_reason is FinishReason.STOP:
            processor.push_stop_token(token, logprob, top_logprobs)
        elif token >= 0 and processor.push_token(token, logprob, top_logprobs):
            job.replica.cancel_sequence(sequence_id)
            finish_reason = FinishReason.STOP
        if self._tokens_until_stop:
            self._tokens_until_stop -= 1
            if not self._tokens_until_stop:
                processor.enable_stop_strings()
        if finish_reason is not None:
            self._finish_choice(finish_reason, token)
        elif job.reasoning_budget:
            assert isinstance(processor, StructuredOutputProcessor)
            if processor.has_reached_reasoning_budget(job.reasoning_budget):
                self._end_reasoning(sequence_id, processor)

    def _emit_prompt(self) -> None:
        if self.reports_prompt_logprobs:
            top_count = self._job.request.prompt_logprobs or 0
            self.processor.emit_prompt_logprobs(self.prompt, self._prompt_logprobs, top_count)
        if self.echo:
            self.processor.emit_prompt(self.echo, self._prompt_logprobs)
        self.echo, self.reports_prompt_logprobs, self._prompt_logprobs = None, False, []

    def _finish_choice(self, reason: FinishReason, last_token: int) -> None:
        job, request = self._job, self._job.request
        finished = self.processor.finish_choice("stop" if reason is FinishReason.STOP else "length")
        is_client_stop = (
            last_token in request.stop_tokens and last_token not in job.model.eos_token_ids
        )
        if request.format and (finished.stop_string or is_client_stop):
            finished.reason = "length"  # "stop" would promise that the output matches its format.
        if request.returns_token_ids:
            finished.prompt_token_ids = self.prompt[: self._prompt_length]
            finished.token_ids = self.prompt[self._prompt_length :] + self._output_tokens
        job.emit(finished)
        job.finish_sequence()

    def _end_reasoning(self, sequence_id: int, processor: StructuredOutputProcessor) -> None:
        """Resubmit the sequence with the closing tag appended. It resumes from the prefix cache."""
        job, closing_tag = self._job, processor.reasoning_closing
        [tag_tokens] = job.model.tokenizer.encode([closing_tag], add_special_tokens=False)
        prompt = self.prompt + self._output_tokens + tag_tokens
        if len(prompt) < job.model.max_model_len:
            job.replica.cancel_sequence(sequence_id)
            processor.end_reasoning()
            self.prompt, self.max_tokens = prompt, self.max_tokens - len(self._output_tokens)
            self._output_tokens.clear()
            job.submit_sequence(self, job.answer_grammar)


def _check_echo_size(param: str, token_count: int, top_count: int) -> None:
    count = token_count * (1 + top_count)
    if count > _MAX_ECHOED_TOKENS:
        raise ApiError.invalid(
            f"'{param}' would send {count} tokens, including top logprobs; "
            f"the limit is {_MAX_ECHOED_TOKENS}.",
            param,
        )
