"""The log's format, and what is kept out of it."""

import logging
import os
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import msgspec

if TYPE_CHECKING:
    from stagemesh.settings import Settings

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
"""Of the request that the present task works for."""

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        error = self.formatException(record.exc_info) if record.exc_info else record.exc_text
        line = {
            "time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname.lower(),
            "logger": record.name, "message": record.getMessage().encode(errors="replace").decode(),
            "request": request_id.get(), "error": error and error.encode(errors="replace").decode(),
        } | {key: value for key, value in vars(record).items() if key not in _STANDARD}  # fmt: skip
        return msgspec.json.encode({k: v for k, v in line.items() if v is not None}, enc_hook=str).decode()


def quiet_libraries() -> None:
    """Call it before they are imported."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # it warns about valid keys in the published configs
    os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")  # these two warn of torchao's internals, as it is imported
    os.environ.setdefault("TORCH_LOGS", "-torch.utils._pytree")


def configure(settings: "Settings") -> None:
    for name in ("stagemesh", "stagemesh_gateway"):
        logging.getLogger(name).setLevel(settings.log_level.upper())
    if settings.log_format == "json":
        logging.captureWarnings(True)
        for handler in logging.root.handlers:
            handler.setFormatter(_Json())


def guard(settings: "Settings") -> None:
    """From here on an exception is logged as its type and its frames. Its text may quote a prompt."""
    make = logging.getLogRecordFactory()

    def make_without_text(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make(*args, **kwargs)
        if record.exc_info and (error := record.exc_info[1]):
            note = "(STAGEMESH_LOG_ERROR_TEXT=1 shows the errors' text)"
            record.exc_info, record.exc_text = None, _outline(error) + note
        return record

    if not settings.log_error_text:
        logging.setLogRecordFactory(make_without_text)


def _outline(error: BaseException) -> str:
    inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error.__cause__
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{_outline(inner) if inner else ''}{frames}{type(error).__name__}\n"
