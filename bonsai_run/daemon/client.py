"""`--keep-alive`: a call's side of a kept model. It imports neither NumPy nor the driver."""

import os
import socket
import sys
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict
from typing import Any

from bonsai_run import system
from bonsai_run.cli import signals
from bonsai_run.daemon import transport as sockets
from bonsai_run.daemon.protocol import Closed, Wire
from bonsai_run.errors import BonsaiError, Json, OutOfMemoryError, UsageError, about, warn
from bonsai_run.options.settings import FilePath, Settings

FAILURES = {kind.__name__: kind for kind in (UsageError, OutOfMemoryError, BonsaiError)}
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "BONSAI_GPU_LIMITS")
_TRIES = 3  # to reach a holder, which may be leaving at that moment
_DIED = "the process that kept the model has ended; run the command again"


def _absolute(name: FilePath) -> str:
    """It keeps the file's own name, which OpenAI's answers show."""
    folder, own = os.path.split(os.path.expanduser(name))
    return os.path.join(os.path.realpath(folder), own)


def stamps_of(key: Json) -> list[list[int]]:
    """What tells the files that a holder reads from any that replace them."""
    files = (key["file"], key["settings"]["kv_mean_center"], key["settings"]["speculation"]["draft_model"])
    return [[own.st_dev, own.st_ino, own.st_size, own.st_mtime_ns] for own in map(os.stat, filter(None, files))]


def key_of(path: str, settings: Settings) -> Json | None:
    """All that calls must agree in to share a holder. None if a file is missing, which a plain run then reports."""
    options = asdict(settings)
    for own in (options, options["speculation"]):
        files = ("kv_mean_center", "prompt_cache", "draft_model", "lookup_cache")
        own |= {name: _absolute(own[name]) for name in files if own.get(name) is not None}
    key = {"file": _absolute(system.model_path(path)), "settings": options}
    with suppress(OSError):
        return key | {"stamps": stamps_of(key), "variables": [os.environ.get(name) for name in _VARIABLES]}
    return None


def _start_holder(path: str) -> None:
    """Calls can queue at the socket while the holder starts. It gets nothing else of this process."""
    import subprocess

    with suppress(FileNotFoundError):
        os.unlink(path)
    with about("cannot keep the model", OSError), socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen(socket.SOMAXCONN)
        search = os.pathsep.join(map(os.path.abspath, (os.path.dirname(sockets.PACKAGE), *sys.path[1:])))
        subprocess.Popen(
            [sys.executable, "-m", "bonsai_run.daemon.server"],
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env=os.environ | {"PYTHONPATH": search},
            start_new_session=True,
        ).returncode = 0  # nobody waits for it


def _reach(key: Json, seconds: float) -> Wire:
    """A holder that has taken this call, and so stays until it ends."""
    path = sockets.path_for(key)
    for _ in range(_TRIES):
        if not (wire := sockets.connect(path)):
            with sockets.locked():
                if not (wire := sockets.connect(path)):
                    _start_holder(path)
                    wire = sockets.connect(path)
        if wire:
            with suppress(Closed):
                wire.send({"call": "open", "arguments": [key, seconds]})
                wire.receive()
                return wire
            wire.close()
    raise BonsaiError("the process that was to keep the model does not start; use `keep_alive=0`")


class KeptBackend:
    """Stands in for the `Backend` of a holder. Each of its calls has a connection of its own."""

    def __init__(self, key: Json, seconds: float) -> None:
        self._key = key
        self._seconds = seconds

    def check(self, keywords: Json) -> None:
        self._call("check", None, keywords)

    def answer(self, front: object, keywords: Json, *others: Any) -> Any:
        return self._call("answer", front, keywords, *others)

    def job(self, front: object, shared: Json, *others: Any) -> None:
        self._call("job", front, shared, *others)

    def _call(self, name: str, front: object, *arguments: Any) -> Any:
        """A job waits for each reply, and a signal goes back in place of one, so that it can hand over what it has."""
        is_job = name == "job"
        with closing(_reach(self._key, self._seconds)) as wire, signals.uninterrupted() if is_job else nullcontext():
            try:
                wire.send({"call": name, "arguments": arguments})
                return self._serve(wire, front, is_job)
            except Closed as error:
                raise BonsaiError(_DIED) from error
            except BaseException:
                settings = self._key["settings"]
                if settings["prompt_cache"] or settings["speculation"]["lookup_cache"]:  # which it then writes
                    wire.hang_up(signals.PATIENCE)
                raise

    @staticmethod
    def _serve(wire: Wire, front: object, replies: bool) -> Any:
        interrupt: KeyboardInterrupt | None = None
        while "call" in (message := (received := wire.receive())[0]):
            if message["call"] == "warn":
                warn(*message["arguments"])
                continue
            try:
                with signals.interruptible():
                    reply = {
                        "result": getattr(front, message["call"])(*message["arguments"], *filter(None, received[1:]))
                    }
            except KeyboardInterrupt as error:
                if interrupt or not replies:
                    raise
                interrupt, reply = error, {"is_interrupted": True}
            if replies:
                wire.send(reply)
        if interrupt:
            raise interrupt
        if "failure" in message:
            raise FAILURES[message["failure"]](message["message"])
        return message["result"]
