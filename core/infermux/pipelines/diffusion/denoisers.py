"""The two kinds of model: how each reads a prompt, and how its denoiser is called."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from infermux.contract.graph import Arrays
from infermux.contract.protocols import Floats
from infermux.pipelines.diffusion.options import MAX_SIDE, Canvas
from infermux.pipelines.diffusion.parts import Clocks, Network, Parts
from infermux.pipelines.diffusion.tokenizer import PromptTokenizer

_CLIP_TOKENS = 77
_T5_TOKENS = 256


class TextEncoder:
    def __init__(
        self, parts: Parts, suffix: str, output: str, tokens: int, *, truncate: bool = False
    ) -> None:
        self._network = parts.open(f"text_encoder{suffix}", ["input_ids"], [output])
        tokens = min(tokens, self._network.config.get("max_position_embeddings", tokens))
        self._tokenizer = PromptTokenizer(parts.folder / f"tokenizer{suffix}", tokens, truncate=truncate)

    def run(self, prompts: Sequence[str], clocks: Clocks) -> Arrays:
        return self._network.run({"input_ids": np.array([*map(self._tokenizer.encode, prompts)])}, clocks)


class Denoiser(ABC):
    """Its defaults are those of diffusers' pipelines."""

    network: Network
    steps: int
    guidance: float
    strength: float
    #: Its input and its output of latents.
    ports: tuple[str, str]

    @abstractmethod
    def canvas(self, scale: int) -> Canvas:
        """Its sizes, where a latent stands for `scale` pixels each way."""

    @abstractmethod
    def skipped_steps(self, steps: int, strength: float) -> int:
        """How many of the first steps a starting image stands for."""

    @abstractmethod
    def read(self, prompts: Sequence[str], clocks: Clocks) -> Arrays:
        """The inputs that stay the same at every step, with a row for each prompt."""

    def predict(self, latents: Floats, timestep: float, prompts: Arrays, clocks: Clocks) -> Floats:
        """What it makes of one set of latents under each of the prompts."""
        rows = len(prompts["encoder_hidden_states"])
        port = self.network.graph.inputs["timestep"]
        time = timestep if port.dtype.kind == "f" else round(timestep)
        inputs = {
            self.ports[0]: np.repeat(latents, rows, axis=0),
            "timestep": np.full([size or rows for size in port.shape], time),
        }
        return self.network.run(inputs | prompts, clocks)[self.ports[1]].astype(np.float32, copy=False)


class UNet(Denoiser):
    """Stable Diffusion 1 and 2."""

    steps, guidance, strength = 50, 7.5, 0.8
    ports = ("sample", "out_sample")

    def __init__(self, parts: Parts) -> None:
        self._clip = TextEncoder(parts, "", "last_hidden_state", _CLIP_TOKENS)
        self.network = parts.open("unet", ["sample", "timestep", "encoder_hidden_states"], ["out_sample"])

    def canvas(self, scale: int) -> Canvas:
        required = self.network.required
        # An exported UNet doubles its sizes on the way up, so each halving on the way down must be exact.
        multiple = scale * 2 ** (len(required("block_out_channels")) - 1)
        return Canvas(native_side=required("sample_size") * scale, multiple=multiple, longest_side=MAX_SIDE)

    def skipped_steps(self, steps: int, strength: float) -> int:
        return steps - int(steps * strength)

    def read(self, prompts: Sequence[str], clocks: Clocks) -> Arrays:
        return {"encoder_hidden_states": self._clip.run(prompts, clocks)["last_hidden_state"]}


class Transformer(Denoiser):
    """SD3, with or without its T5 encoder."""

    steps, guidance, strength = 28, 7.0, 0.6
    ports = ("hidden_states", "out_hidden_states")

    def __init__(self, parts: Parts) -> None:
        has_t5 = "text_encoder_3" in parts
        self._t5 = TextEncoder(parts, "_3", "last_hidden_state", _T5_TOKENS) if has_t5 else None
        self._clips = [
            TextEncoder(parts, n, "text_embeds", _CLIP_TOKENS, truncate=has_t5) for n in ("", "_2")
        ]
        inputs = ["hidden_states", "timestep", "encoder_hidden_states", "pooled_projections"]
        self.network = parts.open("transformer", inputs, ["out_hidden_states"])
        self._width = int(self.network.required("joint_attention_dim"))

    def canvas(self, scale: int) -> Canvas:
        required = self.network.required
        patch = scale * required("patch_size")
        longest = min(MAX_SIDE, patch * required("pos_embed_max_size"))
        return Canvas(native_side=required("sample_size") * scale, multiple=patch, longest_side=longest)

    def skipped_steps(self, steps: int, strength: float) -> int:
        return int(steps - steps * strength)

    def read(self, prompts: Sequence[str], clocks: Clocks) -> Arrays:
        t5 = self._t5.run(prompts, clocks)["last_hidden_state"] if self._t5 else None
        clips = [clip.run(prompts, clocks) for clip in self._clips]
        states = np.concatenate([_last_layer_but_one(outputs) for outputs in clips], axis=-1)
        states = np.pad(states, [(0, 0), (0, 0), (0, self._width - states.shape[-1])])
        return {
            "encoder_hidden_states": np.concatenate([states, np.zeros_like(states) if t5 is None else t5], 1),
            "pooled_projections": np.concatenate([outputs["text_embeds"] for outputs in clips], axis=-1),
        }


def _last_layer_but_one(outputs: Arrays) -> Floats:
    count = sum(name.startswith("hidden_states.") for name in outputs)
    return outputs[f"hidden_states.{count - 2}"]
