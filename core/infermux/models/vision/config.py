"""What `config.json` says about SmolVLM's vision encoder."""

from typing import Self

import attrs

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.files import ModelFiles

_ACTIVATIONS = ("gelu_pytorch_tanh", "gelu")


@attrs.frozen(kw_only=True)
class EncoderConfig:
    """The fields of `vision_config`, with transformers' defaults, and what the connector needs."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    layer_norm_eps: float = 1e-6
    hidden_act: str = attrs.field(default=_ACTIVATIONS[0], validator=attrs.validators.in_(_ACTIVATIONS))
    #: The connector merges each square of this many patches a side into one row.
    scale_factor: int
    text_hidden_size: int
    image_token_id: int

    @classmethod
    def of(cls, model: ModelFiles) -> Self:
        config, known = model.read_json("config.json"), attrs.fields_dict(cls)
        with reraised_as(ModelError, f"The config.json of {model.name} describes no usable vision encoder"):
            return cls(
                **{name: value for name, value in config["vision_config"].items() if name in known},
                scale_factor=config.get("scale_factor", 2),
                text_hidden_size=config["text_config"].get("hidden_size", 4096),
                image_token_id=int(config["image_token_id"]),
            )

    def __attrs_post_init__(self) -> None:
        if self.patches_per_side % self.scale_factor or self.hidden_size % self.num_attention_heads:
            raise ValueError("scale_factor must divide the patches, and num_attention_heads the hidden_size")

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size

    @property
    def rows_per_tile(self) -> int:
        return (self.patches_per_side // self.scale_factor) ** 2
