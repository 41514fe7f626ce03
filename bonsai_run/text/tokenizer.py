"""Byte-level BPE with a file's own vocabulary. It gives the same ids as llama.cpp."""

import heapq
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
import regex

from bonsai_run.errors import BonsaiError
from bonsai_run.files.container import Metadata
from bonsai_run.files.vocabulary import (
    ALPHABET,
    CONTROL,
    END_THINK,
    NORMAL,
    THINK,
    UNUSED,
    USER_DEFINED,
)

__all__ = [
    "BLANK_LINE",
    "CLOSE_THINKING",
    "END_THINK",
    "NEW_TURN",
    "THINK",
    "TOOL_CALL",
    "Tokenizer",
]

NEW_TURN = "<|im_start|>"
TOOL_CALL = "<tool_call>"
BLANK_LINE = "\n\n"
CLOSE_THINKING = f"\n{END_THINK}{BLANK_LINE}"
MAX_COMBINING_MARKS = 256  # on one letter. Normalising them takes quadratic time.

_END_OF_TURN = b"<|im_end|>"
_STOP_TEXTS = (_END_OF_TURN, b"<|endoftext|>", b"<|fim_pad|>", b"<|repo_name|>", b"<|file_sep|>")
_TOO_MANY_MARKS = regex.compile(rf"(?<!\p{{M}})\p{{M}}{{{MAX_COMBINING_MARKS + 1}}}")
# The pattern that splits text into words. Each pre-tokenizer puts its letters in place of the @.
_WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[@]+|\p{N}| ?[^\s@\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_LETTERS = {"qwen2": r"\p{L}", "qwen35": r"\p{L}\p{M}"}
_MAX_CACHED_WORD = 64  # These three count characters.
_MAX_CACHED_TEXT = 1 << 18
_LONG_WORD = 4096
_ESCAPE_MARK = "\ud800"  # It is a lone surrogate, so no valid text holds it.
_LINE_START = regex.compile(rf"\n(?=[^\s{_ESCAPE_MARK}])")
_PASSAGE_LENGTH = 8192  # In characters, at least.
_BATCH_TOKENS = 8192  # With larger batches, arrays spend longer in page faults than in work.

_SPELLING_OF_BYTE = [letter.encode() for letter in ALPHABET]
_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in enumerate(ALPHABET)}
_BYTE_OF_CODE_POINT = np.zeros(ord(max(ALPHABET)) + 2, np.uint8)
_BYTE_OF_CODE_POINT[[ord(letter) for letter in ALPHABET]] = range(256)


def _pattern_for_any(texts: Iterable[str]) -> str:
    longest_first = sorted(texts, key=len, reverse=True)
    return "|".join(regex.escape(text) for text in longest_first) or "(?!)"


def _passages(text: str) -> Iterator[str]:
    """Cuts a long text where a line begins with no white space, which no word can span.

    Texts that begin alike then share their first passages.
    """
    start = 0
    while cut := _LINE_START.search(text, start + _PASSAGE_LENGTH):
        yield text[start : cut.end()]
        start = cut.end()
    yield text[start:]


class _TextIndex:
    """Finds a text's index in a list. Of equal texts, it finds the last.

    A dict of a whole vocabulary takes longer to build than the upload can hide. So NumPy builds a
    table by hash, and a dict holds only the texts that lose their slot in it.
    """

    def __init__(self, texts: list[bytes]) -> None:
        self._texts: Sequence[bytes | None] = texts or [None]
        self._slot_mask = (4 << len(texts).bit_length()) - 1
        slots = np.fromiter(map(hash, texts), np.int64, len(texts)) & self._slot_mask
        indices = np.arange(len(texts))
        table = np.zeros(self._slot_mask + 1, np.int32)
        table[slots] = indices
        self._table = table.data
        displaced = indices[table[slots] != indices].tolist()
        self._displaced = {texts[index]: index for index in displaced}

    def find(self, text: bytes) -> int:
        """Returns the text's index, or -1 if it is not in the list."""
        index = self._table[hash(text) & self._slot_mask]
        return index if self._texts[index] == text else self._displaced.get(text, -1)


class Tokenizer:
    """Turns text into token ids, and ids into bytes."""

    def __init__(self, metadata: Metadata, vocabulary: int) -> None:
        model = metadata.need("tokenizer.ggml.model", str)
        pre_tokenizer = metadata.need("tokenizer.ggml.pre", str)
        if model != "gpt2" or pre_tokenizer not in _LETTERS:
            raise BonsaiError(
                f"the model's tokenizer ({model}, {pre_tokenizer}) is not supported; "
                "use a Bonsai model"
            )
        self.vocabulary = vocabulary
        template = metadata.get("tokenizer.chat_template")
        self.chat_template = template if isinstance(template, str) else None

        self._names: dict[int, str] = {}
        self._tokens: list[bytes] = metadata.need("tokenizer.ggml.tokens", list)
        self._types = metadata.need("tokenizer.ggml.token_type", np.ndarray)
        self._ids = _TextIndex(self._tokens)
        has_all_bytes = all(self._ids.find(spelling) >= 0 for spelling in _SPELLING_OF_BYTE)
        if not has_all_bytes or not len(self._types) == len(self._tokens) <= vocabulary:
            raise BonsaiError(
                "the model's vocabulary is incomplete or does not fit its embedding; "
                "download it again"
            )
        merges = metadata.need("tokenizer.ggml.merges", list)
        if not merges and np.count_nonzero(self._types == NORMAL) > len(ALPHABET):
            raise BonsaiError(
                "the model is damaged: its vocabulary has no merges; download it again"
            )
        self._priorities = _TextIndex(merges[::-1])  # The first merge has the highest priority.
        self._words = regex.compile(_WORD_PATTERN.replace("@", _LETTERS[pre_tokenizer]))
        self._merge_cached = lru_cache(1 << 16)(self._merge)
        # A job's items repeat their system prompt and their documents.
        self._encode_plain_cached = lru_cache(64)(self._encode_plain)

        controls = self._tokens_of_type(CONTROL)
        self.special = controls | self._tokens_of_type(USER_DEFINED)
        self._special_texts = regex.compile(f"({_pattern_for_any(self.special)})")
        self._control_starts = regex.compile(f"(?={_pattern_for_any(controls)}).", regex.DOTALL)
        self._special_starts = regex.compile(f"(?={_pattern_for_any(self.special)}).", regex.DOTALL)

        bos = metadata.need("tokenizer.ggml.bos_token_id", int, -1)
        eos = metadata.need("tokenizer.ggml.eos_token_id", int, -1)
        candidates = [self._ids.find(_END_OF_TURN), eos, *map(self._ids.find, _STOP_TEXTS)]
        stop_tokens = [token for token in candidates if 0 <= token < vocabulary]
        self.stop_tokens = frozenset(stop_tokens)
        self.end_of_turn = stop_tokens[0] if stop_tokens else -1
        self.template_variables = {
            "bos_token": self.name(bos) if bos >= 0 else "",
            "eos_token": self.name(eos) if eos >= 0 else "",
        }

    def _tokens_of_type(self, token_type: int) -> dict[str, int]:
        ids = np.flatnonzero(self._types == token_type).tolist()
        return {self._tokens[i].decode(errors="replace"): i for i in ids if self._tokens[i]}

    def escape(self, text: str, tags: bool = False) -> str:
        """Marks a user's text so that `encode` finds no control token in it.

        The marks survive a template. With `tags`, other special tokens such as <think> are
        escaped too.
        """
        starts = self._special_starts if tags else self._control_starts
        return starts.sub(lambda match: match[0] + _ESCAPE_MARK, text)

    @staticmethod
    def unescaped(text: str) -> str:
        return text.replace(_ESCAPE_MARK, "")

    def encode(self, text: str, nfc: bool = False, context: int | None = None) -> list[int]:
        """Returns a text's token ids. `nfc` normalises it first, as Qwen's own tokenizer does.

        A text with far more tokens than `context` is refused early.
        """
        ids: list[int] = []
        for index, part in enumerate(self._special_texts.split(text)):
            if index % 2:
                ids.append(self.special[part])
                continue
            for passage in _passages(part):
                is_short = len(passage) < _MAX_CACHED_TEXT
                encode_plain = self._encode_plain_cached if is_short else self._encode_plain
                ids += encode_plain(passage, nfc, context)
                self._check_length(len(ids), "", context)
        return ids

    def _check_length(self, count: int, next_word: str, context: int | None) -> None:
        if context is None:
            return
        if count > 2 * context + _LONG_WORD or self._has_more_tokens(next_word, context):
            raise BonsaiError(
                f"the prompt has over {max(count, context)} tokens but the context "
                f"holds {context}; "
                "shorten it"
            )

    def _has_more_tokens(self, word: str, limit: int) -> bool:
        """Returns whether a very long word surely has over `limit` tokens, by merging a part."""
        if len(word) <= _LONG_WORD or len(word.encode()) <= limit:
            return False
        parts = (word[start : start + _LONG_WORD] for start in range(0, len(word), _LONG_WORD))
        # Each cut adds only a few tokens.
        counts = accumulate(len(self._merge_cached(part)) - 8 for part in parts)
        return any(count > limit for count in counts)

    def _encode_plain(self, text: str, nfc: bool, context: int | None) -> list[int]:
        """Encodes text in which no special token is looked for."""
        text = self.unescaped(text)
        if nfc:
            if not text.isascii() and _TOO_MANY_MARKS.search(text):
                raise BonsaiError(
                    f"the text is over the limit of {MAX_COMBINING_MARKS} combining marks in a row"
                )
            text = unicodedata.normalize("NFC", text)
        ids: list[int] = []
        for word in self._words.findall(text):
            is_short = len(word) < _MAX_CACHED_WORD
            if not is_short or len(ids) > _LONG_WORD:
                self._check_length(len(ids), word, context)
            ids += self._merge_cached(word) if is_short else self._merge(word)
        return ids

    def _merge(self, word: str) -> list[int]:
        """Returns a word's tokens, by merging the best pair of symbols until no pair merges.

        The symbols form a linked list, and a heap keeps a very long word near linear time.
        """
        symbols = [_SPELLING_OF_BYTE[byte] for byte in word.encode()]
        count = len(symbols)
        before = list(range(-1, count))
        after = list(range(1, count + 1))
        priorities = [-1] * count  # The priority of each symbol's merge with the next.
        heap: list[int] = []  # An entry packs a priority and an index into one number.

        def offer(left: int) -> None:
            if after[left] >= count:
                priorities[left] = -1
                return
            priorities[left] = self._priorities.find(symbols[left] + b" " + symbols[after[left]])
            if priorities[left] >= 0:
                heapq.heappush(heap, left - priorities[left] * count)

        for left in range(count - 1):
            offer(left)
        while heap:
            negated_priority, left = divmod(heapq.heappop(heap), count)
            if priorities[left] != -negated_priority:  # A neighbour has merged since.
                continue
            right = after[left]
            symbols[left] += symbols[right]
            symbols[right] = b""
            after[left] = after[right]
            after[right] = count
            before[after[left]] = left
            priorities[right] = -1
            if before[left] >= 0:
                offer(before[left])
            offer(left)
        ids = [self._ids.find(symbol) for symbol in symbols if symbol]
        if -1 in ids:
            raise BonsaiError("the model's merges do not fit its vocabulary; download it again")
        return ids

    def piece(self, token: int) -> bytes:
        """Returns the bytes that a token prints. Control tokens and padding print nothing."""
        kind = self._types.item(token) if token < len(self._tokens) else UNUSED
        if kind in (CONTROL, UNUSED):
            return b""
        if kind == USER_DEFINED:
            return self._tokens[token]
        letters = self._tokens[token].decode(errors="replace")
        return b"".join(_BYTE_OF_LETTER.get(letter, letter.encode()) for letter in letters)

    def name(self, token: int) -> str:
        """Returns a token's text for people to read, or a control token's spelling."""
        if token not in self._names:
            spelling = self._tokens[token] if token < len(self._tokens) else b""
            self._names[token] = (self.piece(token) or spelling).decode(errors="replace")
        return self._names[token]

    def spell(self, tokens: list[int]) -> str:
        """Returns the text of some tokens, with control tokens spelled out."""
        pieces = (self.piece(token) or self.name(token).encode() for token in tokens)
        return b"".join(pieces).decode(errors="replace")

    def _batch_of_pieces(self, first: int) -> list[bytes]:
        """Returns the pieces of the tokens from `first` on, decoded together in NumPy."""
        tokens = self._tokens[first : first + _BATCH_TOKENS]
        joined = b"\0".join(tokens).decode(errors="replace")
        code_points = np.frombuffer(joined.encode("utf-32-le"), np.uint32)
        data = _BYTE_OF_CODE_POINT.take(code_points, mode="clip")
        separators = np.flatnonzero(code_points == 0)
        # A zero byte, or a letter outside the alphabet, would pass for a separator. The tokens
        # that hold one are decoded again, one by one.
        irregular = np.flatnonzero((data == 0) & (code_points != 0))
        data[irregular] = 1
        pieces = data.tobytes().split(b"\0")
        if len(pieces) != len(tokens):
            return [self.piece(token) for token in range(first, first + len(tokens))]
        for index in set(np.searchsorted(separators, irregular).tolist()):
            pieces[index] = self.piece(first + index)
        return pieces

    def plain_pieces(self) -> list[bytes]:
        """Returns every token's piece, with empty ones for special tokens and padding."""
        pieces: list[bytes] = []
        for first in range(0, len(self._tokens), _BATCH_TOKENS):
            pieces += self._batch_of_pieces(first)
        is_special = (self._types != NORMAL) & (self._types <= UNUSED)
        for token in np.flatnonzero(is_special).tolist():
            pieces[token] = b""
        return pieces + [b""] * (self.vocabulary - len(pieces))
