"""`tiercel batch`: runs a file of requests in this process, and resumes an interrupted run."""

import sqlite3
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path

from msgspec.structs import replace

from tiercel.api.batches.input_file import InputLine, iter_input_lines
from tiercel.api.batches.results import format_rejection, format_response
from tiercel.api.endpoints import ENDPOINTS
from tiercel.api.http.errors import make_missing_parameter_error
from tiercel.cli.batch_output import OutputFile
from tiercel.cli.setting_flags import add_setting_flags, export_settings
from tiercel.errors import ApiError, StartError, quote_text
from tiercel.models.weights_digest import compute_weights_digest
from tiercel.offline.progress import track_progress
from tiercel.offline.runner import LocalRunner, get_only_assignment
from tiercel.rpc.files import CHUNK_BYTES
from tiercel.settings import Settings

_SETTING_NAMES = (
    *("adapter", "merge_adapter", "device", "precision", "threads", "isa", "context", "kv_mib"),
    *("state_mib", "gpu_kv_bits", "step_tokens", "max_running"),
    *("speculation", "draft", "mtp", "draft_tokens"),
    *("max_body_mib", "vision", "image_hosts", "image_cache_mib", "cache", "config"),
)
_MAX_MODELS = 16
_MAX_PRINTED_ERRORS = 10
_LOG_INTERVAL_SECONDS = 10  # of the progress lines that replace the bar outside a terminal


def configure_batch(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] IN OUT"
    parser.add_argument("input", metavar="IN", type=Path, help="A JSONL file of batch requests.")
    parser.add_argument(
        "output", metavar="OUT", type=Path, help="The JSONL file of results, to create or resume."
    )
    parser.add_argument(
        "--model",
        default="",
        help="MODEL, or NAME=MODEL if the lines call it NAME. Default: each line's `model`.",
    )
    add_setting_flags(parser, _SETTING_NAMES)
    parser.set_defaults(handler=_run_batch)


def _run_batch(args: Namespace) -> None:
    export_settings(args)
    settings = Settings.from_environment()
    try:
        _check_paths(args.input, args.output)
        with closing(OutputFile(args.output)) as output:
            _BatchJob(settings, args.input, output).run_lines(args.model)
    except OSError as error:
        path = error.filename or args.output
        raise StartError(f"cannot use {path}: {error.strerror or error}") from None
    except sqlite3.OperationalError as error:
        raise StartError(f"cannot write a temporary file; check TMPDIR: {error}") from None
    except KeyboardInterrupt:
        _print_status("Interrupted. Run the same command to resume.")
        raise


def _check_paths(input_path: Path, output_path: Path) -> None:
    input_path.stat()
    for path in (input_path, output_path):
        if path.exists() and not path.is_file():
            raise StartError(f"{path} must be a regular file, because it is read more than once")
    if output_path.exists() and output_path.samefile(input_path):
        raise StartError(f"OUT ({output_path}) is the same file as IN; choose another")


class _BatchJob:
    def __init__(self, settings: Settings, input_path: Path, output: OutputFile) -> None:
        self._settings, self._input_path, self._output = settings, input_path, output

    def run_lines(self, model_argument: str) -> None:
        output = self._output
        line_count = output.index_requests(self._iter_lines())
        if not line_count:
            raise StartError(f"{self._input_path} has no requests")
        if resumed_count := output.resume_results():
            self._check_earlier_models(model_argument)
            _print_status(f"Resuming: {resumed_count} of {line_count} requests are complete.")

        line_counts = Counter[str]()  # by the argument that loads their model
        for line in self._iter_pending_lines():
            source = model_argument or line.read_model_name()
            if line.error or not source:
                error = line.error or make_missing_parameter_error("model")
                output.append_result(line, format_rejection(line, error))
            elif source in line_counts or len(line_counts) < _MAX_MODELS:
                line_counts[source] += 1
            else:
                error = ApiError.invalid(f"The file names more than {_MAX_MODELS} models.", "model")
                output.append_result(line, format_rejection(line, error))
        is_required = bool(model_argument) or (len(line_counts) == 1 and not resumed_count)
        for source, count in line_counts.items():
            lines = (
                line
                for line in self._iter_pending_lines()
                if not line.error and (model_argument or line.read_model_name()) == source
            )
            self._run_model(source, lines, count, is_required=is_required)
        self._report_results(line_count)

    def _check_earlier_models(self, model_argument: str) -> None:
        """Raise StartError if a completed line would now run on other weights."""

        @cache
        def find_digest(source: str) -> str | None:
            try:
                return self._compute_digest(source)
            except StartError as cause:
                if model_argument:
                    raise StartError(_format_load_error(source, cause)) from None
                return None  # The model was deleted, and the lines of other models can still run.

        for line in self._iter_lines():
            if earlier_digest := self._output.get_weights_digest(line):
                source = model_argument or line.read_model_name() or ""
                if find_digest(source) not in (None, earlier_digest):
                    raise StartError(
                        f"{self._output.path} has a result for line {line.number} from a model "
                        f"whose weights, precision or adapters differ from {quote_text(source)}; "
                        "resume with that model, or choose another OUT"
                    )

    def _compute_digest(self, source: str) -> str:
        settings = replace(self._settings, models=source)
        return compute_weights_digest(get_only_assignment(settings).weights)

    def _run_model(
        self, source: str, lines: Iterator[InputLine], line_count: int, *, is_required: bool
    ) -> None:
        """Unless the model `is_required`, a failure to load it fails only its lines."""
        try:
            runner = LocalRunner(replace(self._settings, models=source))
            digest = self._compute_digest(source)
        except StartError as cause:
            message = _format_load_error(source, cause)
            if is_required:
                raise StartError(f"{message} (--model NAME=MODEL maps a name)") from None
            error = ApiError(404, message, "model_not_found", "model")
            for line in lines:
                self._output.append_result(line, format_response(line, None, error))
            return
        _print_status(f"Running {line_count} requests on {runner.model_name}: {runner.summary}")
        with runner, track_progress("requests", line_count, None) as advance_bar:
            next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
            for done_count, token_count in enumerate(self._run_requests(runner, lines, digest), 1):
                advance_bar(token_count)
                if time.monotonic() >= next_log_time and not sys.stderr.isatty():
                    next_log_time = time.monotonic() + _LOG_INTERVAL_SECONDS
                    _print_status(f"{done_count}/{line_count} requests")

    def _run_requests(
        self, runner: LocalRunner, lines: Iterator[InputLine], weights_digest: str
    ) -> Iterator[int]:
        """Yield each request's number of output tokens, once its result is in the file."""
        try:
            for line, body in runner.run_requests((line, line.url, line.body) for line in lines):
                self._output.append_result(line, format_response(line, None, body), weights_digest)
                usage = {} if isinstance(body, ApiError) else body["usage"]
                yield usage.get("completion_tokens") or usage.get("output_tokens", 0)
        except RuntimeError as error:
            raise StartError(f"{error}; run the same command to resume") from None

    def _report_results(self, line_count: int) -> None:
        failed_count = 0
        for message in self._output.sort_results():
            failed_count += 1
            if failed_count <= _MAX_PRINTED_ERRORS:
                _print_status(message if message.isprintable() else repr(message))
        summary = f"{line_count - failed_count} completed and {failed_count} failed"
        if failed_count == line_count:
            raise StartError(f"{summary}; see {self._output.path}")
        _print_status(f"Wrote {self._output.path}: {summary}.")

    def _iter_pending_lines(self) -> Iterator[InputLine]:
        return filter(self._output.is_pending, self._iter_lines())

    def _iter_lines(self) -> Iterator[InputLine]:
        with self._input_path.open("rb") as file:
            chunks = iter(partial(file.read, CHUNK_BYTES), b"")
            yield from iter_input_lines(chunks, ENDPOINTS, self._settings.max_body_mib)


def _format_load_error(source: str, cause: StartError) -> str:
    return f"cannot load the model {quote_text(source)}: {cause}"


def _print_status(message: str) -> None:
    print(message, file=sys.stderr)
