"""Painting with the tiny models. `tests/exports` compares the arithmetic with diffusers'."""

import io
import json
import shutil
import time

import numpy as np
import pytest
from PIL import Image

import infermux
from infermux import ConfigError, InputError, ModelError, UnsupportedFeatureError
from infermux_conformance.diffusion import write_diffusion

PHOTO = np.random.default_rng(0).integers(0, 256, (22, 41, 3), np.uint8)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {kind: write_diffusion(tmp_path_factory.mktemp(kind), kind) for kind in ("unet", "transformer")}


@pytest.fixture(scope="module", params=["unet", "transformer"])
def painter(request, folders):
    with infermux.load_painter(folders[request.param], threads=1) as painter:
        yield painter


@pytest.fixture
def folder(folders, tmp_path):
    return shutil.copytree(folders["unet"], tmp_path / "model")


def test_the_reported_seed_repeats_and_every_option_matters(painter):
    first = painter.paint("a ferry", steps=3)
    assert painter.paint("a ferry", steps=3).seed != first.seed
    call = {"prompt": "a ferry", "steps": 3, "seed": first.seed}
    assert np.array_equal(painter.paint(**call).pixels, first.pixels)
    changes = {
        "prompt": "a fort",
        "negative_prompt": "fog",
        "steps": 4,
        "guidance": 0,
        "seed": first.seed + 1,
    }
    for name, value in (changes | {"image": np.eye(32)}).items():
        assert not np.array_equal(painter.paint(**call | {name: value}).pixels, first.pixels), name


def test_latents_replace_the_seeds_noise(painter):
    noise = np.random.default_rng(5).standard_normal((4, 16, 16), np.float32)
    given, seeded = painter.paint("a", steps=2, latents=noise), painter.paint("a", steps=2, seed=5)
    assert np.array_equal(given.pixels, seeded.pixels)


@pytest.mark.parametrize(
    ("call", "size"),
    [
        ({}, (32, 32)),
        ({"size": 8}, (8, 8)),
        ({"size": (16, 8)}, (16, 8)),
        ({"size": "16 × 8"}, (16, 8)),
        ({"image": PHOTO}, (40, 20)),
        ({"image": PHOTO, "size": "8x12"}, (8, 12)),
        ({"image": np.zeros((1000, 4000), np.uint8)}, (64, 16)),
    ],
)
def test_sizes(painter, call, size):
    assert painter.paint("a", steps=1, **call).image.size == size


@pytest.mark.parametrize(("steps", "strength", "run"), [(1, 0.8, 1), (10, 0.01, 1), (10, 0.5, 5), (4, 1, 4)])
def test_an_image_always_gets_a_step(painter, steps, strength, run):
    seen = []
    painter.paint("a", image=PHOTO, steps=steps, strength=strength, on_step=lambda *step: seen.append(step))
    assert seen == [(done, run) for done in range(1, run + 1)]


def test_on_step_cancels_and_its_exception_is_unchanged(painter):
    before = painter.paint("a", steps=3, seed=0)
    with pytest.raises(infermux.CancelledError, match="step 2 of 3"):
        painter.paint("a", steps=3, on_step=lambda done, _: done == 2)
    with pytest.raises(ZeroDivisionError):
        painter.paint("a", steps=3, on_step=lambda *_: 1 / 0)
    assert np.array_equal(painter.paint("a", steps=3, seed=0).pixels, before.pixels)


def test_metrics_add_up_and_leave_callbacks_out(painter):
    started = time.perf_counter()
    metrics = painter.paint(
        "a", steps=4, image=PHOTO, strength=0.5, on_step=lambda *_: time.sleep(0.05)
    ).metrics
    elapsed = (time.perf_counter() - started) * 1000
    raw, is_unet = metrics.raw, "unet" in painter.model
    own, other = (raw.unet_inference_durations, raw.transformer_inference_durations)[:: 1 if is_unet else -1]
    assert (len(own), other) == (2, [])
    assert all(0 < inside < step for inside, step in zip(own, raw.iteration_durations, strict=True))
    assert list(metrics.text_encoder_infer_duration) == ["text_encoder", "text_encoder_2"][: 2 - is_unet]
    rest = [metrics.vae_encoder_infer_duration, metrics.vae_decoder_infer_duration]
    rest += metrics.text_encoder_infer_duration.values()
    assert min(metrics.load_time, *rest) > 0
    assert metrics.inference_duration == pytest.approx(sum(own) + sum(rest))
    assert metrics.inference_duration < metrics.generate_duration < elapsed - 100
    plain = json.loads(json.dumps(metrics.to_dict(), allow_nan=False))
    assert plain["iteration_duration"]["mean"] == pytest.approx(np.mean(raw.iteration_durations))
    assert (plain["unet_infer_duration"]["mean"] is None) != is_unet


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ({"prompt": "x" * 76}, InputError, "78 tokens, and this model reads 77"),
        ({"prompt": "<|endoftext|>" * 6}, InputError, "80 tokens"),
        ({"prompt": "x" * 10**7}, InputError, "limit is 10,000"),
        ({"prompt": "\ud800"}, InputError, "Unicode"),
        ({"prompt": ["a"]}, InputError, "is text"),
        ({"steps": 0}, ConfigError, "at least 1 and at most 500"),
        ({"guidance": float("nan")}, ConfigError, "guidance"),
        ({"latents": np.full((4, 16, 16), np.inf)}, infermux.InferenceError, "not numbers"),
        ({"size": (30, 32)}, ConfigError, "30x32: each side is a multiple of 4"),
        ({"size": 4096}, ConfigError, "up to"),
        ({"size": "big"}, ConfigError, "512x768"),
        ({"seed": -1}, ConfigError, "seed"),
        ({"strength": 0.5}, ConfigError, "Give an image"),
        ({"strength": 0, "image": PHOTO}, ConfigError, "above 0"),
        ({"image": b"not a picture"}, InputError, "PNG"),
        ({"image": "absent.png"}, InputError, "absent.png"),
        ({"negative_prompt": "fog", "guidance": 1}, ConfigError, "no effect"),
        ({"scheduler": "lms"}, ConfigError, "one of ddim"),
        ({"latents": np.zeros(3)}, InputError, r"\[1, 4, 16, 16\]"),
    ],
)
def test_bad_calls(painter, call, error, words):
    with pytest.raises(error, match=words):
        painter.paint(**{"prompt": "a"} | call)


@pytest.mark.parametrize("scheduler", ["ddim", "pndm", "euler", "euler_ancestral", "dpm_solver"])
@pytest.mark.parametrize("karras", [False, True])
def test_a_scheduler_replaces_one_that_is_refused(folder, scheduler, karras):
    config = {"_class_name": "LMSDiscreteScheduler", "use_karras_sigmas": karras}
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(config))
    with infermux.load_painter(folder, threads=1) as painter:
        with pytest.raises(UnsupportedFeatureError, match=f"LMSDiscreteScheduler.*{scheduler}"):
            painter.paint("a")
        for steps in (1, 2, 500):
            metrics = painter.paint("a", steps=steps, size=4, scheduler=scheduler).metrics
            assert len(metrics.raw.iteration_durations) == steps


def test_a_schedulers_unimplemented_setting_is_named(folder):
    config = {"_class_name": "DDIMScheduler", "rescale_betas_zero_snr": True}
    (folder / "scheduler/scheduler_config.json").write_text(json.dumps(config))
    with infermux.load_painter(folder) as painter, pytest.raises(UnsupportedFeatureError, match="zero_snr"):
        painter.paint("a")


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("unet/model.onnx", None, "optimum-cli export onnx"),
        ("unet/model.onnx", "", "unet/model.onnx"),
        ("unet/config.json", "{}", "unet/config.json lacks 'block_out_channels'"),
        ("vae_decoder/model.onnx", None, "no vae_decoder/model.onnx"),
        ("tokenizer/vocab.json", "{", "tokenizer"),
        ("scheduler/scheduler_config.json", None, "scheduler_config.json"),
        ("model_index.json", '{"_class_name": "FluxPipeline"}', "FluxPipeline"),
    ],
)
def test_damaged_exports(folder, name, content, words):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(ModelError, match=words):
        infermux.load_painter(folder)


def test_without_an_encoder_only_images_are_refused(folder):
    shutil.rmtree(folder / "vae_encoder")
    with infermux.load_painter(folder) as painter:
        painter.paint("a", steps=1)
        with pytest.raises(UnsupportedFeatureError, match="vae_encoder"):
            painter.paint("a", image=PHOTO)
    with pytest.raises(infermux.ClosedError):
        painter.paint("a")


def test_the_command_writes_what_the_library_paints(cli, folder, tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "in.png")
    flags = ["-m", folder, "--image", "in.png", "--steps", "5", "--size", "16x8", "--negative-prompt", "fog"]
    done = cli("paint", "é", "-o", "out.png", "--stats", "--json", *flags)
    assert "4 steps of" in done.stderr
    with infermux.load_painter(folder) as painter:
        painting = painter.paint(
            "é", "fog", 5, size=(16, 8), seed=json.loads(done.stdout)["seed"], image=PHOTO
        )
    for file in (tmp_path / "out.png", io.BytesIO(painting.encode())):
        assert np.array_equal(Image.open(file, formats=["PNG"]), painting.image)
    assert "folder that exists" in cli("paint", "a", "-o", "absent/out.png", fails=True).stderr
