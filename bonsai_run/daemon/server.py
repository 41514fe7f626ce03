"""The process that keeps a model. Its stdin is its socket, a thread serves each call, and the calls share steps."""

import gc
import os
import select
import socket
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from bonsai_run import system
from bonsai_run.cli.backend import Backend
from bonsai_run.cli.loading import advising, new_model
from bonsai_run.cli.parser import typer_parse
from bonsai_run.cli.read_request import check_rules
from bonsai_run.daemon import transport as sockets
from bonsai_run.daemon.client import FAILURES, stamps_of
from bonsai_run.daemon.protocol import Wire
from bonsai_run.errors import BonsaiWarning, Json, check, message_of
from bonsai_run.options.declare import check_keywords
from bonsai_run.options.request import Request
from bonsai_run.options.sampling import Sampling
from bonsai_run.options.settings import Settings, Speculation

if TYPE_CHECKING:
    from bonsai_run.model import Model

_FIRST_WAIT = 10.0  # seconds, for the call that started it
_LONGEST_WAIT = 3600.0
_caller: ContextVar["_Front"] = ContextVar("caller")


class _Front:
    """Stands in for a caller's front: any method is a message. Bytes can only be a last argument."""

    def __init__(self, wire: Wire, waits: bool) -> None:
        self._wire = wire
        self._waits = waits

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            *rest, data = arguments if arguments and isinstance(arguments[-1], bytes) else (*arguments, b"")
            if not self._waits:
                self._wire.check_open()
            self._wire.send({"call": name, "arguments": rest}, data)
            if not self._waits or name == "warn":
                return None
            if (reply := self._wire.receive()[0]).get("is_interrupted"):
                raise KeyboardInterrupt
            return reply["result"]

        return call


class Holder:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._path: str = listener.getsockname()
        self._inode = os.stat(self._path).st_ino
        self._model: Model | None = None
        self._file = ""
        self._load_warnings: list[str] = []  # which a plain run would give, so each call gets them
        self._calls = 0
        self._seconds = 0.0  # that the last call asked for
        self._deadline = time.monotonic() + _FIRST_WAIT
        self._is_leaving = False
        self._lock = threading.Lock()
        self._opening = threading.Lock()
        self._woken, self._waker = socket.socketpair()

    def on_warning(self, warning: object, _kind: type, source: str, *_: object) -> None:
        if os.path.basename(source) == "loader.py":
            self._load_warnings.append(str(warning))
        if caller := _caller.get(None):
            with suppress(BrokenPipeError):  # a step may be under way, which other calls share
                caller.warn(str(warning))

    def _status(self) -> Json | None:
        model = self._model
        device, vram = (model.loader.device, model.vram) if model else (None, None)
        left = self._seconds if self._calls else max(0, self._deadline - time.monotonic())
        status = {"file": self._file, "pid": os.getpid(), "vram_bytes": vram and sum(vram), "running": self._calls}
        return status | {"seconds_left": round(left, 1), "card": device and device.bus_id()} if self._file else None

    def _stop(self, if_idle: bool) -> bool:
        with self._lock:
            self._is_leaving |= not (if_idle and self._calls)
            return self._is_leaving

    def _open(self, key: Json) -> "Model":
        with self._opening:
            for warning in self._load_warnings:
                _caller.get().warn(warning)
            if not self._model:
                options = key["settings"] | {"speculation": Speculation(**key["settings"]["speculation"])}
                system.warm_up((settings := Settings(**options)).device)
                model = new_model(key["file"], settings)
                check((stamps_of(key) == key["stamps"], f"{key['file']} has just been replaced; run the command again"))
                self._model = model
            return self._model

    def _answer(self, wire: Wire, key: Json) -> Any:
        wire.send({})  # from here on, the caller does not try again
        name, (keywords, *others) = (message := wire.receive()[0])["call"], message["arguments"]
        _caller.set(front := _Front(wire, waits=name == "job"))
        keywords = check_keywords(keywords, Request, Sampling)
        if name == "check":
            return check_rules(keywords)
        model = self._open(key)
        try:
            with advising(model, is_kept=True):
                backend = Backend(model, is_kept=True)
                return {"answer": backend.answer, "job": backend.job}[name](front, keywords, *others)  # type: ignore[operator]
        finally:
            model.save()

    def _take_call(self, wire: Wire, key: Json, seconds: float) -> Any:
        with self._lock:
            if self._is_leaving:
                raise BrokenPipeError
            self._calls += 1
            self._file = key["file"]
            self._seconds = seconds
        try:
            return self._answer(wire, key)
        finally:
            with self._lock:
                self._calls -= 1
                self._deadline = time.monotonic() + (seconds if self._model else min(seconds, _FIRST_WAIT))

    def _serve(self, wire: Wire) -> None:
        questions: dict[str, Callable[..., Any]] = {
            "open": lambda *arguments: self._take_call(wire, *arguments),
            "parse": typer_parse,
            "status": self._status,
            "stop": self._stop,
        }
        with closing(wire), suppress(BrokenPipeError):
            try:
                message = wire.receive()[0]
                wire.send({"result": questions[message["call"]](*message["arguments"])})
            except BrokenPipeError:
                pass
            except BaseException as error:
                kind = next((name for name, own in FAILURES.items() if isinstance(error, own)), "BonsaiError")
                wire.send({"failure": kind, "message": message_of(error)})
        self._waker.send(b"\0")

    def _wait(self) -> float | None:
        """The seconds until it is next due to look at the clock, or None once it is to leave."""
        with self._lock:
            left = _LONGEST_WAIT if self._calls else self._deadline - time.monotonic()
            self._is_leaving |= left <= 0
            return None if self._is_leaving else min(left, _LONGEST_WAIT)

    def run(self) -> None:
        """Those who have connected but have not been answered when it leaves try again."""
        while (seconds := self._wait()) is not None:
            ready = select.select([self._listener, self._woken], [], [], seconds)[0]
            if self._woken in ready:
                self._woken.recv(4096)
            if self._listener in ready:
                threading.Thread(target=self._serve, args=[Wire(self._listener.accept()[0])], daemon=True).start()
        with sockets.locked():
            if os.stat(self._path).st_ino == self._inode:
                os.unlink(self._path)


def main() -> None:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()  # until the model is open
    try:
        holder = Holder(socket.socket(fileno=0))
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", BonsaiWarning)
        warnings.showwarning = holder.on_warning  # type: ignore[assignment]
        holder.run()
    finally:
        os._exit(0)  # each call has saved its caches, and the driver frees the VRAM


if __name__ == "__main__":
    main()
