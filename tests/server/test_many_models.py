"""Several models in one server."""

import io
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import soundfile
from servers import alone, serving, wait_until

import infermux
from infermux.loading.config import read_config
from infermux.server.served import named_slots
from infermux_conformance.checkpoint import write_checkpoint

CONFIG = """
[models.First-One]
model = "./first"
aliases = ["gpt-4o"]

[models.second]
model = "./second"
max_num_tokens = 64

[models."./third"]

[models.listener]
model = "./whisper"
aliases = "whisper-1"

[models.vectors]
model = "./embedder"

[models.broken]
model = "./broken"

[models.absent]
model = "./absent"
"""
NAMES = {"First-One": "first", "second": "second", "./third": "third"}


@pytest.fixture(scope="module")
def expected(models):
    """Each text model's reply."""
    replies = {}
    for seed, (name, folder) in enumerate(NAMES.items()):
        path = write_checkpoint(models / folder, seed=seed)
        with infermux.load(path, backend="onnxruntime", weights="float32", threads=1) as engine:
            replies[name] = alone(engine).text
    assert len(set(replies.values())) == 3
    return replies


def text_of(server, model):
    return server.chat(model=model).choices[0].message.content


def loaded(server):
    return [model.id for model in server.client.models.list() if model.loaded]


def test_each_repeated_flag_is_served_until_it_is_idle(models, expected, tmp_path):
    flags = ["-m", models / "first", "-m", models / "second", "--name", "tiny", "--idle-timeout", "0.2"]
    with serving(tmp_path, None, *flags) as server:
        assert loaded(server) == []
        assert text_of(server, None) == text_of(server, "tiny") == expected["First-One"]
        assert text_of(server, str(models / "second")) == expected["second"]
        wait_until(lambda: not loaded(server))
        assert text_of(server, "tiny") == expected["First-One"]
        assert server.metric("infermux_model_loads", model="tiny") >= 2


def test_five_hundred_requests_that_switch_models(models, expected, tmp_path):
    (write_checkpoint(models / "broken") / "model.safetensors").write_bytes(b"damaged")
    (config := models / "many.toml").write_text(CONFIG)
    soundfile.write(sound := io.BytesIO(), np.sin(np.arange(1600)), 16_000, format="WAV")
    bound = 4 * (models / "first/model.safetensors").stat().st_size

    def one_request(number):
        name = random.Random(number).choice([*NAMES, *NAMES, "gpt-4o", "whisper-1", "vectors"])
        assert number % 10 or server.metric("infermux_loaded_bytes") <= bound
        if name == "whisper-1":
            server.client.audio.transcriptions.create(model=name, file=sound.getvalue())
        elif name == "vectors":
            assert server.client.embeddings.create(model=name, input="Hello world").data[0].embedding
        elif number % 2:
            assert text_of(server, name) == expected.get(name, expected["First-One"])
        else:
            events = server.client.responses.create(
                model=name, input="Hello world", max_output_tokens=8, stream=True
            )
            assert list(events)[-1].response.output_text == expected.get(name, expected["First-One"])

    with serving(tmp_path, None, "--config", config, "--max-loaded-bytes", str(bound)) as server:
        kinds = {model.id: model.kind for model in server.client.models.list()}
        assert kinds == dict.fromkeys([*NAMES, "broken"], "chat") | {
            "listener": "transcriber",
            "vectors": "embedder",
            "absent": None,
        }
        for name in NAMES:
            text_of(server, name)
        assert loaded(server) == ["second", "./third"]
        assert server.metric("infermux_loaded_bytes") <= bound
        with ThreadPoolExecutor(32) as clients:
            list(clients.map(one_request, range(500)))
        assert 'status="5' not in server.http.get("/metrics").text
        assert all(server.metric("infermux_tokens_total", kind="generated", model=name) for name in NAMES)
        for name in ("broken", "absent"):
            with pytest.raises(openai.InternalServerError, match=f"'{name}' cannot be loaded"):
                server.chat(model=name)
        with pytest.raises(openai.NotFoundError, match="transcriber"):
            server.chat(model="whisper-1")
        with pytest.raises(openai.BadRequestError, match="is 64"):
            server.chat("z " * 100, model="second")
        assert text_of(server, None) == expected["First-One"]


def test_what_a_table_inherits(tmp_path):
    (file := tmp_path / "a.toml").write_text(
        'model = "o/top"\nrevision = "v1"\nweights = "int4"\nthreads = 3\n[session]\ntop_k = 2\nseed = 1\n'
        '[models."o/Other-1.5"]\nthreads = 4\nmax_top_k = 5\n[models."o/Other-1.5".session]\nseed = 2\n'
    )
    config = read_config(file, {"model": "o/flag", "max_top_k": 6})
    own = config.for_model("o/Other-1.5")
    settings = own.settings
    assert (settings.model, settings.revision, settings.weights) == ("o/Other-1.5", None, "int4")
    assert (settings.threads, settings.max_top_k, own.session) == (4, 6, {"top_k": 2, "seed": 2})
    assert [slot.name for slot in named_slots(config, None)] == ["o/flag", "o/Other-1.5"]
    assert [slot.name for slot in named_slots(read_config(file, {"model": "o/Other-1.5"}), None)] == [
        "o/Other-1.5"
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('models = ["a"]', r"\[models.NAME\]"),
        ('[models]\na = "o/a"', r"\[models.NAME\]"),
        ('[models.qwen2.5]\nmodel = "o/a"', r'\[models."qwen2.5"\]'),
        ('[models.a]\nalias = "b"', "aliases"),
        ("[models.a]\naliases = [1]", "line of text"),
        ("[models.a]\ntemperature = 1", r"under \[session\]"),
        ('[models.a]\n[models.b]\naliases = ["a"]', "Two models are called 'a'"),
    ],
)
def test_mistakes_in_a_table(tmp_path, text, words):
    (file := tmp_path / "a.toml").write_text(text)
    with pytest.raises(infermux.ConfigError, match=words):
        named_slots(read_config(file, {}), None)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "mlc"])
def test_a_converted_folder_counts_as_its_checkpoint_does(checkpoint, tmp_path, backend):
    def size(model):
        settings = {"model": str(model), "backend": backend, "weights": "float32"}
        return named_slots(read_config(None, settings), None)[0].recipe.prepare(None)

    command = [
        "convert",
        checkpoint,
        "--backend",
        backend,
        "--weights",
        "float32",
        "--output",
        tmp_path / "out",
    ]
    subprocess.run([sys.executable, "-m", "infermux", *command], check=True)
    assert size(tmp_path / "out") == pytest.approx(size(checkpoint), rel=0.3)
