"""A tiny voice with Piper's files and inputs. It hums one note a symbol, so a test can read what it said."""

import json
import string
from pathlib import Path

import numpy as np
import onnx

SAMPLE_RATE = 16_000
#: At the usual speed. Padding, and the marks at both ends, are symbols too.
SAMPLES_PER_SYMBOL = 32
SYMBOLS = "_^$ .,;:!?" + string.ascii_lowercase + string.digits + "ðəɛɪɹʊʃˈˌː"
_GRAPH = f"""
<ir_version: 8, opset_import: ["" : 15]>
voice (int64[1, n] input, int64[1] input_lengths, float[3] scales SID) => (float[1, 1, 1, t] output)
<float zero = {{0}}, float one = {{1}}, int64 second = {{1}}, float usual = {{{SAMPLES_PER_SYMBOL}}},
 float pitch = {{0.04}}, int64[3] column = {{1, -1, 1}}, int64[4] row = {{1, 1, 1, -1}} FIRST>
{{
    length_scale = Gather(scales, second)
    length = Mul(length_scale, usual)
    times = Range(zero, length, one)
    shifted = Add(input, sid)
    notes = Cast<to = 1>(shifted)
    rates = Mul(notes, pitch)
    each = Reshape(rates, column)
    phases = Mul(each, times)
    waves = Sin(phases)
    output = Reshape(waves, row)
}}
"""


def write_voice(folder: Path, **changes: object) -> Path:
    """The graph's path. `changes` override its JSON file. It reads letters, so it needs no espeak-ng."""
    config = {
        "audio": {"sample_rate": SAMPLE_RATE},
        "espeak": {"voice": "en"},
        "phoneme_type": "text",
        "phoneme_id_map": {symbol: [number] for number, symbol in enumerate(SYMBOLS)},
        "num_speakers": 1,
    } | changes
    given, fixed = (", int64[1] sid", "") if config["num_speakers"] > 1 else ("", ", int64[1] sid = {0}")
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(
        onnx.parser.parse_model(_GRAPH.replace("SID", given).replace("FIRST", fixed)), folder / "voice.onnx"
    )
    (folder / "voice.onnx.json").write_text(json.dumps(config), encoding="utf-8")
    return folder / "voice.onnx"


def heard(samples) -> str:
    """The symbols in what the first speaker said at the usual speed, without padding and pauses."""
    notes = np.sin(0.04 * np.outer(range(len(SYMBOLS)), range(SAMPLES_PER_SYMBOL)))
    distances = np.linalg.norm(samples.reshape(-1, 1, SAMPLES_PER_SYMBOL) - notes, axis=-1)
    return "".join(SYMBOLS[number] for number in distances.argmin(axis=-1)).replace("_", "")
