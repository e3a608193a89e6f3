"""infermux against openvino-genai's WhisperPipeline, both in float32, with timestamps and language detection.

The peer's model comes from optimum-intel:

    optimum-cli export openvino -m openai/whisper-base --weight-format fp32 \\
        --task automatic-speech-recognition-with-past EXPORT
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from harness import Trial, common_flags, interleave, median, print_heading, print_table, speed_ratio

import infermux

#: Five LibriVox recordings at 16 kHz, from Debian's pocketsphinx-testdata.
RECORDINGS = Path("/usr/share/pocketsphinx/test/data/librivox")


def on_infermux(recordings: list[Any], words: bool, **settings: Any) -> Trial:
    transcriber = infermux.load_transcriber(weights="float32", **settings)
    return _trial(recordings, lambda samples: transcriber.transcribe(samples, word_timestamps=words).text)


def on_openvino_genai(recordings: list[Any], words: bool, folder: Path, threads: int) -> Trial:
    import openvino_genai

    # Its defaults are bfloat16 where the CPU has it, and an 8-bit cache.
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    timing = {"word_timestamps": True} if words else {}
    pipeline = openvino_genai.WhisperPipeline(folder, "CPU", INFERENCE_NUM_THREADS=threads, **exact, **timing)
    return _trial(
        recordings, lambda samples: pipeline.generate(samples, return_timestamps=True, **timing).texts[0]
    )


def _trial(recordings: list[Any], transcribe: Callable[[Any], str]) -> Trial:
    def trial() -> dict[str, float]:
        started = time.perf_counter()
        texts = [transcribe(samples) for samples in recordings]
        return {"seconds": time.perf_counter() - started, "words": len(" ".join(texts).split())}

    return trial


def main() -> None:
    parser = common_flags(__doc__, rounds=7)
    parser.set_defaults(model="openai/whisper-base", backends=["onnxruntime", "openvino"])
    parser.add_argument("export", type=Path, help="the folder with the peer's export of the same model")
    parser.add_argument("--recordings", type=int, default=5, help="how many of the five to use")
    parser.add_argument("--joined", action="store_true", help="one long recording: all of them, twice")
    parser.add_argument("--word-timestamps", action="store_true")
    arguments = parser.parse_args()
    paths = sorted(RECORDINGS.glob("*.wav"))[: arguments.recordings]
    if not paths:
        parser.error("install Debian's pocketsphinx-testdata")
    recordings = [soundfile.read(path, dtype="float32")[0] for path in paths]
    if arguments.joined:
        recordings = [np.concatenate(recordings * 2)]
    work, threads = (recordings, arguments.word_timestamps), arguments.threads
    contenders = {"openvino-genai": partial(on_openvino_genai, *work, arguments.export, threads)}
    for backend in arguments.backends:
        settings = {"model": arguments.model, "backend": backend, "device": "cpu", "threads": threads}
        contenders[f"infermux `{backend}`"] = partial(on_infermux, *work, **settings)
    results = interleave(contenders, arguments.rounds)
    peer, audio = results["openvino-genai"], sum(map(len, recordings)) / 16_000
    print_heading(arguments)
    rows = [
        [
            name,
            f"{median(rounds, 'words'):.0f}",
            f"{median(rounds, 'seconds') / audio:.3f}",
            "" if rounds is peer else speed_ratio(rounds, peer, "seconds"),
        ]
        for name, rounds in results.items()
    ]
    print_table(["Library", "Words", "Real-time factor", "Speed against openvino-genai"], rows)


if __name__ == "__main__":
    main()
