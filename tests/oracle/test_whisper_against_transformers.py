"""whisper-tiny gives transformers' tokens and word times on pocketsphinx-testdata's LibriVox recordings."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

import infermux
from infermux.pipelines.whisper.alignment import _warp, split_words
from infermux.pipelines.whisper.features import log_mel

MODEL = "openai/whisper-tiny"
RECORDINGS = sorted(Path("/usr/share/pocketsphinx/test/data/librivox").glob("*.wav"))


@pytest.fixture(scope="module")
def processor():
    return transformers.WhisperProcessor.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def oracle(processor):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL, dtype=torch.float32)

    def transcribe(path, **options):
        samples, rate = soundfile.read(path, dtype="float32")
        inputs = processor(samples, sampling_rate=rate, return_tensors="pt", return_attention_mask=True)
        wanted = {"return_timestamps": True, "return_token_timestamps": True, "return_segments": True}
        output = model.generate(**inputs, **wanted, **options)
        times = torch.cat([segment["token_timestamps"] for segment in output["segments"][0]])
        text, words = processor.tokenizer._decode_asr(
            [{"tokens": output["sequences"], "token_timestamps": times[None]}],
            return_timestamps="word",
            return_language=False,
            time_precision=0.02,
        )
        return output["sequences"][0].tolist(), text.strip(), words["chunks"]

    return transcribe


@pytest.fixture(scope="module")
def cases(oracle):
    assert len(RECORDINGS) == 5, "Install Debian's pocketsphinx-testdata."
    requests = [(path, {}) for path in RECORDINGS] + [
        (RECORDINGS[1], {"language": "de", "task": "translate"})
    ]
    return [(path, options, oracle(path, **options)) for path, options in requests]


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_tokens_and_word_times(backend, cases):
    with infermux.load_transcriber(MODEL, backend=backend, weights="float32") as transcriber:
        for path, options, (tokens, text, words) in cases:
            ours = transcriber.transcribe(path, word_timestamps=True, **options)
            assert (ours.token_ids, ours.text, ours.language) == (tokens, text, options.get("language", "en"))
            assert [word.text for word in ours.words] == [word["text"].strip() for word in words]
            times = [(word.start, word.end) for word in ours.words]
            # transformers lets the last word run past its segment.
            expected = np.minimum([word["timestamp"] for word in words], ours.segments[-1].end)
            np.testing.assert_allclose(times, expected, rtol=0, atol=0.04)


@pytest.mark.parametrize(("mels", "length"), [(80, 12_345), (128, 480_000)])
def test_features(mels, length):
    samples = np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32)
    expected = transformers.WhisperFeatureExtractor(mels)(samples, sampling_rate=16_000).input_features[0]
    np.testing.assert_allclose(log_mel(samples, mels, 1500), expected, atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1), (30, 12), (20, 200)])
def test_time_warping(shape):
    cost = np.random.default_rng(0).normal(size=shape)
    rows, columns = _dynamic_time_warping(cost)
    assert _warp(cost) == columns[np.diff(rows, prepend=-1) > 0].tolist()


@pytest.mark.parametrize(
    ("text", "code", "language"),
    [
        (' He said: "it\'s (nearly) ill-disposed", 3.5 times!', "en", "english"),
        (" ¿Qué pasó? Größe 🙂 so.", "es", "spanish"),
        ("今天天气很好，我们去鑫淼公园。", "zh", "chinese"),
    ],
)
def test_words(processor, text, code, language):
    tokens = processor.tokenizer.encode(text, add_special_tokens=False)
    words, _, indices = transformers.models.whisper.tokenization_whisper._combine_tokens_into_words(
        processor.tokenizer, tokens, language
    )
    ours = [(word.text, word.first, word.last) for word in split_words(tokens, processor.tokenizer, code)]
    assert ours == [(word, found[0], found[-1]) for word, found in zip(words, indices, strict=True)]
