from types import SimpleNamespace

import pytest

from infermux import WhisperTextStreamer
from infermux.pipelines.whisper.decoding import split
from infermux.pipelines.whisper.metrics import Stopwatch
from infermux.pipelines.whisper.relay import Relay


def recording(tokenizer, **options):
    events = []
    streamer = WhisperTextStreamer(
        tokenizer,
        callback_function=events.append,
        on_chunk_start=lambda time: events.append(("start", time)),
        on_chunk_end=lambda time: events.append(("end", time)),
        on_finalize=lambda: events.append(None),
        **options,
    )
    return streamer, events


@pytest.mark.parametrize("skip_prompt", [False, True])
def test_a_first_timestamp_opens_a_chunk_and_is_not_decoded(skip_prompt):
    streamer, events = recording(SimpleNamespace(timestamp_begin=100), skip_prompt=skip_prompt)
    streamer.put([150])
    assert events == [("start", 1.0)]


@pytest.mark.parametrize("prompt", ["", "<|startoftranscript|><|en|>"])
def test_chunks_hold_their_words(transcriber, prompt):
    tokenizer, seen = transcriber.tokenizer, []
    streamer, events = recording(tokenizer, skip_prompt=True, token_callback_function=seen.extend)
    ids = tokenizer.encode("<|0.00|>é b<|1.00|><|1.50|> c<|2.00|>")
    for _ in range(2):  # It can be used again.
        if prompt:
            streamer.put(tokenizer.encode(prompt))
        for token in ids:
            streamer.put([token])
        streamer.end()
    once = [("start", 0), "é ", "b", ("end", 1), ("start", 1.5), " ", "c", ("end", 2), None]
    assert (events, seen) == (once * 2, ids * 2)


def test_time_precision_and_several_tokens_at_once(transcriber):
    streamer, events = recording(transcriber.tokenizer, time_precision=0.04)
    streamer.put([transcriber.tokenizer.encode("<|1.00|>a<|2.00|>")])
    assert events == [("start", 2), "a", ("end", 4)]


@pytest.mark.parametrize(
    ("window", "streamed", "next_tick"),
    [
        ("<|0.00|>a<|1.00|><|2.00|>b<|3.00|>", [60, "a", 61, 62, "b", 63], 500),
        ("<|0.00|>a<|1.00|><|2.00|>cut off", [60, "a", 61], 50),
        ("<|0.00|>a<|1.00|><|1.00|>", [60, "a", 61], 50),
        ("<|0.50|>endless", [60.5, "endless", 70], 500),
        ("<|0.00|>late<|29.00|>", [60, "late", 70], 500),
    ],
)
@pytest.mark.parametrize("live", [True, False])
def test_only_what_stays_is_streamed(transcriber, window, streamed, next_tick, live):
    streamer, events = recording(transcriber.tokenizer)
    tokens, relay = transcriber.tokenizer.encode(window), Relay(streamer, transcriber._config, Stopwatch())
    relay.begin_window([transcriber.tokenizer.bos_id], 3000, 3500)
    for length in range(1, len(tokens) + 1) if live else ():
        relay.follow(tokens[:length])
    spans, done = split(tokens, transcriber.tokenizer.timestamp_begin, 500)
    relay.end_window(tokens, spans)
    assert ([event if isinstance(event, str) else event[1] for event in events], done) == (
        streamed,
        next_tick,
    )
