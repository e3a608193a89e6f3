"""The pipeline on a tiny seeded model. tests/oracle checks what a trained one says."""

import json
import math
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import infermux
from infermux import WhisperPerfMetrics, WhisperTextStreamer
from infermux.pipelines.whisper import Segment, Transcript
from infermux_conformance.whisper_checkpoint import write_whisper_checkpoint


def hiss(seconds, level):
    return np.random.default_rng(0).normal(0, level, seconds * 16_000)


def times(parts):
    return [time for part in parts for time in (part.start, part.end)]


def test_backends_agree(whisper, transcriber, sound):
    expected = transcriber.transcribe(sound(40), word_timestamps=True)
    with infermux.load_transcriber(whisper, backend="openvino", threads=1) as other:
        actual = other.transcribe(sound(40), word_timestamps=True)
    assert expected.segments and actual.segments == expected.segments
    assert times(actual.words) == pytest.approx(times(expected.words), abs=0.04)


@pytest.mark.parametrize("level", [0, 1e-4, 3e-3])
def test_silence_gives_empty_text(transcriber, level):
    ends = []
    streamer = WhisperTextStreamer(transcriber.tokenizer, on_finalize=lambda: ends.append(1))
    result = transcriber.transcribe(hiss(5, level), word_timestamps=True, streamer=streamer)
    assert (result.text, result.language, result.segments, result.words, ends) == ("", None, [], [], [1])
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["metrics"]["ttft"]["mean"] is None


def test_quiet_sound_under_a_hum_is_heard(transcriber):
    samples = 0.01 * np.sin(np.arange(80_000) * 2 * np.pi * 50 / 16_000)
    samples[8_000:24_000] += hiss(1, 1e-3)
    assert transcriber.transcribe(samples).text


@pytest.mark.parametrize("level", [0, 1e-3])
def test_times_count_from_the_recordings_start(transcriber, sound, level):
    samples = hiss(65, level)
    samples[40 * 16_000 : 45 * 16_000] += sound(5)
    result = transcriber.transcribe(samples, word_timestamps=True)
    for found in (times(result.segments), times(result.words)):
        assert found == sorted(found) and 39.5 < found[0] < 45 and found[-1] <= result.duration == 65


def test_the_streamer_sees_the_transcript(transcriber, sound):
    pieces, chunks = [], []
    streamer = WhisperTextStreamer(
        transcriber.tokenizer,
        callback_function=pieces.append,
        on_chunk_start=chunks.append,
        on_chunk_end=chunks.append,
    )
    result = transcriber.transcribe(sound(70), streamer=streamer)
    assert "".join(pieces).rstrip() == result.text
    assert chunks == times(result.segments) == sorted(chunks) and chunks[-1] > 60


@pytest.mark.parametrize("spelling", ["de", "DE-at", "<|de|>"])
def test_language_and_task_make_the_prompt(transcriber, sound, spelling):
    seen = []
    streamer = WhisperTextStreamer(transcriber.tokenizer, token_callback_function=seen.append)
    assert transcriber.transcribe(sound(1), spelling, "translate", streamer=streamer).language == "de"
    assert seen[0] == transcriber.tokenizer.encode("<|startoftranscript|><|de|><|translate|>")


def test_a_prompt_comes_before_each_window_and_stays_out_of_the_text(transcriber, sound):
    plain = transcriber.transcribe(sound(1), "en")
    guided, long = (transcriber.transcribe(sound(1), "en", prompt=text) for text in ("b", "b " * 100_000))
    added = guided.metrics.num_input_tokens - plain.metrics.num_input_tokens
    assert added == 1 + len(transcriber.tokenizer.encode(" b"))
    assert plain.token_ids != long.token_ids
    assert transcriber.transcribe(sound(1), "en", prompt=" ").token_ids == plain.token_ids


def test_a_streamers_exception_ends_the_call(transcriber, sound):
    ends = []
    streamer = WhisperTextStreamer(
        transcriber.tokenizer, on_chunk_start=lambda _: 1 / 0, on_finalize=lambda: ends.append(1)
    )
    with pytest.raises(ZeroDivisionError):
        transcriber.transcribe(sound(1), streamer=streamer)
    assert ends == [1] and transcriber.transcribe(sound(1)).text


def test_threads_share_a_transcriber(transcriber, sound):
    recordings = [sound(3), hiss(2, 0.3)] * 2
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(transcriber.transcribe, recordings)) == [
            *map(transcriber.transcribe, recordings)
        ]


def test_memory_stays_flat(transcriber, sound, tmp_path):
    peaks = []
    for minutes in (1, 10):
        soundfile.write(tmp_path / "long.wav", np.tile(sound(60, 8_000), minutes), 8_000)
        tracemalloc.start()
        assert transcriber.transcribe(tmp_path / "long.wav").segments[-1].end > minutes * 60 - 30
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.1 * peaks[0]  # Its samples alone would triple it.


def test_metrics_are_measured_and_pool(transcriber, sound):
    pauses = WhisperTextStreamer(transcriber.tokenizer, on_chunk_start=lambda _: time.sleep(0.1))
    started = time.perf_counter()
    a = transcriber.transcribe(sound(2), word_timestamps=True, streamer=pauses).metrics
    assert a.generate_duration.mean <= (time.perf_counter() - started) * 1000 - 100
    assert isinstance(a, infermux.PerfMetrics) and a.load_time > 0 and a.num_input_tokens == 3
    parts = ("features_extraction", "word_level_timestamps_processing", "inference", "tokenization")
    spent = [getattr(a, f"{name}_duration").mean for name in (*parts, "detokenization")]
    assert min(spent) > 0 and sum(spent) < a.generate_duration.mean
    assert 0 < a.ipot.mean < a.tpot.mean and a.num_generated_tokens == len(a.raw.durations) > 2

    b = transcriber.transcribe(sound(6)).metrics
    assert math.isnan(b.word_level_timestamps_processing_duration.mean)
    both = a + b
    assert both.raw.features_extraction_durations == [m.features_extraction_duration.mean for m in (a, b)]
    assert both.real_time_factor == pytest.approx(sum(both.raw.generate_durations) / 8000)
    assert WhisperPerfMetrics() + a == a + WhisperPerfMetrics() == a
    assert (
        json.loads(json.dumps(both.to_dict(), allow_nan=False))["real_time_factor"] == both.real_time_factor
    )
    assert WhisperPerfMetrics().to_dict()["real_time_factor"] is None


def test_subtitles_keep_text_as_text():
    segment = Segment(start=59.9996, end=3723.5, text="a <b> &\n\nc --> d", token_ids=[])
    result = Transcript(text="", language="en", duration=0, segments=[segment], words=[], metrics=None)
    assert result.to_srt() == "1\n00:01:00,000 --> 01:02:03,500\na <b> & c -> d\n\n"
    assert result.to_vtt() == "WEBVTT\n\n00:01:00.000 --> 01:02:03.500\na &lt;b&gt; &amp; c --&gt; d\n\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": "klingon"}, "de, en, zh"),
        ({"task": "sing"}, "'sing'"),
        ({"streamer": print}, "put and end"),
    ],
)
def test_bad_options(transcriber, sound, options, message):
    with pytest.raises(infermux.ConfigError, match=message):
        transcriber.transcribe(sound(1), **options)


def test_a_model_with_one_language_and_no_alignment_heads(tmp_path, sound):
    folder = write_whisper_checkpoint(tmp_path, lang_to_id=None, task_to_id=None, alignment_heads=[[9, 0]])
    with infermux.load_transcriber(folder, threads=1) as english:
        result = english.transcribe(sound(1))
        assert (result.language, result.metrics.num_input_tokens) == ("en", 1)
        for options in ({"task": "translate"}, {"word_timestamps": True}):
            with pytest.raises(infermux.UnsupportedFeatureError):
                english.transcribe(sound(1), **options)
    with pytest.raises(infermux.ClosedError):
        english.transcribe(sound(1))


def test_bad_models(whisper, tmp_path):
    with pytest.raises(infermux.UnsupportedFeatureError, match="float32"):
        infermux.load_transcriber(whisper, weights="int4")
    for change, message in (
        ({"eos_token_id": 10**6}, "outside"),
        ({"no_timestamps_token_id": None}, "states no"),
    ):
        with pytest.raises(infermux.ModelError, match=message):
            infermux.load_transcriber(write_whisper_checkpoint(tmp_path, **change))
