"""Byte-level BPE from a file's own vocabulary, giving llama.cpp's ids."""

import heapq
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import regex

from bonsai_run.errors import BonsaiError
from bonsai_run.file_container import Metadata

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5
STOP_TEXTS = (b"<|im_end|>", b"<|endoftext|>", b"<|fim_pad|>", b"<|repo_name|>", b"<|file_sep|>")
_LETTERS = {"qwen2": r"\p{L}", "qwen35": r"\p{L}\p{M}"}
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[@]+|\p{N}| ?[^\s@\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SHIELD = "\ud800"  # a lone surrogate, so no valid text holds it

# Vocabularies spell each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
ALPHABET = [chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256)]
_SPELLING = [letter.encode() for letter in ALPHABET]
_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(ALPHABET)}


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(regex.escape(text) for text in sorted(texts, key=len, reverse=True)) or "(?!)"


class Tokenizer:
    def __init__(self, metadata: Metadata, vocabulary: int) -> None:
        model, pre = (metadata.need(f"tokenizer.ggml.{key}", str) for key in ("model", "pre"))
        if model != "gpt2" or pre not in _LETTERS:
            raise BonsaiError(f"the model's tokenizer ({model}, {pre}) is not supported; use a Bonsai model")
        self.vocabulary, template = vocabulary, metadata.get("tokenizer.chat_template")
        self.chat_template = template if isinstance(template, str) else None
        self._tokens: list[bytes] = metadata.need("tokenizer.ggml.tokens", list)
        self._types = metadata.need("tokenizer.ggml.token_type", np.ndarray)
        self._ids = dict(zip(self._tokens, range(len(self._tokens)), strict=True))
        if not len(self._types) == len(self._tokens) <= vocabulary or not all(s in self._ids for s in _SPELLING):
            raise BonsaiError("the model's vocabulary is incomplete or does not fit its embedding; download it again")
        merges = metadata.need("tokenizer.ggml.merges", list)
        self._ranks = dict(zip(reversed(merges), range(len(merges), 0, -1), strict=True))
        self._words = regex.compile(_WORD.replace("@", _LETTERS[pre]))
        self._word_ids = lru_cache(1 << 16)(self._merge)

        def marked(kind: int) -> dict[str, int]:
            ids = np.flatnonzero(self._types == kind).tolist()
            return {self._tokens[i].decode(errors="replace"): i for i in ids if self._tokens[i]}

        controls = marked(CONTROL)
        self.special = controls | marked(USER_DEFINED)
        self._specials = regex.compile(f"({_any_of(self.special)})")
        self._control_starts = regex.compile(f"(?={_any_of(controls)}).", regex.DOTALL)
        stops = {self._ids.get(text, -1) for text in STOP_TEXTS}
        self.stops = frozenset({*stops, metadata.need("tokenizer.ggml.eos_token_id", int, -1)} - {-1})

    def shield(self, text: str) -> str:
        """Marks a user's text so that `encode` finds no control token in it, wherever a template puts it."""
        return self._control_starts.sub(lambda match: match[0] + _SHIELD, text)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for index, piece in enumerate(self._specials.split(text)):
            if index % 2:
                ids.append(self.special[piece])
            else:
                for word in self._words.findall(piece.replace(_SHIELD, "")):
                    ids += self._word_ids(word)
        return ids

    def _merge(self, word: str) -> list[int]:
        """Joins the best-ranked neighbours until none is left; a heap keeps a very long word near-linear."""
        symbols = [_SPELLING[byte] for byte in word.encode()]
        count = len(symbols)
        before, after = list(range(-1, count)), list(range(1, count + 1))
        heap: list[int] = []

        def rank_at(left: int) -> int | None:
            if left < 0 or after[left] >= count:
                return None
            return self._ranks.get(symbols[left] + b" " + symbols[after[left]])

        def offer(left: int) -> None:
            if rank := rank_at(left):
                heapq.heappush(heap, rank * count + left)

        for left in range(count - 1):
            offer(left)
        while heap:
            rank, left = divmod(heapq.heappop(heap), count)
            if rank_at(left) == rank:  # else a neighbour has merged since
                right = after[left]
                symbols[left], symbols[right] = symbols[left] + symbols[right], b""
                after[left], after[right] = after[right], count
                before[after[left]] = left
                offer(before[left])
                offer(left)
        try:
            return [self._ids[symbol] for symbol in symbols if symbol]
        except KeyError as error:
            raise BonsaiError("the model's merges do not fit its vocabulary; download it again") from error

    def piece(self, token: int) -> bytes:
        """What a token prints: nothing for control tokens and padding."""
        if token >= len(self._tokens) or self._types[token] in (CONTROL, UNUSED):
            return b""
        if self._types[token] == USER_DEFINED:
            return self._tokens[token]
        return b"".join(_BYTES.get(letter, letter.encode()) for letter in self._tokens[token].decode(errors="replace"))
