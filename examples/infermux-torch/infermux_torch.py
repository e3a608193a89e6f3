"""An infermux backend on PyTorch and transformers."""

import copy
from collections.abc import Sequence
from typing import Any, Self

from infermux.plugin import (
    Backend,
    Cache,
    CacheSpec,
    Decoder,
    DecoderEngine,
    DecoderInfo,
    Device,
    Feature,
    Floats,
    LoadRequest,
    Step,
    UnsupportedFeatureError,
    hookimpl,
    require_activations,
)


class TorchCache(Cache):
    def __init__(self, past: Any) -> None:
        self.past = past

    def fork(self) -> Self:
        return copy.deepcopy(self)

    def truncate(self, length: int) -> int:
        self.past.crop(length - self.past.get_seq_length())  # A negative count drops that many.
        return length

    def close(self) -> None:
        self.past = None


class TorchDecoder(Decoder[TorchCache]):
    def __init__(self, request: LoadRequest) -> None:
        import torch
        import transformers

        require_activations(request, "float32", ("float32",))
        torch.set_num_threads(request.threads)
        folder = request.model.path.parent
        try:
            self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        except ValueError as error:
            raise UnsupportedFeatureError(f"transformers knows no such language model: {error}") from error
        self.model.requires_grad_(False)
        if "longrope" in str(getattr(self.model.config, "rope_parameters", "")):
            raise UnsupportedFeatureError("The torch backend does not run LongRoPE models.")
        probe = self.model(torch.tensor([[0]]), use_cache=True)
        if any(getattr(layer, "keys", None) is None for layer in probe.cache.layers):
            raise UnsupportedFeatureError("The torch backend needs keys and values in every layer.")
        self.info = DecoderInfo(
            vocab_size=probe.logits.shape[-1],
            weights="float32",
            cache_bytes_per_token=sum(2 * layer.keys.nbytes for layer in probe.cache.layers),
            features={Feature.FORK, Feature.REWIND, Feature.MULTI_ROW_LOGITS},
        )

    def new_cache(self, spec: CacheSpec) -> TorchCache:
        import transformers

        return TorchCache(transformers.DynamicCache())

    def forward(self, steps: Sequence[Step[TorchCache]]) -> list[Floats]:
        import torch

        results = []
        for step in steps:
            output = self.model(
                torch.tensor([step.tokens]),
                cache=step.cache.past,
                use_cache=True,
                logits_to_keep=max(1, step.logit_rows),  # To transformers, 0 means all.
            )
            results.append(output.logits[0, : step.logit_rows].numpy())
        return results

    def close(self) -> None:
        del self.model


class TorchBackend(Backend):
    name = "torch"
    api_version = (1, 0)
    formats = ("safetensors",)
    install_hint = "pip install torch transformers"

    def devices(self) -> list[Device]:
        import torch  # An ImportError here tells the user that the runtime is missing.

        return [Device(name="cpu", kind="cpu", description=f"PyTorch {torch.__version__}")]

    def create_engine(self, request: LoadRequest) -> DecoderEngine:
        return DecoderEngine(request, lambda: TorchDecoder(request))


@hookimpl
def infermux_backends() -> list[Backend]:
    return [TorchBackend()]
