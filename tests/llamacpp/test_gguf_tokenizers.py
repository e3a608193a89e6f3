"""Vocabularies that infermux reads give llama.cpp's ids. They are the real ones of llama.cpp's own tests."""

import random
from types import SimpleNamespace

import gguf
import pytest

from infermux.models.gguf.header import read_header
from infermux.models.gguf.vocabulary import Vocabulary
from infermux_llamacpp.tokenizer import LlamaCppTokenizer

TEXTS = [
    "Hello, World! It's 2024; THEY'RE paying $1234567.89 for camelCaseWords/and_paths/\n\n",
    "  def f(x):\n\t\treturn x  **  2   \r\n\r\n    # naïve café, Straße, İstanbul ÉCOLE Ångström",
    "Привет, Мир! ΑΘΗΝΑ και Ελλάδα. Tiếng Việt có dấu, e\u0301 a\u0308",
    "你好，世界。こんにちは、カタカナ１２３。안녕하세요 세계",
    "สวัสดีครับ ๑๒๓ नमस्ते दुनिया १२३४ வணக்கம் বাংলা ភាសាខ្មែរ",
    "مرحبًا بالعالم ١٢٣٤ שָׁלוֹם עולם አማርኛ ქართული",
    "👩‍👩‍👧 🙂🙂 🇯🇵 ½ Ⅷ x² ... ---- \u00a0\u3000 \u200b!",
]
# For a pre-tokenizer whose own vocabulary llama.cpp does not ship, another's serves as well.
CASES = [
    *((name, None) for name in ("gpt-2", "llama-bpe", "qwen2", "qwen35", "refact", "starcoder")),
    *((name, None) for name in ("llama-spm", "phi-3", "gemma-4")),
    *(("llama-bpe", pre) for pre in ("smollm", "dbrx", "smaug-bpe", "tekken", "gpt-4o", "lfm2")),
]


def with_pre_tokenizer(file, name, path):
    header = read_header(file)
    writer = gguf.GGUFWriter(path, header.architecture)
    for key, value in (header.metadata | {"tokenizer.ggml.pre": name}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        if key != "general.architecture":
            writer.add_key_value(key, value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("name", "pre_tokenizer"), CASES)
def test_the_ids_are_llama_cpps(source, name, pre_tokenizer, tmp_path):
    file = source / f"models/ggml-vocab-{name}.gguf"
    samples = file.with_suffix(".gguf.inp").read_text(encoding="utf-8").split("\n__ggml_vocab_test__\n")
    if pre_tokenizer:
        file = with_pre_tokenizer(file, pre_tokenizer, tmp_path / "vocabulary.gguf")
    ours = Vocabulary(read_header(file)).tokenizer()
    theirs = LlamaCppTokenizer(SimpleNamespace(name=name, path=file))
    rng, whole = random.Random(0), "".join(TEXTS)
    pieces = [whole[start : start + 3] for start in range(len(whole))]
    pieces += [token.content for token in ours.get_added_tokens_decoder().values()][:10]
    mixtures = ["".join(rng.choices(pieces, k=8)) for _ in range(200)]
    for text in (*TEXTS, *samples, *mixtures):
        assert ours.encode(text, add_special_tokens=False).ids == theirs.encode(text), repr(text)
    assert [ours.decode(ours.encode(text).ids) for text in TEXTS] == TEXTS
