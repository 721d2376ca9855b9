"""The product's own messages, on standard error, above any progress bar."""

import logging
import os
import sys

from tqdm import tqdm

from pepo_rl.system.redaction import redacted
from pepo_rl.system.terminal import printable


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(redacted(record.getMessage())), file=sys.stderr)


def show_messages() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for package in ("pepo_rl", "pepo_workers", "pepo_launch"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO)
