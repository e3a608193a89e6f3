"""SmolVLM's prompt text, files and settings. The conformance suite covers its sessions."""

import json

import pytest
from PIL import Image

import infermux
from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint

FENCE, RUN = "<fake_token_around_image>", "<image>" * 4
OVERVIEW = f"{FENCE}<global-img>{RUN}{FENCE}"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_vision_checkpoint(tmp_path_factory.mktemp("vision"))


@pytest.mark.parametrize(
    ("size", "edge", "expected"),
    [
        ((8, 40), None, f"{FENCE}<row_1_col_1>{RUN}{FENCE}<row_1_col_2>{RUN}\n\n{OVERVIEW}"),
        ((900, 1), None, f"{FENCE}<row_1_col_1>{RUN}\n{FENCE}<row_2_col_1>{RUN}\n\n{OVERVIEW}"),
        ((24, 40), 16, OVERVIEW),
    ],
    ids=["wide", "a line", "one tile"],
)
def test_a_pictures_text(model, size, edge, expected):
    with infermux.load(model, backend="reference", image_longest_edge=edge) as engine:
        session = engine.create_session()
        session.add_message("user", [noise_picture(0, *size)])
        assert f"user\n{expected}<|im_end|>" in engine.tokenizer.decode(
            session.token_ids, skip_special_tokens=False
        )
        assert len(session.predict(max_new_tokens=2).token_ids) == 2


def test_without_graphs_text_works_and_a_picture_is_refused(model, monkeypatch):
    monkeypatch.setattr("infermux_reference.backend.ReferenceBackend.runs_graphs", lambda *_: False)
    with infermux.load(model, backend="reference") as engine:
        session = engine.create_session()
        with pytest.raises(infermux.UnsupportedFeatureError, match="onnxruntime or openvino"):
            session.add_message("user", [noise_picture(0)])
        session.add_message("user", "Hello")
        assert session.predict(max_new_tokens=2).text


def test_a_text_model_refuses_the_setting(checkpoint):
    with pytest.raises(infermux.UnsupportedFeatureError, match="image_longest_edge"):
        infermux.load(checkpoint, backend="reference", image_longest_edge=16)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config", {"scale_factor": 3}, "scale_factor"),
        ("config", {"vision_config": {"hidden_act": "relu"}}, "hidden_act"),
        ("preprocessor_config", {"do_resize": False}, "do_resize"),
        ("preprocessor_config", {"max_image_size": {"longest_edge": 8}}, "max_image_size"),
    ],
)
def test_what_is_not_supported_is_named(tmp_path, file, changes, message):
    path = write_vision_checkpoint(tmp_path) / f"{file}.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))
    with pytest.raises(infermux.ModelError, match=message):
        infermux.load(tmp_path, backend="reference")


def test_a_shipped_folder_sees_as_its_checkpoint_does(cli, model, tmp_path):
    Image.fromarray(noise_picture(0)).save(tmp_path / "a.png")
    cli("convert", "-m", model, "-b", "onnxruntime", "-o", "shipped")
    done = cli("run", "Hello", "-m", "shipped", "--image", "a.png", "--max-new-tokens", "8", "--json")
    with infermux.load(model, backend="onnxruntime") as engine:
        session = engine.create_session()
        session.add_message("user", [tmp_path / "a.png", "Hello"])
        assert json.loads(done.stdout)["text"] == session.predict(max_new_tokens=8).text
