"""Ctrl-C and SIGTERM end a command within a second, and leave no half-written file."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from spcli.io.files import remove_unfinished_writes

_SECONDS_TO_HEAR = 0.7


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """A signal unwinds the stack, so that files, locks and a cluster are left in order.

    Python runs a handler only between its own instructions. If another library's native call
    holds the main thread for too long, a watching thread ends the process instead.
    """
    heard = threading.Event()

    def unwind(number: int, frame: FrameType | None) -> None:
        heard.set()
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def watch() -> None:
        while arrived := os.read(reading_end, 1):
            if signal.getsignal(arrived[0]) is unwind and not heard.wait(_SECONDS_TO_HEAR):
                remove_unfinished_writes()
                os._exit(128 + arrived[0])
        os.close(reading_end)

    numbers = [signal.SIGTERM]
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:  # As in a shell's background job.
        numbers.append(signal.SIGINT)
    reading_end, writing_end = os.pipe()
    os.set_blocking(writing_end, False)
    wakeup_before = signal.set_wakeup_fd(writing_end, warn_on_full_buffer=False)
    handlers_before = {number: signal.signal(number, unwind) for number in numbers}
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        for number, handler in handlers_before.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(wakeup_before)
        os.close(writing_end)
