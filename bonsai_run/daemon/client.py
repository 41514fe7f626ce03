"""`--keep-alive`: a call's side of a kept model. It imports neither NumPy nor the driver."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bonsai_run import system
from bonsai_run.cli import signals
from bonsai_run.cli.frontend import (
    AnswerFrontend,
    AnswerOutcome,
    Description,
    ItemOutcome,
    JobFrontend,
)
from bonsai_run.daemon import protocol, transport
from bonsai_run.daemon.protocol import Connection, ConnectionClosed, Done, Message, OpenCall
from bonsai_run.errors import BonsaiError, Json, about, warn
from bonsai_run.files.identity import stamp_of
from bonsai_run.options.request import Request
from bonsai_run.options.settings import FilePath, Settings

# These variables can change an answer, so calls share a daemon only if they agree on them.
_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "CUDA_DEVICE_ORDER",
    "BONSAI_GPU_LIMITS",
    "BONSAI_SELF_TEST",
    "TZ",
)
_PATH_OPTIONS = ("kv_mean_center", "prompt_cache", "draft_model", "lookup_cache")
_CONNECT_ATTEMPTS = 3  # A daemon may be leaving just as a call reaches it.
_started_daemons: list[object] = []  # Dropping one would make Python warn that it still runs.


def _absolute(path: FilePath) -> str:
    """Resolves a path's folder. A link's own name stays, because OpenAI's answers show it."""
    folder, name = os.path.split(os.path.expanduser(path))
    return os.path.join(os.path.realpath(folder), name)


def _with_absolute_paths(options: Json) -> Json:
    paths = {name: options[name] for name in _PATH_OPTIONS if options.get(name) is not None}
    return options | {name: _absolute(path) for name, path in paths.items()}


def file_stamps(file: str, settings: Settings) -> list[list[int]]:
    """Returns the stamps of the files that a daemon reads once, when it loads the model."""
    adapters = (path for path, _ in settings.lora)
    paths = (file, settings.kv_mean_center, settings.speculation.draft_model, *adapters)
    return [stamp_of(os.stat(os.path.expanduser(path))) for path in paths if path]


def _start_daemon(path: str) -> None:
    import subprocess

    module_folders = (os.path.dirname(transport.PACKAGE_FOLDER), *sys.path[1:])

    def spawn(**options: Any) -> subprocess.Popen[bytes]:
        # The daemon outlives this call, so it must hold none of the call's streams or folders.
        process = subprocess.Popen(
            [sys.executable, "-m", "bonsai_run.daemon.server", path],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=Path(sys.executable).anchor,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, module_folders))},
            **options,
        )
        _started_daemons.append(process)
        return process

    with about("cannot keep the model", OSError):
        transport.start_daemon(path, spawn)


def _connect_or_start(path: str) -> Connection | None:
    connection = transport.connect(path)
    if connection:
        return connection
    with transport.directory_lock():
        connection = transport.connect(path)  # Another call may have started one meanwhile.
        if connection:
            return connection
        _start_daemon(path)
        return transport.connect(path)


def _receive(connection: Connection) -> Message:
    """Returns the daemon's next message. Its warnings are shown, and its failure is raised."""
    while True:
        message = connection.receive()
        if isinstance(message, protocol.Failure):
            raise message.as_error()
        if not isinstance(message, protocol.ShowWarning):
            return message
        warn(message.message)


def _call_job_frontend(frontend: JobFrontend, message: Message) -> Message:
    """Makes the call that a message stands for, and returns the reply."""
    match message:
        case protocol.GetItem(wait):
            return frontend.next_item(wait)
        case protocol.Stepped():
            frontend.on_step()
        case ItemOutcome():
            frontend.write(message)
        case protocol.ShowProgress(activity, fraction):
            frontend.progress(activity, fraction)
        case protocol.Resume(job_identity):
            frontend.resume(job_identity)
        case Description():
            frontend.ready(message)
        case _:
            raise ConnectionClosed
    return Done()


class DaemonBackend:
    """A `frontend.Backend` that passes each call to a daemon, over a connection of its own.

    Making one raises OSError if one of the model's files is missing.
    """

    def __init__(self, model_name: str, settings: Settings, keep_alive: float) -> None:
        file = _absolute(system.model_path(model_name))
        options = _with_absolute_paths(asdict(settings))
        options["speculation"] = _with_absolute_paths(options["speculation"])
        options["lora"] = [[_absolute(path), scale] for path, scale in settings.lora]
        self._opening = OpenCall(file, options, file_stamps(file, settings), keep_alive)
        self._has_cache_files = settings.has_cache_files

    def _open_call(self) -> Connection:
        """Returns a connection to a daemon that has taken this call."""
        opening = self._opening
        variables = [os.environ.get(name) for name in _VARIABLES]
        path = transport.socket_path([opening.file, opening.settings, opening.stamps, variables])
        for _ in range(_CONNECT_ATTEMPTS):
            connection = _connect_or_start(path)
            if not connection:
                continue
            with suppress(ConnectionClosed):
                connection.send(opening)
                connection.expect(Done)
                return connection
            connection.close()
        raise BonsaiError(
            "the process that was to keep the model does not start; use `keep_alive=0`"
        )

    @contextmanager
    def _call(self, call: Message) -> Iterator[Connection]:
        with closing(self._open_call()) as connection:
            try:
                connection.send(call)
                yield connection
            except ConnectionClosed as error:
                raise BonsaiError(
                    "the process that kept the model has ended; run the command again"
                ) from error
            except BaseException:
                if self._has_cache_files:  # As in a plain run, they are written before the exit.
                    connection.hang_up(signals.GRACE_SECONDS)
                raise

    def check_rules(self, request: Request) -> None:
        """Refuses a broken schema, grammar or tool, without importing their code here."""
        with self._call(protocol.CheckRules(request.as_keywords())) as connection:
            _receive(connection)

    def answer(
        self, frontend: AnswerFrontend, request: Request, wants_logits: bool, is_watched: bool
    ) -> AnswerOutcome:
        call = protocol.RunAnswer(request.as_keywords(), wants_logits, is_watched)
        with self._call(call) as connection:
            while True:
                match _receive(connection):
                    case protocol.ShowText(piece):
                        frontend.text(piece)
                    case protocol.ShowThinking(text):
                        frontend.thinking(text)
                    case protocol.WriteLogits(vocabulary, floats):
                        frontend.logits(vocabulary, floats)
                    case protocol.ShowProgress(activity, fraction):
                        frontend.progress(activity, fraction)
                    case Description() as description:
                        frontend.ready(description)
                    case AnswerOutcome() as outcome:
                        return outcome
                    case _:
                        raise ConnectionClosed

    def job(
        self,
        frontend: JobFrontend,
        shared: Request,
        source: str,
        parallel: int | None,
        has_output_file: bool,
    ) -> None:
        """Runs a job. A first signal is sent on as a reply, so the finished items still arrive."""
        call = protocol.RunJob(shared.as_keywords(), source, parallel, has_output_file)
        interrupt: KeyboardInterrupt | None = None
        with self._call(call) as connection, signals.uninterrupted():
            while True:
                try:
                    message = _receive(connection)
                except BonsaiError:
                    if interrupt:  # This failure is only the daemon's report of the interrupt.
                        raise interrupt from None
                    raise
                if isinstance(message, Done):
                    break
                try:
                    with signals.interruptible():
                        reply = _call_job_frontend(frontend, message)
                except KeyboardInterrupt as error:
                    if interrupt:
                        raise
                    interrupt = error
                    reply = protocol.Interrupted()
                connection.send(reply)
            if interrupt:
                raise interrupt
