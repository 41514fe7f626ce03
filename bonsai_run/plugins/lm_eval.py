"""The model `bonsai` for lm-evaluation-harness. See `docs/plugins.md`."""

from collections.abc import Iterable
from typing import Any

from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs

import bonsai_run
from bonsai_run.errors import BonsaiError
from bonsai_run.options.request import Request
from bonsai_run.text.prompt import ANY_LENGTH, encode_prompt


@register_model("bonsai")
class BonsaiLM(TemplateLM):  # type: ignore[misc]
    """Takes the keywords of `load`. The scheduler batches by itself, so batch sizes are ignored."""

    def __init__(
        self,
        pretrained: str | None = None,
        max_length: int | None = None,
        reasoning: bool = False,
        device: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self._model = bonsai_run.load(pretrained, device=device, **settings)
        self._max_length = min(max_length or ANY_LENGTH, self._model.context)
        self._reasoning = reasoning

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.end_of_turn

    @property
    def prefix_token_id(self) -> int:
        metadata = self._model.checkpoint.metadata
        return int(metadata.get("tokenizer.ggml.bos_token_id", self.eot_token_id))

    @property
    def tokenizer_name(self) -> str:
        return self._model.checkpoint.path.name

    def tok_encode(self, string: str, *_: object, **__: object) -> list[int]:
        return self._model.tokenizer.encode(string, nfc=True)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._model.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Renders a chat. A last turn of the assistant's is continued, whatever the flag says."""
        tokenizer = self._model.tokenizer
        request = Request(messages=chat_history, reasoning=self._reasoning)
        return tokenizer.spell(encode_prompt(request, tokenizer, ANY_LENGTH).tokens)

    def _score(self, pairs: Iterable[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """Scores pairs. As in the harness's own models, too long a context loses its start."""
        fitted = (
            (context[-max(1, self._max_length + 1 - len(continuation)) :], continuation)
            for context, continuation in pairs
        )
        results = []
        for score in self._model.score(fitted):
            if score.error:
                raise BonsaiError(score.error)
            results.append((score.logprob, score.is_greedy))
        return results

    def _loglikelihood_tokens(self, requests: list[Any], **_: object) -> list[tuple[float, bool]]:
        results = self._score((context, continuation) for _, context, continuation in requests)
        for (texts, _context, _continuation), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], **_: object) -> list[float]:
        windows = [
            [
                utils.make_disjoint_window(window)
                for window in utils.get_rolling_token_windows(
                    self.tok_encode(request.args[0]), self.prefix_token_id, self._max_length, 1
                )
            ]
            for request in requests
        ]
        scores = iter(self._score(window for of_text in windows for window in of_text))
        return [sum(next(scores)[0] for _window in of_text) for of_text in windows]

    def _generation_request(self, context: str, given: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(given))
        options["until"] = [text for text in options["until"] if text]
        room = max(1, self._max_length - options["max_gen_toks"])
        return options | {"prompt": self.tok_encode(context)[-room:]}

    def generate_until(self, requests: list[Any], **_: object) -> list[str]:
        lines = (self._generation_request(*request.args) for request in requests)
        texts = []
        for request, reply in zip(requests, self._model.generate_many(lines), strict=True):
            if reply.stop_reason is None:
                raise BonsaiError(reply.error)
            texts.append(reply.text.rpartition("</think>")[2] if self._reasoning else reply.text)
            self.cache_hook.add_partial("generate_until", request.args, texts[-1])
        return texts


def main() -> None:
    """Runs the harness's own command, with this model registered."""
    import lm_eval.models  # noqa: F401 (The harness skips its own models if one is registered.)
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
