"""A GGUF file's vocabulary as a `tokenizer.json` that gives llama.cpp's ids."""

from collections.abc import Iterator, Sequence

import attrs
from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from infermux.contract.errors import ModelError
from infermux.models.gguf.header import Header

_SPACE = "▁"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_LONGEST_PIECE = 256  # SentencePiece's own default is 16.
# A file names only one end token, so llama.cpp knows the others by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "</s>"),
    *(
        "<eos>",
        "<end_of_turn>",
        "<turn|>",
        "<|tool_response>",
        "<end_of_utterance>",
        "<|return|>",
        "<|call|>",
    ),
}

_SUFFIX = r"(?:'[sStTmMdD]|'[rRvV][eE]|'[lL][lL])"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"


def _by_word(most_digits: int, letters: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|\p{{N}}{{1,{most_digits}}}|{signs}|{_BLANKS}"


def _by_case(most_digits: int, suffix: str = "") -> str:
    # llama.cpp knows the case of ASCII letters only.
    upper, lower = r"[\p{L}\p{M}&&[^a-z]]", r"[\p{L}\p{M}&&[^A-Z]]"
    words = rf"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{most_digits}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@attrs.frozen
class _PreTokenizer:
    #: Each splits the pieces that the one before it left.
    patterns: tuple[str, ...]
    #: A piece that is a token is not merged up from its bytes. These also begin a text with the begin token.
    prefers_whole_words: bool = False


_PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in {
        "gpt-2 phi-2 granite-docling": _PreTokenizer((_GPT2,)),
        "smollm refact starcoder": _PreTokenizer((r"\p{N}", _GPT2)),
        "llama-bpe llama3 llama-v3 falcon3 lfm2": _PreTokenizer((_by_word(3),), prefers_whole_words=True),
        "dbrx smaug-bpe": _PreTokenizer((_by_word(3),)),
        "qwen2 deepseek-r1-qwen": _PreTokenizer((_by_word(1),)),
        "qwen35": _PreTokenizer((_by_word(1, r"\p{L}\p{M}"),)),
        "tekken pixtral": _PreTokenizer((_by_case(1),), prefers_whole_words=True),
        "gpt-4o": _PreTokenizer((_by_case(3, f"{_SUFFIX}?"),)),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._kind = header.get("tokenizer.ggml.model", str)
        self._pre = header.get("tokenizer.ggml.pre", str)
        self._tokens: list[str] = header.get("tokenizer.ggml.tokens", list) or []
        self._types = header.get("tokenizer.ggml.token_type", list) or [TokenType.NORMAL] * len(self._tokens)

    @property
    def adds_bos(self) -> bool:
        known = _PRE_TOKENIZERS.get(self._pre or "")
        default = self._kind == "llama" or bool(known and known.prefers_whole_words)
        stated = self._header.get("tokenizer.ggml.add_bos_token", bool)
        return self._kind == "gemma4" or (default if stated is None else stated)

    @property
    def is_unnamed(self) -> bool:
        """Whether it is BPE from before files named their pre-tokenizer, where llama.cpp guesses."""
        return self._kind == "gpt2" and not self._pre

    def id_of(self, role: str) -> int | None:
        """Of the `bos` token, say."""
        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        stated = self._header.get(f"tokenizer.ggml.{role}_token_id", int)
        id = defaults.get(role) if stated is None else stated
        return id if id is not None and 0 <= id < len(self._tokens) else None

    def text_of(self, role: str) -> str | None:
        return None if (id := self.id_of(role)) is None else self._tokens[id]

    def end_ids(self) -> list[int]:
        known = {token: id for id, token in self._added() if token in _ENDS}
        if "<|return|>" in known:  # In gpt-oss this ends a message, and the reply goes on.
            known.pop("<|end|>", None)
        stated = (id for role in ("eos", "eot", "eom") if (id := self.id_of(role)) is not None)
        return list(dict.fromkeys([*stated, *known.values()]))

    def tokenizer(self) -> Tokenizer:
        """A `ModelError` gives only the cause, as a clause."""
        builders = {"gpt2": self._byte_level, "llama": self._sentence_piece, "gemma4": self._gemma4}
        if self._kind not in builders:
            raise ModelError(f"its tokenizer is {self._kind!r:.40}, and only BPE and SentencePiece are read")
        if not self._tokens or len(self._types) != len(self._tokens):
            raise ModelError(f"it has {len(self._tokens)} tokens, and types for {len(self._types)}")
        size = len(self._tokens)
        while size and self._types[size - 1] == TokenType.UNUSED:  # They pad it to the embeddings' rows.
            size -= 1
        ids = {token or f"[EMPTY_{id}]": id for id, token in enumerate(self._tokens[:size])}
        if len(ids) != size:
            raise ModelError("its vocabulary has a token twice")
        tokenizer, ends = builders[self._kind](ids), self.end_ids()
        # Files do not say which tokens swallow the blanks after them. llama.cpp goes by the model's name.
        name = (self._header.get("general.name", str) or "").lower()
        is_phi3 = "phi-3" in name or "phi3" in name
        tokenizer.add_tokens(
            [
                AddedToken(
                    token,
                    special=self._types[id] in _SPECIAL or id in ends,
                    normalized=False,
                    rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
                )
                for id, token in self._added()
            ]
        )
        return tokenizer

    def _added(self) -> Iterator[tuple[int, str]]:
        for id, (token, kind) in enumerate(zip(self._tokens, self._types, strict=False)):
            if token and kind in (*_SPECIAL, TokenType.USER_DEFINED):
                yield id, token

    def _byte_level(self, ids: dict[str, int]) -> Tokenizer:
        if (known := _PRE_TOKENIZERS.get(self._pre or "")) is None:
            raise ModelError(
                f"its pre-tokenizer is {repr(self._pre)[:40] if self._pre else 'not named'}, and those that "
                f"are known are {', '.join(sorted(_PRE_TOKENIZERS))}"
            )
        tokenizer = Tokenizer(models.BPE(ids, self._merges(ids), ignore_merges=known.prefers_whole_words))
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in known.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentence_piece(self, ids: dict[str, int]) -> Tokenizer:
        scores = self._header.get("tokenizer.ggml.scores", list) or [0] * len(self._tokens)
        pieces = {token: id for token, id in ids.items() if self._types[id] == TokenType.NORMAL}
        adds_space = self._header.get("tokenizer.ggml.add_space_prefix", bool) is not False
        return _with_spaces(ids, _merges_by_score(pieces, ids, scores), adds_space=adds_space)

    def _gemma4(self, ids: dict[str, int]) -> Tokenizer:
        tokenizer = _with_spaces(ids, self._merges(ids), adds_space=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
        return tokenizer

    def _merges(self, ids: dict[str, int]) -> list[tuple[str, str]]:
        merges: list[str] | None = self._header.get("tokenizer.ggml.merges", list)
        if merges is None:
            raise ModelError("its BPE vocabulary has no merges")
        pairs = ((merge[:cut], merge[cut + 1 :]) for merge in merges if (cut := merge.find(" ", 1)) > 0)
        return [
            (left, right) for left, right in pairs if left in ids and right in ids and left + right in ids
        ]


def _merges_by_score(
    pieces: dict[str, int], ids: dict[str, int], scores: Sequence[float]
) -> list[tuple[str, str]]:
    """SentencePiece joins the neighbours whose union scores highest, and of equals the leftmost.

    Runs of spaces all score alike. There, growing the longest left part first comes to the same.
    """
    ranked = sorted(
        (-scores[id], id if piece.strip(_SPACE) else -1, -cut, piece[:cut], piece[cut:])
        for piece, id in pieces.items()
        for cut in range(1, min(len(piece), _LONGEST_PIECE))
        if piece[:cut] in ids and piece[cut:] in ids
    )
    return [(left, right) for *_, left, right in ranked]


def _with_spaces(ids: dict[str, int], merges: list[tuple[str, str]], *, adds_space: bool) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    first = [normalizers.Prepend(_SPACE)] if adds_space else []
    tokenizer.normalizer = normalizers.Sequence([*first, normalizers.Replace(" ", _SPACE)])
    last = [decoders.Strip(" ", 1, 0)] if adds_space else []
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *last]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
