"""Whisper's tokenizer, whose last ids are timestamps."""

from collections.abc import Sequence

from infermux.contract.files import ModelFiles
from infermux.contract.remedies import missing_tokenizer
from infermux.pipelines.whisper.config import WhisperConfig
from infermux.text.tokenizer import JsonTokenizer


class WhisperTokenizer(JsonTokenizer):
    def __init__(self, model: ModelFiles, config: WhisperConfig) -> None:
        path = model.find("tokenizer.json")
        if path is None:
            raise missing_tokenizer(model)
        super().__init__(path, bos=config.decoder_start_token_id, eos=[config.eos_token_id])
        #: The token of 0 s. Each later id stands for 20 ms more.
        self.timestamp_begin = config.timestamp_begin

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        """Timestamps count as special tokens, though `tokenizer.json` does not mark them so."""
        if skip_special_tokens:
            ids = [token for token in ids if token < self.timestamp_begin]
        return super().decode(ids, skip_special_tokens=skip_special_tokens)
