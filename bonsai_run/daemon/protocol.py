"""The messages between a call of the command and the daemon that keeps a model.

A connection starts with one of `GetStatus`, `Stop`, `ParseWords` and `OpenCall`, and each of those
gets one reply. After `OpenCall`, the client sends `CheckRules`, `RunAnswer` or `RunJob`. The daemon
then sends a message for each call of the frontend, and ends with the outcome or a `Failure`.

Messages are named tuples of JSON's values, which are quicker to define than dataclasses.
"""

import json
import struct
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeVar, get_args

from bonsai_run.cli.frontend import AnswerOutcome, Description, Item, ItemOutcome, NoItem
from bonsai_run.errors import BonsaiError, Json, OutOfMemoryError, UsageError, message_of

MAX_MESSAGE_BYTES = 256 << 20  # Enough for the longest prompt, documents and messages, all escaped.
_SIZES = struct.Struct("<II")  # The bytes of a message's JSON, and of the raw data behind it.
_ERROR_CLASSES = (UsageError, OutOfMemoryError, BonsaiError)


class GetStatus(NamedTuple):
    """Asks for a `Status`. A daemon that has taken no call yet replies `Done`."""


class Status(NamedTuple):
    """A line of `ps`."""

    file: str
    pid: int
    vram_bytes: int | None
    running: int
    seconds_left: float
    card: str | None  # The GPU's bus id.


class Stop(NamedTuple):
    """Asks the daemon to leave. It replies `Done`, or `Busy` if it stays."""

    only_if_idle: bool


class Busy(NamedTuple):
    """The daemon stays, because it has calls."""


class ParseWords(NamedTuple):
    """Asks the daemon, which has Typer imported already, for a command line's `ParsedWords`."""

    command: str
    words: list[str]


class ParsedWords(NamedTuple):
    values: Json
    arguments: list[str]


class OpenCall(NamedTuple):
    """Starts a call. Once the daemon has replied `Done`, it stays until the call ends."""

    file: str
    settings: Json
    stamps: list[list[int]]  # They identify the model's files as the client found them.
    keep_alive: float


class CheckRules(NamedTuple):
    """Asks the daemon to refuse a broken schema, grammar or tool, without loading the model."""

    keywords: Json


class RunAnswer(NamedTuple):
    keywords: Json
    wants_logits: bool
    is_watched: bool


class RunJob(NamedTuple):
    keywords: Json
    source: str
    parallel: int | None
    has_output_file: bool


# The next messages stand for the frontends' methods, as do `Description` and `ItemOutcome`. In a
# job, the client replies to each but a warning: with `Done`, an `Item`, `NoItem` or `Interrupted`.


class ShowWarning(NamedTuple):
    message: str


class ShowProgress(NamedTuple):
    activity: str
    fraction: float


class ShowThinking(NamedTuple):
    text: str


class ShowText(NamedTuple):
    piece: str


class WriteLogits(NamedTuple):
    vocabulary: int
    floats: bytes  # These travel as raw data behind the JSON.


class Resume(NamedTuple):
    job_identity: str


class GetItem(NamedTuple):
    wait: bool


class Stepped(NamedTuple):
    """The job has made a step."""


class Interrupted(NamedTuple):
    """The client has got a signal, and wants the job's finished items before it ends."""


class Done(NamedTuple):
    """The reply that carries no value."""


class Failure(NamedTuple):
    """Ends a connection with an error."""

    error_class: str
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        error_class = next(
            (each for each in _ERROR_CLASSES if isinstance(error, each)), BonsaiError
        )
        return cls(error_class.__name__, message_of(error))

    def as_error(self) -> BonsaiError:
        by_name = {each.__name__: each for each in _ERROR_CLASSES}
        return by_name[self.error_class](self.message)


ClientMessage = (GetStatus | Stop | ParseWords | OpenCall | CheckRules | RunAnswer | RunJob) | (
    Item | NoItem | Interrupted | Done
)
DaemonMessage = (
    (Status | Busy | ParsedWords | AnswerOutcome | Done | Failure)
    | (ShowWarning | ShowProgress | Description | ShowThinking | ShowText | WriteLogits)
    | (Resume | GetItem | Stepped | ItemOutcome)
)
Message = ClientMessage | DaemonMessage
_MESSAGE_CLASSES = {each.__name__: each for each in get_args(Message)}
M = TypeVar("M", bound=Message)


class ConnectionClosed(BrokenPipeError):
    """The other end has gone, or has sent something that the protocol does not allow."""


class Channel(Protocol):
    """A stream of bytes in both directions. Any method may raise OSError."""

    def write(self, data: bytes, /) -> None: ...
    def close(self) -> None: ...

    def read(self, size: int, /) -> bytes:
        """Returns that many bytes, or fewer if the other end has hung up."""

    def has_input(self) -> bool:
        """Returns whether the other end has sent something or hung up, without waiting."""

    def hang_up(self, seconds: float) -> None:
        """Stops sending, and waits until the other end has noticed and closed too."""


class Connection:
    """Sends and receives messages over a channel."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def send(self, message: Message) -> None:
        fields: list[object] = list(message)
        data = b""
        if isinstance(message, WriteLogits):
            fields, data = [message.vocabulary], message.floats
        text = json.dumps([type(message).__name__, *fields]).encode()
        if len(text) + len(data) > MAX_MESSAGE_BYTES:
            raise BonsaiError(
                f"this is over a kept model's limit of {MAX_MESSAGE_BYTES >> 20} MiB; "
                "use `keep_alive=0`"
            )
        try:
            self._channel.write(_SIZES.pack(len(text), len(data)) + text + data)
        except OSError as error:
            raise ConnectionClosed from error

    def _read(self, size: int) -> bytes:
        if size > MAX_MESSAGE_BYTES:
            raise ConnectionClosed
        data = self._channel.read(size)
        if len(data) < size:
            raise ConnectionClosed
        return data

    def receive(self) -> Message:
        try:
            text_size, data_size = _SIZES.unpack(self._read(_SIZES.size))
            name, *fields = json.loads(self._read(text_size))
            if data_size:
                fields.append(self._read(data_size))
            message: Message = _MESSAGE_CLASSES[name](*fields)
        except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
            raise ConnectionClosed from error
        return message

    def expect(self, message_class: type[M]) -> M:
        """Receives a message that must be of this class."""
        message = self.receive()
        if not isinstance(message, message_class):
            raise ConnectionClosed
        return message

    def check_open(self) -> None:
        """Raises if the other end has hung up. Only an end that expects no message may call it."""
        with suppress(OSError):
            if not self._channel.has_input():
                return
        raise ConnectionClosed

    def hang_up(self, seconds: float) -> None:
        with suppress(OSError):
            self._channel.hang_up(seconds)

    def close(self) -> None:
        self._channel.close()
