"""Byte-level BPE from a file's own vocabulary, giving llama.cpp's ids."""

import heapq
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate, chain

import numpy as np
import regex

from bonsai_run.errors import BonsaiError
from bonsai_run.files.container import Metadata

NORMAL = 1
CONTROL = 3
USER_DEFINED = 4
UNUSED = 5
STOP_TEXTS = (b"<|im_end|>", b"<|endoftext|>", b"<|fim_pad|>", b"<|repo_name|>", b"<|file_sep|>")
THINK, END_THINK, NEW_TURN = "<think>", "</think>", "<|im_start|>"
TOOL_CALL = "<tool_call>"
BLANK_LINE = "\n\n"
CLOSE_THINKING = f"\n{END_THINK}{BLANK_LINE}"
MAX_MARKS = 256  # that combine with one letter: composing them takes quadratic time
_TOO_MANY_MARKS = regex.compile(rf"(?<!\p{{M}})\p{{M}}{{{MAX_MARKS + 1}}}")
_LETTERS = {"qwen2": r"\p{L}", "qwen35": r"\p{L}\p{M}"}
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[@]+|\p{N}| ?[^\s@\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SHORT_WORD, _LONG_WORD, _LONG_PIECE = 64, 4096, 1 << 18  # characters
_SHIELD = "\ud800"  # a lone surrogate, so no valid text holds it

# Vocabularies spell each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
ALPHABET = [chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256)]
_SPELLING = [letter.encode() for letter in ALPHABET]
_BYTES = {letter: bytes([byte]) for byte, letter in enumerate(ALPHABET)}
_CODES = np.zeros(ord(max(ALPHABET)) + 2, np.uint8)  # the same, by code point
_CODES[[*map(ord, ALPHABET)]] = range(256)
_BATCH_TOKENS = 8192


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(regex.escape(text) for text in sorted(texts, key=len, reverse=True)) or "(?!)"


class _Places:
    """Finds texts in a list; of equal ones, the last. A dict of a whole vocabulary would take longer to build than the
    upload can hide, so one holds only the texts that lose their slot in a table of hashes."""

    def __init__(self, texts: list[bytes]) -> None:
        self._texts: Sequence[bytes | None] = texts or [None]
        self._mask = (4 << len(texts).bit_length()) - 1
        slots, places = np.fromiter(map(hash, texts), np.int64, len(texts)) & self._mask, np.arange(len(texts))
        table = np.zeros(self._mask + 1, np.int32)
        table[slots] = places
        self._table = table.data
        self._others = {texts[place]: place for place in places[table[slots] != places].tolist()}

    def find(self, text: bytes) -> int:
        """-1 if it is not there."""
        place = self._table[hash(text) & self._mask]
        return place if self._texts[place] == text else self._others.get(text, -1)


class Tokenizer:
    def __init__(self, metadata: Metadata, vocabulary: int) -> None:
        model, pre = (metadata.need(f"tokenizer.ggml.{key}", str) for key in ("model", "pre"))
        if model != "gpt2" or pre not in _LETTERS:
            raise BonsaiError(f"the model's tokenizer ({model}, {pre}) is not supported; use a Bonsai model")
        self.vocabulary = vocabulary
        template = metadata.get("tokenizer.chat_template")
        self.chat_template = template if isinstance(template, str) else None
        self._tokens: list[bytes] = metadata.need("tokenizer.ggml.tokens", list)
        self._types = metadata.need("tokenizer.ggml.token_type", np.ndarray)
        self._ids = _Places(self._tokens)
        if not len(self._types) == len(self._tokens) <= vocabulary or -1 in map(self._ids.find, _SPELLING):
            raise BonsaiError("the model's vocabulary is incomplete or does not fit its embedding; download it again")
        merges = metadata.need("tokenizer.ggml.merges", list)
        if not merges and np.count_nonzero(self._types == NORMAL) > len(ALPHABET):
            raise BonsaiError("the model is damaged: its vocabulary has no merges; download it again")
        self._priorities = _Places(merges[::-1])
        self._words = regex.compile(_WORD.replace("@", _LETTERS[pre]))
        self._word_ids = lru_cache(1 << 16)(self._merge)
        self._plain_ids = lru_cache(16)(self._encode_plain)  # a job's lines repeat their system prompt

        def marked(kind: int) -> dict[str, int]:
            ids = np.flatnonzero(self._types == kind).tolist()
            return {self._tokens[i].decode(errors="replace"): i for i in ids if self._tokens[i]}

        controls = marked(CONTROL)
        self.special = controls | marked(USER_DEFINED)
        self._specials = regex.compile(f"({_any_of(self.special)})")
        self._starts = [regex.compile(f"(?={_any_of(texts)}).", regex.DOTALL) for texts in (controls, self.special)]
        stops = [metadata.need("tokenizer.ggml.eos_token_id", int, -1)]
        stops += [*map(self._ids.find, STOP_TEXTS)]
        self.stops = frozenset(token for token in stops if 0 <= token < vocabulary)
        self.end = next((token for token in (stops[1], *stops) if token in self.stops), -1)  # of a turn
        ids = {f"{own}_token": metadata.need(f"tokenizer.ggml.{own}_token_id", int, -1) for own in ("bos", "eos")}
        self.template_variables = {name: self.name(token) if token >= 0 else "" for name, token in ids.items()}

    def shield(self, text: str, tags: bool = False) -> str:
        """Marks a user's text so that `encode` finds no control token in it, wherever a template puts it.

        With `tags`, it finds no other special token either.
        """
        return self._starts[tags].sub(lambda match: match[0] + _SHIELD, text)

    def encode(self, text: str, composed: bool = False, most: int | None = None) -> list[int]:
        """`composed` applies NFC, as Qwen's own tokenizer does. It refuses a text far over `most` tokens early."""
        ids: list[int] = []
        for index, piece in enumerate(self._specials.split(text)):
            if index % 2:
                ids.append(self.special[piece])
                continue
            encode = self._plain_ids if len(piece) < _LONG_PIECE else self._encode_plain
            ids += encode(piece, composed, most)
            self._check_length(len(ids), "", most)
        return ids

    def _check_length(self, count: int, next_word: str, most: int | None) -> None:
        if most is not None and (count > 2 * most + _LONG_WORD or self._exceeds(next_word, most)):
            raise BonsaiError(f"the prompt has far more tokens than the context's {most}; shorten it")

    def _encode_plain(self, text: str, composed: bool, most: int | None) -> list[int]:
        ids: list[int] = []
        text = text.replace(_SHIELD, "")
        if composed and not text.isascii() and _TOO_MANY_MARKS.search(text):
            raise BonsaiError(f"the text is over the limit of {MAX_MARKS} combining marks in a row")
        for word in self._words.findall(unicodedata.normalize("NFC", text) if composed else text):
            if len(word) >= _SHORT_WORD or len(ids) > _LONG_WORD:
                self._check_length(len(ids), word, most)
            ids += self._word_ids(word) if len(word) < _SHORT_WORD else self._merge(word)
        return ids

    def _exceeds(self, word: str, most: int) -> bool:
        """Cutting a word adds only a few tokens, and spares merging all of it."""
        if len(word) <= _LONG_WORD:
            return False
        parts = (word[at : at + _LONG_WORD] for at in range(0, len(word), _LONG_WORD))
        counts = accumulate(len(self._word_ids(part)) - 8 for part in parts)
        return len(word.encode()) > most and any(count > most for count in counts)

    def _merge(self, word: str) -> list[int]:
        """Joins the best-ranked neighbours until none is left; a heap keeps a very long word near-linear."""
        symbols = [_SPELLING[byte] for byte in word.encode()]
        count = len(symbols)
        before, after = list(range(-1, count)), list(range(1, count + 1))
        priorities = [-1] * count  # of each symbol's merge with the next
        heap: list[int] = []

        def offer(left: int) -> None:
            is_last = after[left] >= count
            priorities[left] = -1 if is_last else self._priorities.find(symbols[left] + b" " + symbols[after[left]])
            if priorities[left] >= 0:
                heapq.heappush(heap, left - priorities[left] * count)

        for left in range(count - 1):
            offer(left)
        while heap:
            rank, left = divmod(heapq.heappop(heap), count)
            if priorities[left] == -rank:  # else a neighbour has merged since
                right = after[left]
                symbols[left], symbols[right] = symbols[left] + symbols[right], b""
                after[left], after[right] = after[right], count
                before[after[left]] = left
                priorities[right] = -1
                if before[left] >= 0:
                    offer(before[left])
                offer(left)
        if -1 in (ids := [self._ids.find(symbol) for symbol in symbols if symbol]):
            raise BonsaiError("the model's merges do not fit its vocabulary; download it again")
        return ids

    def piece(self, token: int) -> bytes:
        """What a token prints: nothing for control tokens and padding."""
        if token >= len(self._tokens) or self._types[token] in (CONTROL, UNUSED):
            return b""
        if self._types[token] == USER_DEFINED:
            return self._tokens[token]
        return b"".join(_BYTES.get(letter, letter.encode()) for letter in self._tokens[token].decode(errors="replace"))

    def name(self, token: int) -> str:
        """For people: its text, or a control token's spelling."""
        spelled = self._tokens[token] if token < len(self._tokens) else b""
        return (self.piece(token) or spelled).decode(errors="replace")

    def _pieces_from(self, first: int) -> list[bytes]:
        """Of a batch of tokens. All at once, their arrays would spend longer in page faults than in work."""
        tokens = self._tokens[first : first + _BATCH_TOKENS]
        letters = np.frombuffer(b"\0".join(tokens).decode(errors="replace").encode("utf-32-le"), np.uint32)
        codes, ends = _CODES.take(letters, mode="clip"), np.flatnonzero(letters == 0)
        odd = np.flatnonzero((codes == 0) & (letters != 0))  # a zero byte would end its piece, as other letters would
        codes[odd] = 1
        pieces = codes.tobytes().split(b"\0")
        if len(pieces) != len(tokens):
            return [*map(self.piece, range(first, first + len(tokens)))]
        for index in set(np.searchsorted(ends, odd).tolist()):
            pieces[index] = self.piece(first + index)
        return pieces

    def plain_pieces(self) -> list[bytes]:
        """All tokens' pieces at once, and nothing for special ones."""
        pieces = [*chain.from_iterable(map(self._pieces_from, range(0, len(self._tokens), _BATCH_TOKENS)))]
        for token in np.flatnonzero((self._types != NORMAL) & (self._types <= UNUSED)).tolist():
            pieces[token] = b""
        return pieces + [b""] * (self.vocabulary - len(pieces))
