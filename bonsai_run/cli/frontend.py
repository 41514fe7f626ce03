"""The interface between the two halves of the main command. It imports nothing heavy.

A frontend owns the caller's streams and files. A backend works on the model, in the caller's
process or in a daemon. The records here hold only JSON's values, so that they can cross a socket.
"""

from typing import NamedTuple, Protocol

from bonsai_run.errors import Json
from bonsai_run.options.request import Request


class Description(NamedTuple):
    """What `-v` says once the model is ready."""

    model: str
    settings: str


class AnswerOutcome(NamedTuple):
    result: Json  # The object of `--json`.
    is_cut_by_user: bool
    vram_in_use: int | None
    given_up: str  # What the model did without to save VRAM, if that changed during the answer.


class Item(NamedTuple):
    """One line, row or file of a job."""

    place: int  # Its index among the job's items.
    name: int | str  # A line's number, or a file's path.
    text: str
    failure: str = ""  # Why it could not be read.


class NoItem(NamedTuple):
    """Stands in for a job's next item."""

    is_end: bool  # If False, the next item has not arrived yet.


class ItemOutcome(NamedTuple):
    place: int
    result: Json  # The object that is written for the item.
    error: str | None  # What the user is told. A blank line has none, though it has no answer.
    has_answer: bool = False
    token_count: int = 0
    is_cut_by_user: bool = False
    has_line_limit: bool = False  # True if the item's own line set `max_tokens`.
    has_met_limit: bool = False


class AnswerFrontend(Protocol):
    """Is told of one answer as it is made."""

    def progress(self, activity: str, fraction: float) -> None: ...
    def ready(self, description: Description) -> None: ...
    def thinking(self, text: str) -> None: ...
    def text(self, piece: str) -> None: ...
    def logits(self, vocabulary: int, floats: bytes) -> None: ...


class JobFrontend(Protocol):
    """Supplies a job's items, and takes their outcomes in order."""

    def progress(self, activity: str, fraction: float) -> None: ...
    def ready(self, description: Description) -> None: ...
    def on_step(self) -> None: ...
    def write(self, outcome: ItemOutcome) -> None: ...

    def resume(self, job_identity: str) -> None:
        """Checks the output file against all that decides the job's answers."""

    def next_item(self, wait: bool) -> Item | NoItem:
        """Returns the next item. Unless `wait` is set, it does not wait for one to arrive."""


class Backend(Protocol):
    """Runs requests on a model."""

    def answer(
        self, frontend: AnswerFrontend, request: Request, wants_logits: bool, is_watched: bool
    ) -> AnswerOutcome:
        """Runs one request. An answer that ends badly is still shown, and has an `error`.

        `is_watched` says that the user will see statistics.
        """

    def job(
        self,
        frontend: JobFrontend,
        shared: Request,
        source: str,
        parallel: int | None,
        has_output_file: bool,
    ) -> None:
        """Runs a job. `source` is "batch", "lines", "rows" or "each", after its option."""
