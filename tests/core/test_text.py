import hashlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer

from infermux import InputError, TextStreamer
from infermux.text.detokenizer import Detokenizer
from infermux.text.encoding import encode_after, encode_escaped, escape
from infermux.text.reading.buffer import ReplyBuffer
from infermux.text.reading.markup import Markup
from infermux.text.tokenizer import JsonTokenizer, fingerprint

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
TEXTS = st.lists(
    st.sampled_from(["Hello", " world", " ", "b", "\n", "很", "🙂", "é", "</s>", "<|im_end|>"]), max_size=12
)


@pytest.fixture(scope="module")
def byte_level(checkpoint):
    return JsonTokenizer(checkpoint / "tokenizer.json", bos=None, eos=["<|im_end|>"])


@pytest.fixture(scope="module")
def pieces(sentencepiece_checkpoint):
    return JsonTokenizer(sentencepiece_checkpoint / "tokenizer.json", bos="<s>", eos=["</s>"])


@pytest.fixture(scope="module", params=["byte_level", "pieces"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def streamed(tokenizer, ids, prompt=(), **options):
    """What has been handed out after each token, and after the end."""
    texts, seen = [], []
    streamer = TextStreamer(tokenizer, callback_function=texts.append, **options)
    streamer.put(list(prompt))
    for token in ids:
        streamer.put([token])
        seen.append("".join(texts))
    streamer.end()
    return [*seen, "".join(texts)]


@seeded
@given(TEXTS, st.integers(0, 40))
def test_pieces_join_to_the_whole_wherever_a_reply_is_resumed(tokenizer, parts, cut):
    ids = tokenizer.encode("".join(parts))
    before, after = Detokenizer(tokenizer.decode), Detokenizer(tokenizer.decode, ids[:cut])
    texts = [*map(before.push, ids[:cut]), *map(after.push, ids[cut:]), after.flush()]
    assert "".join(texts) == tokenizer.decode(ids)
    assert "\ufffd" not in "".join(texts)


@seeded
@given(TEXTS, TEXTS)
def test_text_that_continues_tokens_gains_no_space(tokenizer, first, second):
    head, tail = tokenizer.encode("b" + "".join(first)), "".join(second)
    for special in (True, False):
        ids = encode_after(tokenizer, head[-1], tail, special=special)
        assert b"".join(map(tokenizer.token_bytes, ids)) == tail.encode()


@seeded
@given(TEXTS)
def test_escaped_text_holds_no_control_token(tokenizer, parts):
    (end,), content = tokenizer.eos_ids, "".join(parts)
    control = tokenizer.decode([end], skip_special_tokens=False)
    ids = encode_escaped(tokenizer, None, control + escape(tokenizer, content) + control)
    assert ids.count(end) == 2
    assert b"".join(map(tokenizer.token_bytes, ids[1:-1])) == content.encode()


@seeded
@given(
    st.lists(st.text("abc", min_size=1, max_size=3)),
    st.lists(st.text("abc", min_size=2, max_size=4), max_size=2),
)
def test_the_buffer_cuts_before_the_first_stop(tokens, stops):
    buffer, released, seen = ReplyBuffer(Markup(), stops), "", ""
    for index, token in enumerate(tokens):
        seen += token
        buffer.push(index, token, is_over=index == len(tokens) - 1)
        release = buffer.release()
        assert release.text == "".join(tokens[i] for i in release.ids)
        released += release.text + release.remainder
        found = [seen.index(stop) for stop in stops if stop in seen]
        assert buffer.stop == min(found, default=None)
        if found:
            break
    assert released == seen[: buffer.stop]


def test_bytes_that_are_not_utf8_come_out_as_one_shot_decoding_has_them(byte_level):
    lead, *_ = byte_level.encode("很")
    ids = [lead] * 40 + byte_level.encode("b") + [lead, *byte_level.eos_ids]
    assert streamed(byte_level, ids)[-1] == byte_level.decode(ids)


def test_words_come_whole_and_keep_their_spaces(pieces):
    assert streamed(pieces, pieces.encode("Hello world")) == ["", "Hello ", "Hello world"]


@pytest.mark.parametrize("text", ["สวัสดี", "ひらがな", "很好🙂", "b\n"])
def test_unspaced_scripts_and_line_breaks_come_at_once(tokenizer, text):
    ids = tokenizer.encode(text)
    assert streamed(tokenizer, ids)[len(ids) - 1] == text


def test_compact_json_and_endless_words_flow(byte_level):
    assert '{"b":[1,2],' in streamed(byte_level, byte_level.encode('{"b":[1,2],"c":3}'))
    assert len(streamed(byte_level, byte_level.encode("b" * 200))[-2]) > 150


@pytest.mark.parametrize("unit", [" world", "b", "很", "<|im_end|>", None])
def test_work_grows_linearly_without_line_breaks(byte_level, unit):
    class Counting:
        decoded = 0

        def decode(self, ids, **options):
            self.decoded += len(ids)
            return byte_level.decode(ids, **options)

    ids = ((byte_level.encode(unit) if unit else byte_level.encode("很")[:1]) * 20_000)[:20_000]
    streamer = TextStreamer(counting := Counting(), callback_function=len)
    for token in ids:
        streamer.put([token])
    assert counting.decoded < 40 * len(ids)


def test_the_prompt_and_special_tokens(byte_level):
    prompt, ids, tokens = byte_level.encode("Hello wo"), byte_level.encode("b<|im_end|>"), []
    assert streamed(byte_level, ids, prompt, token_callback_function=tokens.extend) == ["Hello wo"] * 2 + [
        "Hello wob"
    ]
    assert tokens == prompt + ids
    tokens.clear()
    assert (
        streamed(byte_level, ids, prompt, skip_prompt=True, token_callback_function=tokens.extend)[-1] == "b"
    )
    assert tokens == ids
    for options in ({"skip_special_tokens": False}, {"decode_kwargs": {"skip_special_tokens": False}}):
        assert streamed(byte_level, ids, **options)[-1] == "b<|im_end|>"


def test_without_a_callback_it_prints_and_takes_a_batch_of_one(byte_level, capsys):
    streamer = TextStreamer(byte_level)
    streamer.put(np.array([byte_level.encode("Hello")]))
    streamer.put(np.array(byte_level.encode(" world")))
    streamer.end()
    assert capsys.readouterr().out == "Hello world\n"
    with pytest.raises(InputError, match="batch of 2"):
        streamer.put([[1], [2]])


def test_text_that_is_not_unicode_is_refused(tokenizer):
    with pytest.raises(InputError, match="Unicode"):
        tokenizer.encode("\ud800")


@pytest.mark.parametrize("model", ["checkpoint", "sentencepiece_checkpoint"])
def test_a_token_has_one_text(model, request, tmp_path):
    added = ["▁▁▁▁", "ĠĠx", "  y", "\t\t", "<z▁z>"]
    file = Tokenizer.from_file(str(request.getfixturevalue(model) / "tokenizer.json"))
    file.add_tokens([AddedToken(text, normalized=False) for text in added])
    file.save(str(tmp_path / "tokenizer.json"))
    tokenizer = JsonTokenizer(tmp_path / "tokenizer.json", bos=None, eos=[])
    lead = tokenizer.encode("Hello")
    spellings = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
    for token, spelling in enumerate(spellings):
        text = tokenizer.decode([*lead, token], skip_special_tokens=False)
        assert text == "Hello" + spelling.decode(errors="replace")
    saved = [*spellings[: -len(added)], *(text.encode() for text in added)]
    assert fingerprint(tokenizer) == hashlib.sha256(",".join(map(bytes.hex, saved)).encode()).hexdigest()
