"""Tiny seeded diffusion models, laid out as optimum exports them, and written without PyTorch.

Every input reaches the picture, which is noise. They paint 32x32 pixels, and sides that are multiples of 4.
"""

import json

import numpy as np
import onnx
import onnx.parser
from tokenizers import pre_tokenizers

_WIDTH = 8
_VAE = {"latent_channels": 4, "block_out_channels": [4, 4], "scaling_factor": 0.5}
_CLIP = """(int64[b,n] input_ids) => (float[b,n,8] last_hidden_state, float[b,8] text_embeds,
        float[b,n,8] "hidden_states.0", float[b,n,8] "hidden_states.1") {
    "hidden_states.0" = Gather(table, input_ids)
    "hidden_states.1" = Tanh("hidden_states.0")
    last_hidden_state = Sin("hidden_states.1")
    text_embeds = ReduceMean<axes=[1], keepdims=0>(last_hidden_state) }"""
# A little of the prompt and the time is added to each pixel's channels.
_DENOISE = """
    mixed = Conv<pads=[1,1,1,1]>({0}, kernel)
    words = ReduceMean<axes=[1], keepdims=0>(encoder_hidden_states)
    meaning = MatMul(words, projection)
    column = Constant<value_ints=[-1,1]>()
    times = Reshape(timestep, column)
    phase = MatMul(times, rates)
    offsets = Add(meaning, phase)
    shape = Constant<value_ints=[-1,4,1,1]>()
    bias = Reshape(offsets, shape)
    total = Add(mixed, bias)
    bent = Tanh(total)
    {1} = Mean({0}, bent) }}"""
_UNET = """(float[b,4,h,w] sample, float timestep, float[b,n,8] encoder_hidden_states)
    => (float[b,4,h,w] out_sample) {""" + _DENOISE.format("sample", "out_sample")
_TRANSFORMER = """(float[b,4,h,w] hidden_states, float[b] timestep, float[b,n,16] encoder_hidden_states,
    float[b,16] pooled_projections) => (float[b,4,h,w] out_hidden_states) {""" + _DENOISE.format(
    "hidden_states", "out_hidden_states"
).replace("MatMul(words,", "MatMul(both,").replace(
    "meaning =", "both = Add(words, pooled_projections) meaning ="
)
_ENCODER = """(float[b,3,H,W] sample) => (float[b,8,h,w] latent_parameters) {
    latent_parameters = Conv<strides=[2,2]>(sample, kernel) }"""
_DECODER = """(float[b,4,h,w] latent_sample) => (float[b,3,H,W] sample) {
    large = ConvTranspose<strides=[2,2]>(latent_sample, kernel)
    sample = Softsign(large) }"""


def write_diffusion(folder, kind="unet"):
    """`kind` is `unet` for Stable Diffusion, or `transformer` for SD3."""
    random = np.random.default_rng(0)

    def part(name, graph, config, **shapes):
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> main {graph}')
        for weight, shape in shapes.items():
            values = random.normal(0, 0.001 if weight == "rates" else 0.2, shape).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, weight))
        _write_json(folder / name / "config.json", config)
        onnx.save(model, folder / name / "model.onnx")

    is_unet = kind == "unet"
    for suffix in [""] if is_unet else ["", "_2"]:
        words = write_clip_tokenizer(folder / f"tokenizer{suffix}")
        part(f"text_encoder{suffix}", _CLIP, {}, table=(words, _WIDTH))
    width = _WIDTH if is_unet else 2 * _WIDTH
    sizes = {"block_out_channels": [4, 4]} if is_unet else {"patch_size": 2, "pos_embed_max_size": 96}
    config = {"sample_size": 16, "joint_attention_dim": width, **sizes}
    weights = {"kernel": (4, 4, 3, 3), "projection": (width, 4), "rates": (1, 4)}
    part(kind, _UNET if is_unet else _TRANSFORMER, config, **weights)
    part("vae_encoder", _ENCODER, _VAE, kernel=(8, 3, 2, 2))
    part("vae_decoder", _DECODER, _VAE, kernel=(4, 3, 2, 2))
    scheduler = "DDIMScheduler" if is_unet else "FlowMatchEulerDiscreteScheduler"
    _write_json(folder / "scheduler/scheduler_config.json", {"_class_name": scheduler, "beta_end": 0.005})
    pipeline = "StableDiffusionPipeline" if is_unet else "StableDiffusion3Pipeline"
    _write_json(folder / "model_index.json", {"_class_name": pipeline})
    return folder


def write_clip_tokenizer(folder):
    """One token a byte. Gives the size of its vocabulary."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    _write_json(folder / "vocab.json", {token: index for index, token in enumerate(tokens)})
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return len(tokens)


def _write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
