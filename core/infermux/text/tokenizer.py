"""The `Tokenizer` of a `tokenizer.json`."""

import functools
import hashlib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import tokenizers

from infermux.contract.errors import InputError, ModelError, reraised_as
from infermux.contract.protocols import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class JsonTokenizer:
    """Begin and end tokens may be given by id or by their text."""

    def __init__(self, path: Path, *, bos: int | str | None, eos: Iterable[int | str]) -> None:
        with reraised_as(ModelError, f"Cannot read {path}"):
            self._tokenizer = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._decoder = self._tokenizer.decoder
        self._is_byte_level = "ByteLevel" in repr(self._decoder)
        self.vocab_size: int = max(
            self._tokenizer.get_vocab_size(with_added_tokens=False), max(self._added, default=-1) + 1
        )
        self.bos_id = None if bos is None else self._id(bos)
        self.eos_ids = tuple(dict.fromkeys(i for i in map(self._id, eos) if i is not None))

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        tokenizer = self._tokenizer if special else self._literal
        try:
            # Unlike `encode`, this releases the GIL.
            return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        except TypeError:
            raise InputError(f"Only valid Unicode text can be tokenized, not {text!r:.80}.") from None

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        try:
            return str(self._tokenizer.decode(list(ids), skip_special_tokens=skip_special_tokens))
        except (TypeError, OverflowError):
            raise InputError(f"Only a flat list of token ids can be decoded, not {ids!r:.80}.") from None

    def token_bytes(self, id: int) -> bytes:
        if not 0 <= id < self.vocab_size:
            raise InputError(f"Token id {id} is outside the vocabulary of {self.vocab_size}.")
        piece: str = self._tokenizer.id_to_token(id) or ""
        decoder = self._decoder
        if decoder is None or (id in self._added and self._added[id].special):
            return piece.encode()
        if self._is_byte_level:  # An added token may hold characters outside the alphabet.
            alphabet = _byte_level_alphabet()
            return (
                bytes(map(alphabet.__getitem__, piece)) if set(piece) <= alphabet.keys() else piece.encode()
            )
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return str(decoder.decode(["a", piece]))[1:].encode()  # Decoders strip a text's first space.

    def _saved_bytes(self, id: int) -> bytes:
        return self._added[id].content.encode() if id in self._added else self.token_bytes(id)

    @property
    def adds_bos(self) -> bool:
        """Whether the file's own post-processor puts the begin token first."""
        return self.bos_id is not None and self._tokenizer.encode("a").ids[:1] == [self.bos_id]

    def _id(self, token: int | str) -> int | None:
        return token if isinstance(token, int) else self._tokenizer.token_to_id(token)

    @functools.cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        # A copy, because flipping the switch on the shared one would race with other threads.
        copy = tokenizers.Tokenizer.from_str(self._tokenizer.to_str())
        copy.encode_special_tokens = True
        return copy


def fingerprint(tokenizer: Tokenizer) -> str:
    """The same for two tokenizers whose ids mean the same, whatever their files."""
    # Saved sessions hold this, and in theirs an added token counts as its file spells it.
    spell = tokenizer._saved_bytes if isinstance(tokenizer, JsonTokenizer) else tokenizer.token_bytes
    spellings = (spell(token).hex() for token in range(tokenizer.vocab_size))
    return hashlib.sha256(",".join(spellings).encode()).hexdigest()


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells visible Latin-1 bytes as themselves, and the rest from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + n): byte for n, byte in enumerate(hidden)}
