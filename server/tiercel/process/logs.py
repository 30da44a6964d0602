"""Logging as JSON lines, or as plain text on a terminal. API keys are always redacted."""

import json
import logging
import re
import sys
import warnings
from datetime import UTC, datetime

_API_KEY_PATTERN = re.compile(r"(tk_[0-9a-f]{12}_)[\w-]+")


def redact_keys(text: str) -> str:
    return _API_KEY_PATTERN.sub(r"\1...", text)


class LogFormatter(logging.Formatter):
    """Formats a record's message and its structured fields, passed as `extra={"fields": ...}`."""

    def __init__(self) -> None:
        super().__init__()
        self._is_terminal = sys.stderr.isatty()

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            name: value
            for name, value in getattr(record, "fields", {}).items()
            if value is not None
        }
        if self._is_terminal:
            pairs = (f" {name}={json.dumps(value)}" for name, value in fields.items())
            return redact_keys(super().format(record) + "".join(pairs))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        base_fields = {
            "time": time,
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        return redact_keys(json.dumps(base_fields | fields))


def configure_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("tiercel").setLevel(logging.INFO)
    # Clients could otherwise fill the log with warnings about their files' sizes and metadata.
    warnings.filterwarnings("ignore", module=r"PIL\.")
