"""One contender of `embedding.py`. It embeds `passages.json` for each line that it reads."""

import json
import sys
import time
from pathlib import Path

import numpy as np

# sentence-transformers pads each batch, so on a CPU its default of 32 is not always its fastest.
_BATCH_SIZES = (8, 32)


def on_infermux(**settings):
    import infermux

    embedder = infermux.load_embedder(device="cpu", **settings)
    return [lambda texts: embedder.embed(texts, truncate=True).vectors]


def on_sentence_transformers(name, model, threads):
    import sentence_transformers as st
    import torch

    torch.set_num_threads(threads)
    backend, _, is_quantized = name.partition("-")
    options = {}
    if backend == "onnx":
        import onnxruntime

        options["session_options"] = onnxruntime.SessionOptions()
        options["session_options"].intra_op_num_threads = threads
    elif backend == "openvino":
        options["ov_config"] = {"INFERENCE_NUM_THREADS": threads}
    if is_quantized:
        st.SentenceTransformer(model, device="cpu", backend=backend).save(name)
        model, options["file_name"] = name, quantized(name, backend)
    loaded = st.SentenceTransformer(model, device="cpu", backend=backend, model_kwargs=options)
    return [lambda texts, size=size: loaded.encode(texts, batch_size=size) for size in _BATCH_SIZES]


def quantized(folder, backend):
    """Saves an int8 copy as sentence-transformers' docs say, and gives its name."""
    import sentence_transformers as st

    loaded = st.SentenceTransformer(folder, device="cpu", backend=backend)
    if backend == "onnx":
        st.export_dynamic_quantized_onnx_model(loaded, "avx512_vnni", folder)
        return "onnx/model_qint8_avx512_vnni.onnx"
    # Its own function for OpenVINO calibrates on a data set from the hub. This does so on the passages.
    import nncf
    import openvino

    graph = openvino.Core().read_model(f"{folder}/openvino/openvino_model.xml")
    texts = json.loads(Path("passages.json").read_bytes())[:300]
    samples = [dict(loaded.tokenizer(text, truncation=True, return_tensors="np")) for text in texts]
    result = nncf.quantize(graph, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(result, f"{folder}/openvino/openvino_model_qint8_quantized.xml")
    return "openvino/openvino_model_qint8_quantized.xml"


def timed(embed, texts):
    started = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - started, vectors


def main(name, **job):
    texts = json.loads(Path("passages.json").read_bytes())
    ways = on_infermux(**job) if name.startswith("infermux") else on_sentence_transformers(name, **job)
    # This warms it up, too.
    embed = min(ways, key=lambda way: min(timed(way, texts[: len(texts) // 8 + 1])[0] for _ in range(2)))
    print(json.dumps({"seconds": 0}), flush=True)
    for _ in sys.stdin:
        seconds, vectors = timed(embed, texts)
        np.save(f"{name}.npy", vectors)
        print(json.dumps({"seconds": seconds}), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
