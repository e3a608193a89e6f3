"""Exports tiny seeded diffusion pipelines with optimum, and records what diffusers paints with them.

diffusers is given NumPy's noise, drawn in its own order, so that a seed means the same on both sides.
"""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

RECORD = "diffusers.npz"
SEED = 7
PROMPT = "The ferry's  café, at 10 o'clock! 很🙂"
IMAGE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
_SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
_V = {"prediction_type": "v_prediction"}
_KARRAS = {"use_karras_sigmas": True}
_LEADING, _TRAILING = {"timestep_spacing": "leading"}, {"timestep_spacing": "trailing"}
#: By export: a scheduler's class and config.
SCHEDULERS = {
    "sd": {
        "pndm": ("PNDMScheduler", _SD | {"skip_prk_steps": True}),
        "pndm-v": ("PNDMScheduler", _SD | _V | {"skip_prk_steps": True}),
        "ddim": ("DDIMScheduler", _SD | {"clip_sample": False, "set_alpha_to_one": False}),
        "ddim-v-trailing": ("DDIMScheduler", _SD | _V | _TRAILING | {"clip_sample": False}),
        "euler": ("EulerDiscreteScheduler", _SD),
        "euler-v-karras-leading": ("EulerDiscreteScheduler", _SD | _V | _KARRAS | _LEADING),
        "ancestral-trailing": ("EulerAncestralDiscreteScheduler", _SD | _TRAILING),
        "dpm": ("DPMSolverMultistepScheduler", _SD),
        "dpm-v-karras": ("DPMSolverMultistepScheduler", _SD | _V | _KARRAS),
        "dpm-leading": ("DPMSolverMultistepScheduler", _SD | _LEADING | {"final_sigmas_type": "sigma_min"}),
    },
    "sd3": {"flow": ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0})},
    "sd3-without-t5": {"flow": ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0})},
}
#: As `paint` takes them.
CALLS = {
    "text": {"steps": 6, "guidance": 3.0, "negative_prompt": "fog", "size": (24, 16)},
    "one-step": {"steps": 1, "guidance": 1.0},
    "image": {"steps": 7, "guidance": 3.0, "image": IMAGE, "strength": 0.7, "size": (40, 24)},
}


def clip(folder, kind, padding):
    import tokenizers
    import transformers

    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = ["t h", "th e</w>", "r r", "' s</w>"]
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), *(pair.replace(" ", "") for pair in merges)]
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    files = str(folder / "vocab.json"), str(folder / "merges.txt")
    tokenizer = transformers.CLIPTokenizer(*files, pad_token=padding, model_max_length=77)
    ends = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 2}
    return tokenizer, kind(transformers.CLIPTextConfig(len(tokens), num_hidden_layers=2, **sizes, **ends))


def t5():
    import tokenizers
    import transformers

    pieces = ["<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyzT,'!"]
    inner = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=2))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    config = transformers.T5Config(len(pieces), d_model=48, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5TokenizerFast(tokenizer_object=inner, extra_ids=0), transformers.T5EncoderModel(
        config
    )


def vae(**config):
    import diffusers

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=2, **blocks, **config)


def stable_diffusion(scratch):
    import diffusers
    import transformers

    tokenizer, encoder = clip(scratch, transformers.CLIPTextModel, "<|endoftext|>")
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=[8, 16],
        layers_per_block=1,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=2,
    )
    scheduler = diffusers.PNDMScheduler(**SCHEDULERS["sd"]["pndm"][1])
    return diffusers.StableDiffusionPipeline(
        vae(), encoder, tokenizer, unet, scheduler, None, None, requires_safety_checker=False
    )


def stable_diffusion_3(scratch):
    import diffusers
    import transformers

    parts = {}
    for suffix, padding in (("", "<|endoftext|>"), ("_2", "!")):
        made = clip(scratch, transformers.CLIPTextModelWithProjection, padding)
        parts[f"tokenizer{suffix}"], parts[f"text_encoder{suffix}"] = made
    parts["tokenizer_3"], parts["text_encoder_3"] = t5()
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=48,
        caption_projection_dim=16,
        pooled_projection_dim=32,
        pos_embed_max_size=32,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    autoencoder = vae(
        scaling_factor=1.5305, shift_factor=0.0609, use_quant_conv=False, use_post_quant_conv=False
    )
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, autoencoder, **parts)


def paint(pipeline, scheduler, call):
    import diffusers
    import PIL.Image
    import torch

    options = {"num_inference_steps": call["steps"], "guidance_scale": call["guidance"]}
    options["negative_prompt"] = call.get("negative_prompt")
    kind = type(pipeline)
    if "size" in call:
        options["width"], options["height"] = call["size"]
    if "image" in call:
        options |= {"image": PIL.Image.fromarray(call["image"]), "strength": call["strength"]}
        kind = getattr(diffusers, kind.__name__.replace("Pipeline", "Img2ImgPipeline"))
    pipeline = kind(**pipeline.components | {"scheduler": scheduler})
    pipeline.set_progress_bar_config(disable=True)
    random = np.random.default_rng(SEED)

    def noise(shape, **_):
        return torch.from_numpy(random.standard_normal(shape, np.float32))

    with mock.patch("torch.randn", noise):
        return pipeline(PROMPT, output_type="np", **options).images[0]


def record(pipeline, name, exports):
    import diffusers

    pictures = {}
    for label, (kind, config) in SCHEDULERS[name].items():
        scheduler = getattr(diffusers, kind)(**config)
        scheduler.save_config(exports / name / "schedulers" / label)
        pictures |= {f"{label}/{key}": paint(pipeline, scheduler, call) for key, call in CALLS.items()}
    np.savez(exports / name / RECORD, **pictures)


def main(exports):
    import diffusers
    import torch
    from optimum.exporters.onnx import main_export

    diffusers.logging.set_verbosity_error()
    for name, build in (("sd", stable_diffusion), ("sd3", stable_diffusion_3)):
        if (exports / name / RECORD).exists():
            continue
        with tempfile.TemporaryDirectory() as scratch:
            torch.manual_seed(0)
            built = build(Path(scratch))
            built.save_pretrained(Path(scratch, name))
            pipeline = type(built).from_pretrained(Path(scratch, name))
            main_export(str(Path(scratch, name)), exports / name, task="text-to-image", do_validation=False)
        if name == "sd3":
            without_t5 = pipeline.components | {"text_encoder_3": None, "tokenizer_3": None}
            record(type(pipeline)(**without_t5), "sd3-without-t5", exports)
        record(pipeline, name, exports)


if __name__ == "__main__":
    os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", CI="true")
    main(Path(os.environ["VENDOR_EXPORTS"]))
