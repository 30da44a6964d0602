"""Loads one model, and runs any number of API requests on it in bounded memory."""

import gc
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Self, TypeVar

from tiercel.api.endpoints import Translation, translate_request
from tiercel.api.translation.fields import Json
from tiercel.errors import ApiError, StartError, quote_text
from tiercel.models.devices import Device
from tiercel.models.memory_plan import DeviceMemory
from tiercel.node.loaded_model import LoadedModel
from tiercel.offline.attachment_source import LocalAttachmentSource
from tiercel.offline.engine_thread import CLOSED_MESSAGE, EngineThread, JobOutcome
from tiercel.rpc.common import Failure, Message, Usage
from tiercel.rpc.control import LoadStatus, ModelInfo, ModelSelector
from tiercel.rpc.nodes import Assignment, WeightsSpec
from tiercel.settings import STARTUP_VERSION, Settings, get_served_name

Input = TypeVar("Input")
Key = TypeVar("Key")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)
_load_lock = threading.Lock()
# The CPU's free memory without any model, as estimated at each model's load. A KV cache is
# committed on first use, so the system's current figure still includes its unused part.
_cpu_models: weakref.WeakKeyDictionary[LoadedModel, int] = weakref.WeakKeyDictionary()


@dataclass
class CompletedRequest:
    translation: Translation
    model: ModelInfo
    created: int
    id: str
    events: list[Message]
    usage: Usage

    def format_body(self) -> Json:
        return self.translation.format_response(self, self.events, self.usage)


class LocalRunner:
    """Several threads may run requests at once. Garbage collection and exit also close it."""

    def __init__(self, settings: Settings) -> None:
        """Load the one model of `settings` in the calling thread, or raise StartError."""
        assignment = get_only_assignment(settings)
        name, weights = assignment.model, assignment.weights
        model = _load_model(weights, settings)
        _log.info("Loaded %s: %s", name, model.summary)
        self._base_name, self.summary = name, model.summary
        self._models = {
            get_served_name(name, adapter): _describe_model(name, adapter, model)
            for adapter in model.adapters
        }
        self.model_name = next(iter(self._models))  # the base model, or its merged adapter
        self.attachment_source = LocalAttachmentSource(settings, model.vision is not None)
        max_running, max_queue = model.settings.max_running, model.settings.max_queue
        # With a full batch waiting, the engine never idles while results are being read.
        self._max_sequences = max_running + min(max_queue, max_running)
        self._thread = EngineThread(name, model)
        self._finalizer = weakref.finalize(self, self._thread.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Cancel all requests and free the model's memory. Later calls have no effect."""
        self._finalizer()
        gc.collect()  # Cancelled and failed jobs are in reference cycles with their tracebacks.

    def run_requests(
        self, requests: Iterable[tuple[Key, str, bytes]]
    ) -> Generator[tuple[Key, Json | ApiError]]:
        """Yield a response body or an error for each (key, endpoint path, JSON body).

        See `run_jobs`.
        """
        return self.run_jobs(
            ((key, (path, data)) for key, path, data in requests),
            lambda request: translate_request(*request, self.attachment_source),
            CompletedRequest.format_body,
        )

    def run_jobs(
        self,
        inputs: Iterable[tuple[Key, Input]],
        translate: Callable[[Input], Translation],
        convert: Callable[[CompletedRequest], Result],
    ) -> Generator[tuple[Key, Result | ApiError]]:
        """Yield each input's key and result in order of completion. An ApiError fails one input.

        `inputs` is read as capacity frees up. Closing the generator cancels the running requests.
        Raise RuntimeError if the engine fails or the runner is closed.
        """
        finished: SimpleQueue[Future[JobOutcome]] = SimpleQueue()
        running: dict[Future[JobOutcome], tuple[Key, Translation, ModelInfo, int]] = {}
        sequence_count = 0

        def wait_for_result() -> tuple[Key, Result | ApiError]:
            nonlocal sequence_count
            future = finished.get()
            key, translation, model, created = running.pop(future)
            sequence_count -= translation.sequence_count
            if future.cancelled() or (outcome := future.result()) is None:
                raise RuntimeError(CLOSED_MESSAGE)
            if isinstance(outcome, Failure):
                return key, outcome.to_error()
            request = CompletedRequest(translation, model, created, secrets.token_hex(12), *outcome)
            try:
                return key, convert(request)
            except ApiError as error:
                return key, error

        try:
            for key, item in inputs:
                try:
                    translation = translate(item)
                    model = self._select_model(translation.selector)
                except ApiError as error:
                    yield key, error
                    continue
                future = self._thread.submit_job(translation.inference_request, model.adapter or "")
                running[future] = key, translation, model, int(time.time())
                future.add_done_callback(finished.put)
                sequence_count += translation.sequence_count
                while sequence_count >= self._max_sequences or not finished.empty():
                    yield wait_for_result()
            while running:
                yield wait_for_result()
        finally:
            for future in running:
                future.cancel()

    def _select_model(self, selector: ModelSelector) -> ModelInfo:
        name, adapter = selector.model, selector.routing_key
        if adapter and name != get_served_name(self._base_name, adapter):
            name = get_served_name(name, adapter)
        if name not in self._models:
            message = (
                f"The model {quote_text(name)} is not loaded. Loaded: {', '.join(self._models)}."
            )
            raise ApiError(404, message, "model_not_found", "model")
        if selector.version not in (None, "", "default", STARTUP_VERSION):
            message = f"The model has no version {quote_text(str(selector.version))}."
            raise ApiError(404, message, "model_not_found", "version")
        return self._models[name]


def get_only_assignment(settings: Settings) -> Assignment:
    """Raise StartError unless `settings` names exactly one model."""
    assignments = Assignment.from_settings(settings)
    if len(assignments) != 1:
        raise StartError(f"expected one MODEL or NAME=MODEL, not {quote_text(settings.models)}")
    return assignments[0]


def _load_model(weights: WeightsSpec, settings: Settings) -> LoadedModel:
    with _load_lock:
        device = Device(settings)
        on_gpu, capacity = bool(device.gpu), device.get_free_memory()
        available_bytes = capacity
        if not on_gpu:
            capacity = max([capacity, *_cpu_models.values()])
            reserved_bytes = sum(model.memory_bytes for model in _cpu_models)
            available_bytes = max(0, min(available_bytes, capacity - reserved_bytes))
        model = LoadedModel(weights, device, DeviceMemory(available_bytes, on_gpu))
        if not on_gpu:
            _cpu_models[model] = capacity
        return model


def _describe_model(name: str, adapter: str, model: LoadedModel) -> ModelInfo:
    return ModelInfo(
        name=get_served_name(name, adapter),
        version=STARTUP_VERSION,
        adapter=adapter or None,
        created=int(time.time()),
        max_model_len=model.max_input_length,
        precision=model.precision,
        fingerprint=model.fingerprints[adapter],
        task=model.task,
        accepts_images=model.vision is not None,
        details=model.details,
        status=LoadStatus("loaded", memory_bytes=model.memory_bytes, on_gpu=model.on_gpu),
    )
