"""Keeps what users sent out of the log."""

import logging
import traceback
from typing import Any

from stagemesh.settings import Settings


def guard_logs(settings: Settings) -> None:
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
