"""Turns SIGINT and SIGTERM into exceptions that cannot be lost."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

DEFAULT_HANDLERS = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
_received_signals: list[int] = []


def raise_pending_signal() -> None:
    """Raise a received signal's exception again: MMEngine's bare `except` clauses swallow it."""
    for number in _received_signals:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


def _handle_signal(number: int, frame: Any) -> None:
    _received_signals.append(number)
    raise_pending_signal()


@contextmanager
def handle_signals() -> Iterator[None]:
    """End the block with an exception on SIGINT or SIGTERM, so that cleanup code runs."""
    with ExitStack() as stack:
        for number, default in DEFAULT_HANDLERS.items():
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and signal.getsignal(number) == default:
                stack.callback(_received_signals.clear)
                stack.callback(signal.signal, number, signal.signal(number, _handle_signal))
        stack.callback(raise_pending_signal)
        yield
