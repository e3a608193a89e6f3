"""What the other pipelines and a draft model are loaded with, and from which files."""

import json

import pytest

import infermux
from infermux import ConfigError, ModelError, UnsupportedFeatureError
from infermux.contract.backend import Backend
from infermux.loading.config import read_config
from infermux.loading.load import load_engine
from infermux.loading.registry import Registry
from infermux.models.layout import find_models, is_complete, weight_files
from infermux_conformance.diffusion import write_diffusion
from infermux_reference.backend import ReferenceBackend

CONFIG = """\
model = "owner/chat"
backend = "openvino"
weights = "int4"
threads = 3
draft_model = "./small"

[session]
lora_path = "adapter"

[Transcriber]
threads = 1

[painter]
model = "./export"
backend = "onnxruntime"
"""


@pytest.fixture
def read(tmp_path):
    def read(text=CONFIG, **arguments):
        (tmp_path / "my.toml").write_text(text)
        return read_config(tmp_path / "my.toml", arguments)

    return read


def test_pipelines_inherit_the_machine_and_not_the_model(read, tmp_path, monkeypatch):
    def of(name, **arguments):
        settings = read(**arguments).for_pipeline(name).settings
        return settings.model, settings.backend, settings.threads, settings.weights

    assert of("transcriber") == ("openai/whisper-base", "openvino", 1, "auto")
    assert of("painter") == (str(tmp_path / "export"), "onnxruntime", 3, "auto")
    monkeypatch.setenv("INFERMUX_MODEL", "owner/other")
    monkeypatch.setenv("INFERMUX_THREADS", "5")
    assert of("transcriber") == ("openai/whisper-base", "openvino", 5, "auto")
    assert of("transcriber", transcriber={"threads": 7})[2] == 7


def test_targets_are_inherited_unless_the_table_names_a_backend(read):
    config = read("[[targets]]\ndevice = 'npu'\nmodel = 'a/b'\n[speaker]\nbackend = 'openvino'")
    (target,) = config.for_pipeline("transcriber").targets
    assert (target.device, target.model) == ("npu", "openai/whisper-base")
    assert config.for_pipeline("speaker").targets == []


@pytest.mark.parametrize("model", [None, "en_GB-cori-high"])
def test_a_voices_name_finds_it_among_many(read, model):
    settings = read("", speaker={"model": model}).for_pipeline("speaker").settings
    voices = ["en/a/en_US-ljspeech-medium.onnx", "en/b/en_GB-cori-high.onnx"]
    files = [*voices, *(f"{voice}.json" for voice in voices)]
    (found,) = find_models(files, settings.variant)
    voice = voices[bool(model)]
    assert (settings.model, weight_files(found, files)) == ("rhasspy/piper-voices", [f"{voice}.json", voice])


def test_only_an_exports_own_files_are_wanted_and_the_denoiser_is_last():
    wanted = ["model_index.json", "tokenizer/merges.txt", "unet/model.onnx_data", "unet/model.onnx"]
    others = [
        "safety_checker/model.onnx",
        "unet/diffusion_pytorch_model.bin",
        "text_encoder/model.safetensors",
    ]
    (found,) = find_models(wanted + others, None)
    assert weight_files(found, wanted + others) == wanted
    assert (is_complete(found, wanted[:-1]), is_complete(found, wanted)) == (False, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[speaker]\nmodle = 'a'", r"\[speaker\]: 'modle'.*Did you mean 'model'"),
        ("[painter]\nmax_num_tokens = 5", "'max_num_tokens' is no setting here"),
        ("[[painter.targets]]\nmax_top_k = 5", "'max_top_k' is no setting here"),
        ("[transcribe]\nthreads = 1", "Did you mean 'transcriber'"),
        ("painter = 'a/b'", "expected a table"),
    ],
)
def test_mistakes_in_the_tables(read, text, words):
    with pytest.raises(ConfigError, match=words):
        read(text)


def test_each_loader_names_the_right_one(checkpoint, tmp_path):
    for name in ("whisper/model.safetensors", "voice/a.onnx", "voice/a.onnx.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "whisper/config.json").write_text(json.dumps({"model_type": "whisper"}))
    models = {
        "load": checkpoint,
        "load_transcriber": tmp_path / "whisper",
        "load_speaker": tmp_path / "voice",
    }
    models["load_painter"] = write_diffusion(tmp_path / "export")
    for right, model in models.items():
        for wrong in models.keys() - {right}:
            with pytest.raises(ModelError, match=f"infermux.{right},"):
                getattr(infermux, wrong)(model)
    with pytest.raises(ConfigError, match="no default painter"):
        infermux.load_painter()
    with pytest.raises(UnsupportedFeatureError, match="holds float32"):
        infermux.load_painter(models["load_painter"], weights="int8")


def test_a_backend_without_graphs_is_refused_or_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(ReferenceBackend, "load_graph", Backend.load_graph)
    export = write_diffusion(tmp_path)
    with pytest.raises(UnsupportedFeatureError, match=r"reference \(cpu\) runs no .* onnxruntime"):
        infermux.load_painter(export, backend="reference")
    with infermux.load_painter(
        export, targets=[{"backend": "reference"}, {"backend": "onnxruntime"}]
    ) as painter:
        assert painter.backend == "onnxruntime"


def test_a_drafts_and_an_adapters_paths_count_from_the_file(read, tmp_path):
    config = read()
    assert config.settings.draft_model == str(tmp_path / "small")
    assert config.session["lora_path"] == tmp_path / "adapter"


@pytest.mark.parametrize("draft_backend", [None, "ONNXRuntime"])
def test_a_draft_is_loaded_first_and_closed_if_the_model_fails(checkpoint, monkeypatch, draft_backend):
    drafts, create = [], ReferenceBackend.create_engine

    def fail_with_a_draft(backend, request):
        if request.draft is None:
            return create(backend, request)
        drafts.append(request.draft)
        raise RuntimeError("no room")

    monkeypatch.setattr(ReferenceBackend, "create_engine", fail_with_a_draft)
    settings = {"model": checkpoint, "backend": "reference", "threads": 1, "num_draft_tokens": 2}
    settings |= {"draft_model": checkpoint, "draft_backend": draft_backend}
    with pytest.raises(ModelError, match="no room"):
        load_engine(read_config(None, settings), Registry.installed())
    (draft,) = drafts
    assert (draft.info.backend, draft.info.threads) == ((draft_backend or "reference").lower(), 1)
    with pytest.raises(infermux.ClosedError):
        draft.create_session()


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"draft_model": "a/b"}, "Set num_draft_tokens"), ({"draft_backend": "mlc"}, "Set draft_model")],
)
def test_half_of_the_draft_settings(checkpoint, settings, words):
    with pytest.raises(ConfigError, match=words):
        infermux.load(checkpoint, **settings)
