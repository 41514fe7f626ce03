"""The Python API: load a model, generate from it, and close it."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from bonsai_run.engine import WIDE_ROWS, ContextNeed, Progress, Vram, ignore
from bonsai_run.errors import BonsaiError, Json, OutOfMemoryError, UsageError, message_of
from bonsai_run.generate import Generation, GenerationQueue, GenerationSource
from bonsai_run.loader import Loader
from bonsai_run.options.batch_line import request_for_line
from bonsai_run.options.declare import Option, is_list, normalise_keywords, whole_number
from bonsai_run.options.request import DEFAULT_TOKENS, Request
from bonsai_run.options.sampling import Sampling
from bonsai_run.options.settings import FilePath, Settings
from bonsai_run.scheduler.prefix_cache import SnapshotPolicy
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Consumer
from bonsai_run.speculate.drafters import SharedDrafters
from bonsai_run.text.answer import Answer
from bonsai_run.text.prompt import Prompt, check_template, encode_prompt
from bonsai_run.text.rules import rules_of
from bonsai_run.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bonsai_run.scoring import Score

LONG_TEXT = 20_000  # From this many characters, tokenising is worth hiding behind the upload.
_SHORT_UPLOAD_SECONDS = 0.1  # Few uploads are quicker, so work of this length delays few jobs.
_MAX_MEAN_TOKEN_LENGTH = 8  # Few texts have more characters than this to a token.

T = TypeVar("T")


def _find_model(path: FilePath | None, hf_repo: str | None) -> FilePath:
    if path is not None and hf_repo is not None:
        raise UsageError("give either a path or hf_repo, not both")
    if hf_repo is not None:
        from bonsai_run.files.hub import download

        return download(hf_repo, show_progress=False)
    path = os.environ.get("BONSAI_MODEL_PATH") if path is None else path
    if not path:
        raise UsageError("give a model: a path, hf_repo, or $BONSAI_MODEL_PATH")
    return path


class Model:
    """A model's file, with the engine and scheduler that run it. Threads may share a model.

    The header is checked at once. The weights are loaded on first use, when the context's size is
    known. `docs/python.md` describes the keywords of each method.
    """

    def __init__(
        self, path: FilePath | None = None, *, hf_repo: str | None = None, **settings: Any
    ) -> None:
        self.settings = Settings(**normalise_keywords(settings, Settings))
        self.loader = Loader(_find_model(path, hf_repo), self.settings)
        self.checkpoint = self.loader.checkpoint
        speculation = self.settings.speculation
        self.drafters = SharedDrafters(speculation, self.checkpoint, self.loader.drafter)
        self.scheduler = Scheduler(self.loader.load, self.drafters, self.settings.context)
        self.context = self.settings.context or self.checkpoint.config.context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.metadata, self.checkpoint.config.vocabulary)

    @property
    def vram(self) -> Vram | None:
        """The bytes that the model holds on the GPU, or None while it holds none."""
        engine = self.scheduler.engine
        return engine.vram() if engine else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_class: type[BaseException] | None, *_: object) -> None:
        # Writing a prompt cache may take seconds, which Ctrl-C should not wait for.
        is_interrupted = error_class is not None and issubclass(error_class, KeyboardInterrupt)
        self.close(saves=not is_interrupted)

    def close(self, saves: bool = True) -> None:
        """Frees the GPU, and writes the lookup cache and, if `saves` is set, the prompt cache."""
        with ExitStack() as stack:
            stack.callback(self.drafters.save)
            stack.callback(self.loader.close)
            self.scheduler.close(saves)

    def sampling(self, **options: Any) -> Sampling:
        """Returns a `Sampling` with the command's defaults: the file's advice and a random seed."""
        request = Request().with_options(normalise_keywords(options, Sampling))
        return request.with_model_defaults(self.checkpoint.metadata).sampling

    def generate(self, prompt: str | Sequence[int] | Sequence[Json], **options: Any) -> Generation:
        """Answers text, token ids or messages."""
        request = Request.from_keywords(options | {"prompt": prompt})
        return self.start(request, while_loading=request.text_length > LONG_TEXT)

    def generate_many(
        self, requests: Iterable[Any], *, parallel: int | None = None, **options: Any
    ) -> Iterator[Generation]:
        """Answers many requests together, and yields their finished generations in order.

        A request is a prompt, or a dict with a prompt and options of its own.
        """
        if not is_list(requests):
            raise UsageError("generate_many takes a list of requests")
        shared = Request.from_keywords(options)
        if parallel is not None:
            parallel = Option(whole_number(1)).normalise("parallel", parallel)
        items = iter(requests)

        def next_generation(_wait: bool) -> Generation:
            item = next(items)
            line = item if isinstance(item, dict) else {"prompt": item}
            return self.prepare_or_fail(partial(request_for_line, shared, line))

        return iter(self.start_many(shared, next_generation, parallel))

    def score(self, pairs: Iterable[Any]) -> Iterator["Score"]:
        """Yields how likely each continuation is after its context, in order.

        Each part of a pair is token ids, or text that is read as a raw prompt is.
        """
        from bonsai_run.scoring import PairScorer

        if not is_list(pairs):
            raise UsageError("score takes a list of pairs")
        return PairScorer(self.scheduler, self.tokenizer, self.context).score(iter(pairs))

    # The methods below are not public. The command's backend uses them too.

    def save_caches(self) -> None:
        """Writes the prompt cache and the lookup cache, as closing would."""
        if self.settings.has_cache_files:
            self.scheduler.save_caches()

    def prepare(
        self,
        request: Request,
        progress: Progress = ignore,
        snapshots: SnapshotPolicy = SnapshotPolicy.ALL,
    ) -> Generation:
        """Tokenises a request, and returns its generation, which is not scheduled yet.

        Whatever can be refused without the weights is refused here.
        """
        request = request.with_model_defaults(self.checkpoint.metadata)
        tokenizer = self.tokenizer
        if request.must_call and not request.tools:
            raise UsageError("`tool_choice` needs `tools`")
        request.check_samples()
        rules = rules_of(request)
        prompt = encode_prompt(request, tokenizer, self.context, rules.instruction)
        if request.n > 1 and snapshots is SnapshotPolicy.NONE:  # The answers share the prompt.
            snapshots = SnapshotPolicy.SHARED_ONLY
        answers = (
            Answer(request.for_sample(i), prompt, tokenizer, rules) for i in range(request.n)
        )
        generation = Generation(next(answers), self.context, progress, snapshots)
        self._check_fits(len(prompt.tokens), generation.task.need.least)
        generation.later_samples = [
            Generation(answer, self.context, ignore, snapshots) for answer in answers
        ]
        return generation

    def _check_fits(self, prompt_length: int, least_context: int) -> None:
        if least_context <= self.context:
            return
        could_fit = least_context <= self.checkpoint.config.context
        remedy = "raise `context` or shorten it" if could_fit else "shorten it"
        note = " and the answer must fit too" if prompt_length <= self.context else ""
        raise BonsaiError(
            f"the prompt has {prompt_length} tokens but the context holds {self.context}{note}; "
            f"{remedy}"
        )

    def prepare_or_fail(self, make_request: Callable[[], Request]) -> Generation:
        """Prepares one item of a job. An error becomes the generation's, so it fails alone."""
        try:
            return self.prepare(make_request())
        except Exception as error:
            generation = Generation(Answer(Request(), Prompt([]), self.tokenizer), self.context)
            # The error itself would keep the item's text alive, through its traceback.
            generation.task.fail(BonsaiError(message_of(error)))
            return generation

    def _load_during(self, work: Callable[[], T], need: ContextNeed, progress: Progress) -> T:
        """Loads the weights, does the work while they upload, and returns the work's result."""
        work_once = cache(work)
        try:
            self.scheduler.load(need, progress, overlap=work_once)
        except OutOfMemoryError:
            work_once()  # If the request itself is refused, that is the more useful message.
            raise
        return work_once()

    def _prepare_while_loading(
        self, request: Request, progress: Progress, snapshots: SnapshotPolicy
    ) -> Generation:
        """Tokenises while the weights upload. Doing it first would delay the upload."""
        fewest_prompt_tokens = request.text_length // _MAX_MEAN_TOKEN_LENGTH
        wanted = min(fewest_prompt_tokens + request.token_limit, self.context)
        need = ContextNeed(
            1,
            wanted,
            min(request.n, WIDE_ROWS),
            likely_prompt=request.likely_tokens,
        )
        prepare = partial(self.prepare, request, progress, snapshots)
        return self._load_during(prepare, need, progress)

    def start(
        self,
        request: Request,
        progress: Progress = ignore,
        *,
        snapshots: SnapshotPolicy = SnapshotPolicy.ALL,
        while_loading: bool = False,
        expects_others: bool = False,
    ) -> Generation:
        """Loads the weights if need be, and schedules one request.

        With `while_loading`, the request is tokenised during the upload and not before it. With
        `expects_others`, its sequence takes memory only as it grows.
        """
        if while_loading and not self.scheduler.engine:
            generation = self._prepare_while_loading(request, progress, snapshots)
        else:
            generation = self.prepare(request, progress, snapshots)
            self.scheduler.load(
                generation.task.need._replace(sequences=min(request.n, WIDE_ROWS)), progress
            )
        generation.schedule(self.scheduler, Consumer(expects_others=expects_others))
        return generation

    def start_many(
        self,
        shared: Request,
        source: GenerationSource,
        parallel: int | None,
        progress: Progress = ignore,
        while_loading: bool = False,
    ) -> GenerationQueue:
        """Loads the weights for a job, and returns the queue that runs its items.

        What would fail every item fails once, here: a bad schema or template, or too little VRAM.
        With `while_loading`, the first items are tokenised during the upload. That holds the step
        lock, so the source must then neither block nor use this model's engine.
        """
        queue = GenerationQueue(self.scheduler, source, Consumer(parallel, expects_others=True))

        def check_shared() -> None:
            check_template(shared, self.tokenizer)
            rules_of(shared)

        def read_first_items() -> None:
            check_shared()
            queue.read_ahead(_SHORT_UPLOAD_SECONDS, may_wait=False)

        sequences = min(parallel or WIDE_ROWS, WIDE_ROWS)
        shared_tokens = min(shared.likely_tokens, self.context)
        need = ContextNeed(1, min(DEFAULT_TOKENS, self.context), sequences, shared_tokens)
        if while_loading:
            self._load_during(read_first_items, need, progress)
        else:
            check_shared()
            self.scheduler.load(need, progress)
        return queue


load = Model
