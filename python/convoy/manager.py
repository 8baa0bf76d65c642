"""A libconvoy manager: its options, errors, callbacks and futures. It knows nothing of PyTorch."""

import atexit
import logging
import os
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

from convoy._native import ffi, lib
from convoy.errors import ConvoyError, Departure

logger = logging.getLogger("convoy")

_LEVELS = {
    lib.CONVOY_LOG_DEBUG: logging.DEBUG,
    lib.CONVOY_LOG_INFO: logging.INFO,
    lib.CONVOY_LOG_WARNING: logging.WARNING,
    lib.CONVOY_LOG_ERROR: logging.ERROR,
}
_OWN_OPTIONS = {
    "size",
    "steps",
    "rank",
    "ranks",
    "log_level",
    "log",
    "log_context",
    "while_waiting",
    "waiting_context",
}
_OPTION_TYPES = {
    name: field.type for name, field in ffi.typeof("convoy_options").fields if name not in _OWN_OPTIONS
}


def _status_name(status: int) -> str:
    return str(ffi.string(lib.convoy_status_name(status)).decode())


def _convert_option(name: str, value: object) -> object:
    if name not in _OPTION_TYPES:
        raise TypeError(f"there is no option {name!r}; there are {', '.join(_OPTION_TYPES)}")
    if _OPTION_TYPES[name].kind == "pointer":
        if isinstance(value, str | os.PathLike) and b"\0" not in os.fsencode(value):
            return ffi.new("char[]", os.fsencode(value))
        raise TypeError(f"the option {name} must be text, but it is {value!r}")
    if isinstance(value, int) and 0 <= value < 2**32:
        return value
    raise TypeError(f"the option {name} must be a whole number from 0 to 2**32 - 1, but it is {value!r}")


class Manager:
    """An exception in a callback, Ctrl-C among them, cancels the manager and is raised by the next check."""

    def __init__(self, options: dict[str, object]) -> None:
        self._options = {
            name: _convert_option(name, value) for name, value in options.items() if value is not None
        }
        self._slot = ffi.new("convoy_manager **")
        self._callbacks: list[object] = []
        self._exception: BaseException | None = None
        self._leaving = False
        self._lock = threading.RLock()  # Keeps `leave` on another thread from a manager that is being freed.
        self.in_flight: list[object] = []  # What the library may use until the step is over.

    @property
    def handle(self) -> Any:
        return self._slot[0]

    def callback(self, signature: str, function: Callable[..., object], on_error: int | None = None) -> Any:
        def keep(_kind: type, exception: BaseException, traceback: TracebackType | None) -> None:
            self._exception = self._exception or exception.with_traceback(traceback)
            lib.convoy_cancel(self.handle)

        return ffi.callback(signature, function, error=on_error, onerror=keep)

    def keep_callback(
        self, signature: str, function: Callable[..., object], on_error: int | None = None
    ) -> Any:
        self._callbacks.append(self.callback(signature, function, on_error))
        return self._callbacks[-1]

    def open(self, steps: int, rank: int, ranks: int) -> None:
        def log(_context: object, level: int, line: object) -> None:
            logger.log(_LEVELS[level], "%s", ffi.string(line).decode(errors="replace"))

        options = {
            **self._options,
            "size": ffi.sizeof("convoy_options"),
            "steps": steps,
            "rank": rank,
            "ranks": ranks,
            "log_level": lib.CONVOY_LOG_DEBUG,
            "log": self.keep_callback("convoy_log_function *", log),
            # Running any Python code gives signal handlers their turn.
            "while_waiting": self.keep_callback("void (*)(void *)", lambda _context: None),
        }
        atexit.register(self.close)
        self.check(lib.convoy_open(ffi.new("convoy_options *", options), self._slot))
        if self._leaving:
            self.leave()

    def check(self, status: int) -> int:
        """Returns a status that lets the loop go on or finish, and raises for any other."""
        if self._exception is not None:
            exception, self._exception = self._exception, None
            raise exception
        if status >= lib.CONVOY_INVALID:
            message = ffi.string(lib.convoy_error(self.handle)).decode(errors="replace")
            raise ConvoyError(message or _status_name(status), _status_name(status))
        if status in (lib.CONVOY_LEFT, lib.CONVOY_LATE):
            raise Departure(_status_name(status))
        return status

    def leave(self) -> None:
        with self._lock:
            self._leaving = True
            lib.convoy_leave(self.handle)

    def progress(self) -> Any:
        progress = ffi.new("convoy_progress *", {"size": ffi.sizeof("convoy_progress")})
        lib.convoy_get_progress(self.handle, progress)
        return progress

    def close(self) -> bool:
        """Returns False if the final checkpoint could not be written."""
        with self._lock:
            handle, self._slot[0] = self.handle, ffi.NULL
        if not handle:
            return True
        atexit.unregister(self.close)
        return bool(lib.convoy_close(handle) != lib.CONVOY_SYSTEM)


class Future:
    """A collective under way. Reading its result before the commit means that a failure discards the step."""

    def __init__(self, manager: Manager, handle: Any) -> None:
        self._manager, self._handle = manager, handle
        self._status: int = lib.CONVOY_PENDING

    def _wait(self, timeout_ms: int) -> int:
        if self._handle is None:
            return self._status
        return self._manager.check(lib.convoy_future_wait(self._handle, timeout_ms))

    def wait(self, timeout: float | None = None) -> bool:
        """True once the result is whole, False if the step is lost. TimeoutError after `timeout` seconds."""
        status = self._wait(-1 if timeout is None else max(0, round(timeout * 1000)))
        if status == lib.CONVOY_PENDING:
            raise TimeoutError(f"the collective is not complete after {timeout} s")
        return bool(status == lib.CONVOY_OK)

    def done(self) -> bool:
        return bool(self._wait(0) != lib.CONVOY_PENDING)

    def then(self, function: Callable[[bool], object]) -> None:
        """Calls `function` with what `wait` returns, on the library's thread, before the commit returns."""
        if self._handle is None:
            function(self.wait())
            return

        def continuation(_context: object, status: int) -> None:
            function(status == lib.CONVOY_OK)

        self._manager.in_flight.append(self._manager.callback("convoy_continuation *", continuation))
        self._manager.check(lib.convoy_future_then(self._handle, self._manager.in_flight[-1], ffi.NULL))

    def _settle(self, status: int) -> None:
        """The library's future does not outlive its step."""
        self._handle, self._status = None, status
