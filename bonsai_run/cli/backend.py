"""The backend that works on a model in this process. It touches no streams or files."""

from contextlib import closing, suppress
from dataclasses import asdict

from bonsai_run.cli.frontend import AnswerFrontend, AnswerOutcome, Description, JobFrontend
from bonsai_run.cli.loading import in_gigabytes
from bonsai_run.cli.parser import keywords_in, with_flags
from bonsai_run.errors import BonsaiError
from bonsai_run.files.packs import Floats
from bonsai_run.model import LONG_TEXT, Model
from bonsai_run.options.request import Request
from bonsai_run.options.sampling import Sampling
from bonsai_run.scheduler.prefix_cache import SnapshotPolicy


def _describe_sampling(sampling: Sampling) -> str:
    options = [f"{name.replace('_', '-')} {value}" for name, value in asdict(sampling).items()]
    if not sampling.temperature:
        penalties = [text for text in options if "penalty" in text]
        options = ["greedy", *penalties] if sampling.penalty_window else ["greedy"]
    return ", ".join(options)


class ModelBackend:
    """A `frontend.Backend`. `is_kept` says that the model will serve other calls too."""

    def __init__(self, model: Model, is_kept: bool = False) -> None:
        self._model = model
        self._is_kept = is_kept

    def _given_up(self) -> str:
        engine = self._model.scheduler.engine
        return with_flags(f"given up: {engine.given_up}") if engine and engine.given_up else ""

    def _describe(self, sampling: Sampling) -> Description:
        checkpoint, device = self._model.checkpoint, self._model.loader.device
        block = checkpoint.rotation.block
        rotation = f"Hadamard rotation in blocks of {block}" if block else "no rotation"
        where = device.name if device else "the CPU"
        vram = self._model.vram
        sizes = f"\nGB of VRAM: {in_gigabytes(vram._asdict())}" if vram else ""
        if self._given_up():
            sizes += f"\n{self._given_up()}"
        model = f"{checkpoint.path} ({checkpoint.pack.name}, {rotation}) on {where}"
        return Description(model, _describe_sampling(sampling) + sizes)

    def _snapshot_policy(self, request: Request) -> SnapshotPolicy:
        """Chooses only the snapshots that a later call could use."""
        settings = self._model.settings
        if settings.prompt_cache is not None and not settings.prompt_cache_read_only:
            return SnapshotPolicy.ALL
        if not self._is_kept:
            return SnapshotPolicy.NONE
        may_be_continued = request.messages or request.text_length > LONG_TEXT
        return SnapshotPolicy.ALL if may_be_continued else SnapshotPolicy.SHARED_ONLY

    def answer(
        self, frontend: AnswerFrontend, request: Request, wants_logits: bool, is_watched: bool
    ) -> AnswerOutcome:
        def on_logits(rows: Floats) -> None:
            frontend.logits(rows.shape[1], rows.tobytes())

        request = request.changed(
            on_reasoning=frontend.thinking, on_logits=on_logits if wants_logits else None
        )
        generation = self._model.start(
            request,
            frontend.progress,
            snapshots=self._snapshot_policy(request),
            while_loading=True,
            expects_others=self._is_kept,
        )
        given_up_before = self._given_up()
        with closing(generation):
            if is_watched:
                frontend.ready(self._describe(generation.answer.request.sampling))
            for sample in generation.all_samples:
                try:
                    for piece in sample:
                        frontend.text(piece)
                except BonsaiError:
                    is_verdict = sample.stop_reason is not None and sample.failure
                    if not is_verdict:
                        raise
        result = generation.as_json()
        if error := generation.first_error:
            result["error"] = with_flags(error, except_for=keywords_in(str(request)))
        device = self._model.loader.device
        vram_in_use = device.used_bytes() if device and is_watched else None
        given_up = "" if self._given_up() == given_up_before else self._given_up()
        return AnswerOutcome(
            result,
            any(each.is_cut_by_user for each in generation.all_samples),
            vram_in_use,
            given_up,
        )

    def job(
        self,
        frontend: JobFrontend,
        shared: Request,
        source: str,
        parallel: int | None,
        has_output_file: bool,
    ) -> None:
        from bonsai_run.jobs.runner import ItemRunner, job_identity

        model = self._model
        runner = ItemRunner(model, frontend, shared, source)
        if has_output_file:
            frontend.resume(job_identity(model, shared, source))
        # A kept model gets its items from another process, which may be slow to answer.
        queue = model.start_many(
            shared,
            runner.next_generation,
            parallel,
            frontend.progress,
            while_loading=not self._is_kept,
        )
        with closing(queue):
            sampling = shared.with_model_defaults(model.checkpoint.metadata).sampling
            frontend.ready(self._describe(sampling))
            queue.on_step = frontend.on_step
            try:
                for generation in queue:
                    runner.report(generation)
            except KeyboardInterrupt:
                with suppress(BonsaiError, BrokenPipeError):
                    runner.report_finished(queue)
                raise
