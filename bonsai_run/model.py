"""The Python API: load a model, generate from it, close it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, cached_property, partial
from typing import Any, Self

from bonsai_run.engine import WIDE_ROWS, Progress, Vram, ignore
from bonsai_run.errors import BonsaiError, Json, OutOfMemoryError, UsageError, require
from bonsai_run.generate import Batch, Generation, Source
from bonsai_run.loader import Loader
from bonsai_run.options.batch_line import with_line
from bonsai_run.options.declare import Option, check_keywords
from bonsai_run.options.kinds import is_list, whole
from bonsai_run.options.request import DEFAULT_TOKENS, Request, make_request, make_sampling, token_limit
from bonsai_run.options.sampling import Sampling
from bonsai_run.options.settings import FilePath, Settings
from bonsai_run.scheduler.scheduler import Scheduler
from bonsai_run.scheduler.task import Reader
from bonsai_run.speculate.drafters import SharedDrafters
from bonsai_run.text.answer import Answer
from bonsai_run.text.prompt import Prompt, check_template, encode_prompt
from bonsai_run.text.rules import rules_of
from bonsai_run.text.tokenizer import Tokenizer

_LONG_TEXT = 20_000  # characters, from which tokenising is worth hiding behind the upload
_LONG_TOKEN = 8  # characters: few texts have longer tokens on average


class Model:
    """The header is checked at once. The weights go up on first use, when the context's size is known.

    Threads may share it. `docs/python.md` describes the keywords of each method.
    """

    def __init__(self, path: FilePath, **settings: Any) -> None:
        self.loader = Loader(path, own := Settings(**check_keywords(settings, Settings)))
        self.checkpoint = self.loader.checkpoint
        self.drafters = SharedDrafters(own.speculation, self.checkpoint, self.loader.drafter)
        self.scheduler = Scheduler(self.loader.open_pool, self.drafters, own.context)
        self.context = own.context or self.checkpoint.config.context

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.metadata, self.checkpoint.config.vocabulary)

    @property
    def vram(self) -> Vram | None:
        """The bytes that it holds on the GPU."""
        pool = self.scheduler.pool
        return pool.engine.vram() if pool else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.close(saves=not (kind and issubclass(kind, KeyboardInterrupt)))  # a prompt cache may take seconds

    def close(self, saves: bool = True) -> None:
        """Writes the lookup and prompt caches, and gives the GPU's memory back."""
        with ExitStack() as stack:
            stack.callback(self.drafters.save)
            stack.callback(self.loader.close)
            self.scheduler.close(saves)

    def sampling(self, **options: Any) -> Sampling:
        """With the command's defaults: the file's advice, and a random seed."""
        return make_sampling(check_keywords(options, Sampling), self.checkpoint.metadata)

    def generate(self, prompt: str | Sequence[int] | Sequence[Json], **options: Any) -> Generation:
        """Answers text, token ids or messages."""
        return self.start(check_keywords(options | {"prompt": prompt}, Request, Sampling))

    def generate_many(
        self, requests: Iterable[Any], *, parallel: int | None = None, **options: Any
    ) -> Iterator[Generation]:
        """Yields finished generations in order. A request is a prompt, or a dict with one and options of its own."""
        if not is_list(requests):
            raise UsageError("generate_many takes a list of requests")
        shared, items = check_keywords(options, Request, Sampling), iter(requests)

        def source(_wait: bool) -> Answer:
            line = item if isinstance(item := next(items), dict) else {"prompt": item}
            return self.prepare_or_fail(partial(with_line, shared, line))

        parallel = parallel if parallel is None else Option(whole(1)).check("parallel", parallel)
        return iter(self.start_batch(shared, source, parallel))

    # The command uses the rest too. They take checked keywords.

    def save(self) -> None:
        """Writes the caches, as closing would."""
        settings = self.loader.settings
        if settings.prompt_cache is not None or settings.speculation.lookup_cache is not None:
            self.scheduler.save()

    def prepare(self, keywords: Json) -> Answer:
        """This refuses all that it can without the weights."""
        request, tokenizer = make_request(keywords, self.checkpoint.metadata), self.tokenizer
        require((request.tools or not request.must_call, "`tool_choice` needs `tools`"))
        constraint, toolbox = rules_of(request)
        instruction = constraint.instruction if constraint and not request.must_call else ""
        prompt = encode_prompt(request, tokenizer, self.context, instruction)
        answer = Answer(request, prompt, tokenizer, self.context, constraint, toolbox)
        if answer.least_context > self.context:
            length, most = len(prompt.tokens), self.checkpoint.config.context
            remedy = "raise `context` or shorten it" if answer.least_context <= most else "shorten it"
            room = " and the answer must fit too" if length == self.context else ""
            raise BonsaiError(f"the prompt has {length} tokens but the context holds {self.context}{room}; {remedy}")
        return answer

    def prepare_or_fail(self, keywords: Callable[[], Json]) -> Answer:
        """For a batch, where a line fails alone, whatever it holds."""
        try:
            return self.prepare(keywords())
        except Exception as error:
            answer = Answer(Request(), Prompt([]), self.tokenizer, 0)
            answer.fail(error)
            return answer

    def _prepare_while_loading(self, keywords: Json, least_tokens: int, progress: Progress) -> Answer:
        """This thread would only wait during the upload. Any earlier, it would hold up the way there."""
        prepared = cache(partial(self.prepare, keywords))

        def report(what: str, share: float) -> None:
            progress(what, share)
            prepared()

        wanted = min(least_tokens + token_limit(keywords.get("max_tokens")), self.context)
        try:
            self.scheduler.load(1, wanted, report)
        except OutOfMemoryError:
            prepared()  # its own refusal would be the more useful one
            raise
        return prepared()

    def start(
        self, keywords: Json, progress: Progress = ignore, is_shared: bool = False, is_command: bool = False
    ) -> Generation:
        """A command's answer keeps fewer snapshots, unless they go into a prompt cache: none, or if other commands
        share the model, only those that their prompts are likely to use."""
        texts = (keywords.get("prompt"), keywords.get("system"), *keywords.get("documents", ()))
        length = sum(len(text) for text in texts if isinstance(text, str))
        if not self.scheduler.pool and (length > _LONG_TEXT or is_command):
            answer = self._prepare_while_loading(keywords, length // _LONG_TOKEN, progress)
        else:
            answer = self.prepare(keywords)
            self.scheduler.load(answer.least_context, answer.wanted_context, progress)
        settings = self.loader.settings
        if is_command and answer.marks and (settings.prompt_cache is None or settings.prompt_cache_read_only):
            last_turn_end = answer.marks.last_turn_end if answer.marks.is_conversation or length > _LONG_TEXT else 0
            answer.marks = answer.marks._replace(last_turn_end=last_turn_end) if is_shared else None
        answer.progress = answer.later(progress)
        return Generation(answer, self.scheduler, Reader(expects_others=is_shared))

    def start_batch(self, shared: Json, source: Source, parallel: int | None, progress: Progress = ignore) -> Batch:
        """What would fail every line fails once, here: a broken schema or template, or too little VRAM."""
        check_template(request := make_request(shared, self.checkpoint.metadata), self.tokenizer)
        rules_of(request)
        self.scheduler.load(1, min(DEFAULT_TOKENS, self.context), progress, min(parallel or WIDE_ROWS, WIDE_ROWS))
        return Batch(self.scheduler, source, Reader(parallel, expects_others=True))


load = Model
