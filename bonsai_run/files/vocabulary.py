"""How a GGUF file stores a byte-level vocabulary."""

# The values of `tokenizer.ggml.token_type`.
NORMAL = 1
CONTROL = 3
USER_DEFINED = 4
UNUSED = 5

THINK = "<think>"
END_THINK = "</think>"

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# A token spells each of its bytes as one of these printable characters.
ALPHABET = [
    chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in range(256)
]
