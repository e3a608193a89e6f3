import io
import os
import sys

import av
import numpy as np
import pytest
import soundfile

from infermux import InputError, UnsupportedFeatureError
from infermux.media.audio import open_audio

FORMATS = [
    ("WAV", "PCM_16", 16_000, 1),
    ("WAV", "PCM_U8", 8_000, 2),
    ("WAVEX", "PCM_24", 96_000, 6),
    ("RF64", "FLOAT", 11_025, 1),
    ("FLAC", "PCM_16", 22_050, 2),
    ("MP3", "MPEG_LAYER_III", 44_100, 2),
    ("OGG", "VORBIS", 32_000, 2),
    ("OGG", "OPUS", 48_000, 1),
]


def encode(samples, format="WAV", subtype=None, rate=16_000, channels=1):
    file = io.BytesIO()
    soundfile.write(file, np.tile(samples[:, None], channels), rate, subtype, format=format)
    return file.getvalue()


def record(samples, container, codec, rate=48_000, **options):
    """As browsers and phones do."""
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def read(audio, **options):
    with open_audio(audio, 16_000, **options) as blocks:
        return np.concatenate(list(blocks))


def assert_same_sound(actual, expected):
    assert (actual.dtype, actual.shape) == (np.float32, expected.shape)
    assert np.abs(actual - expected)[800:-800].max() < 0.05


@pytest.mark.parametrize(("format", "subtype", "rate", "channels"), FORMATS)
def test_formats_whole_and_truncated(sound, format, subtype, rate, channels):
    data = encode(sound(4, rate), format, subtype, rate, channels)
    assert_same_sound(read(data), sound(4))
    for length in (len(data) * 3 // 4, len(data) // 2, 30):
        with pytest.raises(InputError, match=r"truncated|damaged"), open_audio(data[:length], 16_000):
            pass  # Before any of it is read.


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("webm", "libopus", {"live": "1"}),
        ("ipod", "aac", {}),
        ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
        ("ipod", "alac", {}),
        ("adts", "aac", {}),
    ],
)
def test_what_browsers_and_phones_record(sound, container, codec, options):
    heard, expected = read(record(sound(3, 48_000), container, codec, **options)), sound(3)
    delay = np.correlate(heard[:9_000], expected[:8_000]).argmax()  # Some do not state the encoder's.
    assert len(heard) - len(expected) < 1_000
    assert np.corrcoef(heard[delay : delay + len(expected)], expected)[0, 1] > 0.99


@pytest.mark.parametrize("stated", [0, 100, 32_000, 64_000 + 44, 64_000 + 4_096])
def test_a_wav_is_read_whole_whatever_size_it_states(sound, stated):
    wav = encode(sound(2))
    sizes = [size.to_bytes(4, "little") for size in (stated + 36, stated)]
    assert np.array_equal(read(wav[:4] + sizes[0] + wav[8:40] + sizes[1] + wav[44:]), read(wav))


@pytest.mark.parametrize("metadata", [b"LIST\x0c\0\0\0INFOISFT\0\0\0\0", b"TAG" + b"x" * 125])
def test_what_follows_a_wavs_samples_is_not_heard(sound, metadata):
    assert np.array_equal(read(encode(sound(1)) + metadata), read(encode(sound(1))))


def test_joined_mp3s_are_read_to_the_end(sound):
    part = b"ID3\x03\0\0\0\0\x02\0" + bytes(256) + encode(sound(2), "MP3")
    assert len(read(part + part)) == pytest.approx(64_000, abs=3_000)


@pytest.mark.parametrize("signs", [(1, -1), (1, -1, -1, 1)])
def test_an_inverted_channel_does_not_cancel_the_others(sound, signs):
    assert_same_sound(read(np.outer(sound(1), signs)), sound(1))


def test_a_playlist_opens_no_other_file(sound, tmp_path):
    (tmp_path / "other.wav").write_bytes(encode(sound(1)))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(InputError, match="not WAV"):
        read(tmp_path / "list.wav")


def test_paths_and_open_files(sound, tmp_path):
    path = tmp_path / "größe 1.raw"  # The content decides, not the name.
    path.write_bytes(encode(sound(1), "FLAC"))
    with path.open("rb") as file:
        for source in (path, str(path), file, file):
            assert_same_sound(read(source), sound(1))


def test_samples(sound):
    left = np.stack([2 * sound(5, 44_100), np.zeros(5 * 44_100)], axis=1)
    assert_same_sound(read(left, sample_rate=44_100), sound(5))
    for samples in (sound(1).tolist(), np.int16(sound(1) * 32768), np.uint8(sound(1) * 128 + 128)):
        assert_same_sound(read(samples), sound(1))


def test_files_written_to_a_pipe_state_no_length(sound):
    wav, flac = encode(sound(1)), encode(sound(1), "FLAC")
    for size in (b"\xff\xff\xff\xff", b"\x00\xf0\xff\x7f"):
        assert_same_sound(read(wav[:4] + size + wav[8:40] + size + wav[44:]), sound(1))
    assert_same_sound(read(flac[:22] + bytes(4) + flac[26:]), sound(1))


def test_an_mp3_without_a_length_header_is_read_to_its_end(sound):
    noise = np.random.default_rng(0).normal(0, 0.2, 8_000)  # Large first frames, so the estimate is short.
    data = encode(np.concatenate([noise, np.zeros(32_000), sound(1)]), "MP3")
    assert len(read(data[data.index(data[:2], 100) :])) >= 56_000


def test_tags_around_an_mp3(sound):
    data, tag = encode(sound(2), "MP3"), b"ID3\x03\0\0\0\0\x02\0" + bytes(256)
    assert_same_sound(read(tag + data + b"TAG" + bytes(125)), sound(2))
    with pytest.raises(InputError, match="truncated"):
        read(tag + data[: len(data) // 2])


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        (b"", {}, "is empty"),
        (encode(np.zeros(0)), {}, "holds no samples"),
        ([], {}, "holds no samples"),
        (b"Not audio at all.\n" * 100, {}, "not WAV, FLAC, MP3 or Ogg"),
        ("missing.wav", {}, "Cannot read missing.wav"),
        (".", {}, "is a folder"),
        (io.StringIO("text"), {}, "binary"),
        (None, {}, "not NoneType"),
        ([0.0, float("nan")], {}, "NaN"),
        ([1, 2, 3], {}, "no known scale"),
        (np.zeros((2, 16_000)), {}, "transpose"),
        (np.zeros(10), {"sample_rate": 0}, "sample rate 0"),
        (encode(np.zeros(10), rate=1), {}, "sample rate 1"),
        (encode(np.zeros(10)), {"sample_rate": 8_000}, "states its own"),
        (np.broadcast_to(0.0, 25 * 3600 * 16_000), {}, "25.0 hours, over the limit of 24"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(audio, options, message):
    with pytest.raises(InputError, match=message):
        read(audio, **options)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    header, size = encode(np.zeros(0), subtype="PCM_U8", rate=1_000), 25 * 3600 * 1_000
    (tmp_path / "long.wav").write_bytes(header[:40] + size.to_bytes(4, "little"))
    os.truncate(tmp_path / "long.wav", 44 + size)
    with pytest.raises(InputError, match="over the limit"), open_audio(tmp_path / "long.wav", 16_000):
        pass


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UnsupportedFeatureError, match="pip install pillow soundfile soxr av"):
        read(b"RIFF")
