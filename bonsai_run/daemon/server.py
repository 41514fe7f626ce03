"""The daemon, which is the process that keeps a model.

Its argument is its entry in the daemons' directory. A thread serves each connection.
"""

import gc
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from bonsai_run import system
from bonsai_run.cli.frontend import Description, Item, ItemOutcome, NoItem
from bonsai_run.cli.loading import advising_on_vram, new_model
from bonsai_run.cli.parser import parse_with_typer
from bonsai_run.daemon import protocol, transport
from bonsai_run.daemon.client import file_stamps
from bonsai_run.daemon.protocol import Connection, ConnectionClosed, Done, Message, OpenCall
from bonsai_run.errors import BonsaiError, BonsaiWarning, Json, LoadWarning
from bonsai_run.options.request import Request
from bonsai_run.options.settings import Settings, Speculation
from bonsai_run.text.rules import rules_of

if TYPE_CHECKING:
    from bonsai_run.model import Model

_SECONDS_WITHOUT_A_MODEL = 10.0  # A daemon that has loaded nothing leaves after at most this long.
_MAX_SLEEP_SECONDS = 3600.0
_ACCEPT_RETRY_SECONDS = 0.02
_SPARE_DESCRIPTORS = 12


def _check_spare_descriptors() -> None:
    """Raises OSError unless a new call would leave enough descriptors for files and imports."""
    with ExitStack() as stack:
        for _ in range(_SPARE_DESCRIPTORS):
            stack.callback(os.close, os.dup(2))


class _RemoteFrontend:
    """Serves as a call's frontend of either kind, by sending a message for each method.

    A job's frontend replies to each message, and so can pass an interrupt on.
    """

    def __init__(self, connection: Connection, is_job: bool) -> None:
        self._connection = connection
        self._is_job = is_job

    def _send(self, message: Message) -> None:
        if not self._is_job:
            self._connection.check_open()
        self._connection.send(message)

    def _call(self, message: Message) -> Message:
        self._send(message)
        reply = self._connection.receive() if self._is_job else Done()
        if isinstance(reply, protocol.Interrupted):
            raise KeyboardInterrupt
        return reply

    def warn(self, message: str) -> None:
        self._send(protocol.ShowWarning(message))

    def progress(self, activity: str, fraction: float) -> None:
        self._call(protocol.ShowProgress(activity, fraction))

    def ready(self, description: Description) -> None:
        self._call(description)

    def thinking(self, text: str) -> None:
        self._call(protocol.ShowThinking(text))

    def text(self, piece: str) -> None:
        self._call(protocol.ShowText(piece))

    def logits(self, vocabulary: int, floats: bytes) -> None:
        self._call(protocol.WriteLogits(vocabulary, floats))

    def resume(self, job_identity: str) -> None:
        self._call(protocol.Resume(job_identity))

    def next_item(self, wait: bool) -> Item | NoItem:
        reply = self._call(protocol.GetItem(wait))
        if not isinstance(reply, Item | NoItem):
            raise ConnectionClosed
        return reply

    def on_step(self) -> None:
        self._call(protocol.Stepped())

    def write(self, outcome: ItemOutcome) -> None:
        self._call(outcome)


_thread_frontend: ContextVar[_RemoteFrontend] = ContextVar("frontend")


class Daemon:
    """Serves connections until the keep-alive time has passed since the last call ended."""

    def __init__(self, path: str) -> None:
        self._listener = transport.Listener(path)
        self._path = path
        self._inode = os.stat(path).st_ino
        self._wake = threading.Event()

        self._model_lock = threading.Lock()  # It is held while the model is opened.
        self._model: Model | None = None
        self._load_warnings: list[str] = []

        self._state_lock = threading.Lock()  # It guards the fields below.
        self._last_call: OpenCall | None = None
        self._call_count = 0
        self._deadline = time.monotonic() + _SECONDS_WITHOUT_A_MODEL
        self._is_leaving = False

    def on_warning(self, warning: Warning | str, *_: object, **__: object) -> None:
        """Sends a warning to the call whose thread raised it."""
        if isinstance(warning, LoadWarning):
            self._load_warnings.append(str(warning))
        frontend = _thread_frontend.get(None)
        if frontend:
            with suppress(BrokenPipeError):  # This thread may be in a step that other calls share.
                frontend.warn(str(warning))

    def _status(self) -> Message:
        if not self._last_call:
            return Done()
        device = self._model.loader.device if self._model else None
        vram = self._model.vram if self._model else None
        seconds_left = max(0, self._deadline - time.monotonic())
        return protocol.Status(
            file=self._last_call.file,
            pid=os.getpid(),
            vram_bytes=sum(vram) if vram else None,
            running=self._call_count,
            seconds_left=round(self._last_call.keep_alive if self._call_count else seconds_left, 1),
            card=device.bus_id() if device else None,
        )

    def _stop(self, only_if_idle: bool) -> Message:
        with self._state_lock:
            if not (only_if_idle and self._call_count):
                self._is_leaving = True
            return Done() if self._is_leaving else protocol.Busy()

    def _open_model(self, opening: OpenCall, frontend: _RemoteFrontend) -> "Model":
        with self._model_lock:
            for warning in self._load_warnings:  # A plain run would give these too.
                frontend.warn(warning)
            if not self._model:
                speculation = Speculation(**opening.settings["speculation"])
                fields: Json = opening.settings | {"speculation": speculation}
                settings = Settings(**fields)
                system.warm_up(settings.device)
                model = new_model(opening.file, settings)
                if file_stamps(opening.file, settings) != opening.stamps:
                    raise BonsaiError(
                        f"{opening.file} has just been replaced; run the command again"
                    )
                self._model = model
            return self._model

    def _run_call(self, connection: Connection, opening: OpenCall) -> Message:
        """Runs the call that follows an `OpenCall`, and returns its last message."""
        call = connection.receive()
        if not isinstance(call, protocol.CheckRules | protocol.RunAnswer | protocol.RunJob):
            raise ConnectionClosed
        frontend = _RemoteFrontend(connection, is_job=isinstance(call, protocol.RunJob))
        _thread_frontend.set(frontend)
        request = Request.from_keywords(call.keywords)
        if isinstance(call, protocol.CheckRules):
            rules_of(request)
            return Done()

        model = self._open_model(opening, frontend)
        # The backend imports NumPy, which must not come before `warm_up`.
        from bonsai_run.cli.backend import ModelBackend

        backend = ModelBackend(model, is_kept=True)
        try:
            with advising_on_vram(model, is_kept=True):
                if isinstance(call, protocol.RunAnswer):
                    return backend.answer(frontend, request, call.wants_logits, call.is_watched)
                backend.job(frontend, request, call.source, call.parallel, call.has_output_file)
                return Done()
        finally:
            model.save_caches()

    @contextmanager
    def _counting_call(self, opening: OpenCall) -> Iterator[None]:
        """Keeps the daemon from leaving during a call, and sets the next deadline after it."""
        with self._state_lock:
            if self._is_leaving:
                raise ConnectionClosed  # The client then starts another daemon.
            self._call_count += 1
            self._last_call = opening
        try:
            yield
        finally:
            seconds = opening.keep_alive
            if not self._model:
                seconds = min(seconds, _SECONDS_WITHOUT_A_MODEL)
            with self._state_lock:
                self._call_count -= 1
                self._deadline = time.monotonic() + seconds
                self._is_leaving |= system.gpu_fault.is_set()  # Only a new process can use it.

    def _last_reply(self, connection: Connection) -> Message:
        match connection.receive():
            case OpenCall() as opening:
                with self._counting_call(opening):
                    connection.send(Done())
                    return self._run_call(connection, opening)
            case protocol.ParseWords(command, words):
                return protocol.ParsedWords(*parse_with_typer(command, words))
            case protocol.GetStatus():
                return self._status()
            case protocol.Stop(only_if_idle):
                return self._stop(only_if_idle)
            case _:
                raise ConnectionClosed

    def _serve(self, connection: Connection) -> None:
        with closing(connection), suppress(BrokenPipeError):
            try:
                connection.send(self._last_reply(connection))
            except BrokenPipeError:
                pass
            except BaseException as error:
                connection.send(protocol.Failure.of(error))
        self._wake.set()  # The deadline may have changed.

    def _seconds_to_sleep(self) -> float | None:
        """Returns how long the main thread may sleep, or None once the daemon is to leave."""
        with self._state_lock:
            left = _MAX_SLEEP_SECONDS if self._call_count else self._deadline - time.monotonic()
            if left <= 0:
                self._is_leaving = True
            return None if self._is_leaving else min(left, _MAX_SLEEP_SECONDS)

    def _accept_all(self) -> None:
        while True:
            try:
                _check_spare_descriptors()
                connection = Connection(self._listener.accept())
            except OSError:  # With few descriptors left, calls wait in line until one ends.
                time.sleep(_ACCEPT_RETRY_SECONDS)
            else:
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def run(self) -> None:
        """Serves connections until it is time to leave. Clients that get no reply try again."""
        threading.Thread(target=self._accept_all, daemon=True).start()
        while (seconds := self._seconds_to_sleep()) is not None:
            self._wake.wait(seconds)
            self._wake.clear()
        with transport.directory_lock():
            if os.stat(self._path).st_ino == self._inode:
                os.unlink(self._path)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # `new_model` turns the collector on again.
    try:
        daemon = Daemon(sys.argv[1])
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", BonsaiWarning)
        warnings.showwarning = daemon.on_warning  # type: ignore[assignment]
        daemon.run()
    finally:
        os._exit(0)  # Each call has saved its caches, and the driver frees the VRAM.


if __name__ == "__main__":
    main()
