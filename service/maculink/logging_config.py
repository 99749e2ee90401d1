"""Log configuration, as text or JSON. A log identifies a study by its id, never by its patient."""

import json
import logging
import sys
import traceback
import warnings
from datetime import UTC, datetime
from typing import Any

from maculink_models.errors import MaculinkError

_STANDARD_RECORD_ATTRIBUTES = {
    *vars(logging.makeLogRecord({})),
    "message",
    "asctime",
    "color_message",
}
_DISABLED = logging.CRITICAL + 1
_LIBRARY_LOG_LEVELS = {
    # These quote attribute values, including patients' names.
    "pydicom": _DISABLED,
    "pynetdicom": _DISABLED,
    "highdicom": _DISABLED,
    "py.warnings": _DISABLED,
    # Below WARNING, these log complete URLs and headers.
    "httpx": logging.WARNING,
    "httpcore": logging.WARNING,
}


class _RecordFormatter(logging.Formatter):
    def __init__(self, role: str, as_json: bool) -> None:
        super().__init__()
        self._role, self._as_json = role, as_json

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC)
        fields = {
            name: value
            for name, value in vars(record).items()
            if name not in _STANDARD_RECORD_ATTRIBUTES
        }
        if record.exc_info and record.exc_info[1]:
            fields["error"] = describe_error(record.exc_info[1])
            fields["traceback"] = "".join(traceback.format_tb(record.exc_info[2]))
        if self._as_json:
            entry: dict[str, Any] = {
                "time": timestamp.isoformat(timespec="milliseconds"),
                "level": record.levelname.lower(),
                "role": self._role,
                "message": record.getMessage(),
            }
            return json.dumps(entry | fields, default=str)
        traceback_text = fields.pop("traceback", "")
        field_text = "".join(f" {name}={value}" for name, value in fields.items())
        prefix = f"{timestamp.astimezone():%H:%M:%S} {record.levelname:<7} {self._role:<8}"
        return f"{prefix} {record.getMessage()}{field_text}\n{traceback_text}".rstrip()


def describe_error(error: BaseException) -> str:
    """Return a description of `error` that is safe to log.

    A library's message can quote an invalid value, such as a patient's name, so only the type of
    its exception is returned.
    """
    if isinstance(error, MaculinkError):
        return str(error)
    cause = error.strerror if isinstance(error, OSError) else None
    return cause or type(error).__name__


def configure_logging(role: str, log_format: str, level: int = logging.INFO) -> None:
    """Send this process's log to stderr. `log_format` is "text", "json" or "auto"."""
    handler = logging.StreamHandler()
    as_json = log_format == "json" or (log_format == "auto" and not sys.stderr.isatty())
    handler.setFormatter(_RecordFormatter(role, as_json))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("maculink").setLevel(level)
    logging.captureWarnings(True)
    suppress_library_logs()


def suppress_library_logs() -> None:
    """Disable, for the whole process, library output that can contain patient data or secrets."""
    for name, level in _LIBRARY_LOG_LEVELS.items():
        logging.getLogger(name).setLevel(level)
    warnings.filterwarnings("ignore", module=r"(pydicom|pynetdicom|highdicom)(\.|$)")
    # DBOS resets its logger's level, so it needs a filter. Without a handler it would add its
    # own, which bypasses `_RecordFormatter` and prints the messages of exceptions.
    dbos_logger = logging.getLogger("dbos")
    dbos_logger.addFilter(_is_warning_or_higher)
    if not dbos_logger.handlers:
        dbos_logger.addHandler(logging.NullHandler())


def _is_warning_or_higher(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
