"""llama.cpp's own tokenizer, for the vocabularies that infermux does not read."""

import ctypes
import weakref
from collections.abc import Sequence

from infermux.plugin import InputError, ModelFiles
from infermux_llamacpp.model import Model
from infermux_llamacpp.runtime import lib


class LlamaCppTokenizer:
    """It loads the vocabulary by itself, since callers may keep it after the engine has closed."""

    def __init__(self, files: ModelFiles) -> None:
        model = Model(files, device=None)
        weakref.finalize(self, model.close)
        self._vocabulary, self.vocab_size = model.vocabulary, model.vocab_size
        bos = lib.llama_vocab_bos(model.vocabulary)
        self.bos_id: int | None = None if bos < 0 else bos
        self.eos_ids = tuple(
            id for id in range(self.vocab_size) if lib.llama_vocab_is_eog(model.vocabulary, id)
        )
        self.adds_bos = bool(lib.llama_vocab_get_add_bos(model.vocabulary))

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        try:
            data = text.encode()
        except (AttributeError, UnicodeError):
            raise InputError(f"Only valid Unicode text can be tokenized, not {text!r:.80}.") from None
        count = -(len(data) + 1)
        while count < 0:  # It gives the room that it needs, negated.
            ids = (lib.llama_token * -count)()
            count = lib.llama_tokenize(self._vocabulary, data, len(data), ids, len(ids), False, special)
        return list(ids[:count])

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        pieces = [self._piece(id, special=not skip_special_tokens) for id in ids]
        return b"".join(pieces).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        return self._piece(id, special=True)

    def _piece(self, id: int, *, special: bool) -> bytes:
        if not 0 <= id < self.vocab_size:
            raise InputError(f"Token id {id} is outside the vocabulary of {self.vocab_size}.")
        count = -32
        while count < 0:
            piece = ctypes.create_string_buffer(-count)
            count = lib.llama_token_to_piece(self._vocabulary, id, piece, len(piece), 0, special)
        return piece.raw[:count]
