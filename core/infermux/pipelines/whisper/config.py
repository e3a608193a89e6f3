"""A Whisper checkpoint's sizes, and its rules for generating."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import cattrs

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.files import ModelFiles

SAMPLE_RATE = 16_000
#: The samples of one encoder position, which is also the step between timestamp tokens: 20 ms.
TICK = 320


def seconds(ticks: float) -> float:
    return round(ticks * TICK / SAMPLE_RATE, 3)


@attrs.frozen(kw_only=True)
class WhisperConfig:
    """`config.json` and `generation_config.json`, under their own names."""

    vocab_size: int
    num_mel_bins: int
    d_model: int
    encoder_layers: int
    encoder_attention_heads: int
    encoder_ffn_dim: int
    decoder_layers: int
    decoder_attention_heads: int
    decoder_ffn_dim: int
    max_source_positions: int
    max_target_positions: int
    median_filter_width: int = 7

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    max_initial_timestamp_index: int | None = None
    suppress_tokens: tuple[int, ...] = ()
    #: Empty where the model knows only English.
    lang_to_id: dict[str, int] = attrs.Factory(dict)
    task_to_id: dict[str, int] = attrs.Factory(dict)
    #: The `(layer, head)` pairs whose cross-attention follows the speech.
    alignment_heads: tuple[tuple[int, int], ...] = ()

    @classmethod
    def read(cls, model: ModelFiles) -> Self:
        config, generation = model.read_json("config.json"), model.read_json("generation_config.json")
        require_whisper(model.name, config)
        given = {name: value for name, value in (config | generation).items() if value is not None}
        if isinstance(given.get("eos_token_id"), list):
            given["eos_token_id"] = next(iter(given["eos_token_id"]), None)
        needed = [field.name for field in attrs.fields(cls) if field.default is attrs.NOTHING]
        if missing := [name for name in needed if name not in given]:
            raise ModelError(
                f"{model.name} states no {', '.join(missing)} in config.json or generation_config.json. "
                "Copy those files from the Whisper model that it was tuned from."
            )
        with reraised_as(
            ModelError, f"The config.json or generation_config.json of {model.name} is malformed"
        ):
            read = cattrs.Converter(detailed_validation=False).structure(given, cls)
        # Distilled checkpoints often keep the heads of layers that they dropped.
        layers, heads = range(read.decoder_layers), range(read.decoder_attention_heads)
        kept = [(layer, head) for layer, head in read.alignment_heads if layer in layers and head in heads]
        return attrs.evolve(read, alignment_heads=tuple(kept))

    def __attrs_post_init__(self) -> None:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError(f"d_model {self.d_model} does not divide among the attention heads")
        tokens = [self.decoder_start_token_id, self.eos_token_id, self.timestamp_begin, *self.suppress_tokens]
        tokens += [*self.lang_to_id.values(), *self.task_to_id.values()]
        if self.lang_to_id and not {"transcribe", "translate"} <= self.task_to_id.keys():
            raise ValueError("task_to_id lacks transcribe or translate")
        if outside := [token for token in tokens if token not in range(self.vocab_size)]:
            raise ValueError(f"token {outside[0]} is outside the vocabulary of {self.vocab_size}")

    @property
    def head_size(self) -> int:
        return self.d_model // self.decoder_attention_heads

    @property
    def timestamp_begin(self) -> int:
        return self.no_timestamps_token_id + 1

    @property
    def no_speech_token_id(self) -> int:
        return self.no_timestamps_token_id - 1

    @property
    def context_token_id(self) -> int:
        """`<|startofprev|>`"""
        return self.no_timestamps_token_id - 2

    @property
    def languages(self) -> dict[str, int]:
        """The token of each language code."""
        return {name.strip("<|>"): token for name, token in self.lang_to_id.items()}


def require_whisper(name: str, config: Mapping[str, Any]) -> None:
    """Refuse any other checkpoint by its `config.json`."""
    if (kind := config.get("model_type")) != "whisper":
        raise ModelError(
            f"{name} has model_type {kind!r}, but only Whisper checkpoints transcribe. "
            "Choose one such as openai/whisper-base."
        )
    if config.get("activation_function", "gelu") != "gelu" or config.get("scale_embedding"):
        raise ModelError(f"{name} changes Whisper's activation_function or scale_embedding. Choose another.")
