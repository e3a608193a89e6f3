"""The tokenizers of CLIP and T5, which give a prompt as a row of fixed length."""

from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from infermux.contract.errors import InputError, ModelError, reraised_as
from infermux.contract.files import read_json

_BEGIN, _END = "<|startoftext|>", "<|endoftext|>"
_CLIP_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"


class PromptTokenizer:
    def __init__(self, folder: Path, length: int, *, truncate: bool = False) -> None:
        """A prompt of over `length` tokens is cut if `truncate` is set, and else refused."""
        self._length = length
        with reraised_as(ModelError, f"Cannot read the tokenizer in {folder}"):
            padding = _padding_token(folder)
            is_clip = (folder / "merges.txt").exists()
            self._tokenizer = (
                _clip(folder, padding) if is_clip else Tokenizer.from_file(str(folder / "tokenizer.json"))
            )
            self._padding = int(self._tokenizer.get_vocab()[padding])
        self._tokenizer.encode_special_tokens = True  # A prompt stays text.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if truncate:
            self._tokenizer.enable_truncation(length)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text).ids
        if len(ids) > self._length:
            raise InputError(
                f"The prompt {text[:30]!r}… has {len(ids)} tokens, and this model reads {self._length}. "
                "Shorten it."
            )
        return ids + [self._padding] * (self._length - len(ids))


def _padding_token(folder: Path) -> str:
    # Where the two differ, as in Stable Diffusion 2, transformers follows the first.
    files = (folder / "special_tokens_map.json", folder / "tokenizer_config.json")
    token = next(filter(None, (read_json(file).get("pad_token") for file in files if file.exists())), _END)
    return str(token["content"] if isinstance(token, dict) else token)


def _clip(folder: Path, padding: str) -> Tokenizer:
    """Diffusion models ship only CLIP's vocabulary and merges."""
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = Tokenizer(models.BPE.from_file(*files, unk_token=_END, end_of_word_suffix="</w>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    words = pre_tokenizers.Split(Regex(_CLIP_WORDS), "removed", invert=True)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    ends = [(token, tokenizer.token_to_id(token)) for token in (_BEGIN, _END)]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{_BEGIN} $A {_END}", special_tokens=ends
    )
    if padding != _END:  # OpenCLIP pads with "!", which transformers then reads as that token everywhere.
        tokenizer.add_tokens([padding])
    return tokenizer
