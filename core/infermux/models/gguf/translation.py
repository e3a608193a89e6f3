"""What llama.cpp's converter does to any checkpoint, undone. `architectures` has what it does to each."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

import attrs
import gguf
import numpy as np
from numpy.typing import NDArray

from infermux.contract.errors import ModelError
from infermux.contract.model.graph import Tensor
from infermux.contract.protocols import Floats
from infermux.models.gguf.blocks import read_floats
from infermux.models.gguf.header import Header

Order = NDArray[np.intp]

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_PROJECTIONS = {f"self_attn.{part}_proj": index for index, part in enumerate("qkv")}
_FACTORS, _SHORT, _LONG = (f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long"))
#: transformers has these in its config.
ROPE_TENSORS = {_FACTORS, _SHORT, _LONG}
_MOST_FACTORS = 4096
_MOST_LAYERS = 1024
# A wave that is slowed by this much stands still.
_STILL = 1e29


@attrs.frozen(kw_only=True, eq=False)
class Place:
    """Where a file has one of transformers' tensors. Every axis but the last counts as rows."""

    #: The file's tensors, of one shape, with their rows end to end.
    sources: tuple[str, ...]
    #: For each row that transformers has, its index among those; and likewise for each column.
    rows: Order | None = None
    columns: Order | None = None
    #: Of each source, where it is not the tensor's own with its rows shared out.
    shape: tuple[int, ...] | None = None
    #: The file has the last two axes the other way round. `rows` and `shape` are in the file's way.
    is_transposed: bool = False
    #: Undoes a change to the values, or to their order in a tensor that is no matrix.
    undo: Callable[[Floats], Floats] | None = None

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return self.shape or (shape[0] // len(self.sources), *shape[1:])

    def moves_whole_groups(self, size: int) -> bool:
        if self.columns is None:
            return True
        groups = self.columns.reshape(-1, size)
        return bool((groups == groups[:, :1] // size * size + np.arange(size)).all())


def less_one(values: Floats) -> Floats:
    """For norms whose weights transformers stores as their distance from 1."""
    return values - np.float32(1)


def log_rates(values: Floats) -> Floats:
    """`A_log`, which llama.cpp stores as `-exp` of it."""
    return np.log(-values)


class Translation:
    """Between one of llama.cpp's architectures and a model type of transformers."""

    model_type: ClassVar[str]
    #: llama.cpp rotates neighbours in this architecture, so the rows of queries and keys are interleaved.
    interleaves_heads: ClassVar[bool] = False
    has_experts: ClassVar[bool] = False
    #: Another architecture whose tensors have the same names, where the `gguf` package lacks this one.
    named_like: ClassVar[str] = ""
    #: transformers' name within a layer and the file's, where that package gives none or a wrong one.
    renames: ClassVar[tuple[tuple[str, str], ...]] = ()

    def __init__(self, header: Header) -> None:
        self.header = header
        # The last blocks may guess further tokens, and play no part in the logits.
        self._blocks = self.count("block_count")
        self.layers: int = self._blocks - self.get("nextn_predict_layers", 0)
        if not 0 < self.layers <= self._blocks <= _MOST_LAYERS:
            raise ModelError(f"it has {self.layers} layers")
        architectures = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(architectures[self.named_like or header.architecture], 1)

    def config(self) -> dict[str, Any]:
        """The `config.json` that the checkpoint had, as far as it decides the logits."""
        if self.get("attention.causal") is False:
            raise ModelError("it is an encoder, which generates no text")
        if self.get("expert_count") and not self.has_experts:
            raise ModelError(f"{self.header.architecture} is converted only without experts")
        if self.get("attention.value_length", self.head_size) != self.head_size:
            raise ModelError("its keys and values differ in length")
        return {
            "model_type": self.model_type,
            "vocab_size": self.shape("token_embd.weight")[0],
            "hidden_size": self.count("embedding_length"),
            "intermediate_size": self.per_layer("feed_forward_length")[0],
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.count("attention.head_count"),
            "num_key_value_heads": self._kv_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": self.count("context_length"),
            "rms_norm_eps": self.get("attention.layer_norm_rms_epsilon"),
            "tie_word_embeddings": not self.has("output.weight"),
            "attention_bias": self.has("blk.0.attn_q.bias") or self.has("blk.0.attn_qkv.bias"),
            "mlp_bias": self.has("blk.0.ffn_up.bias"),
            "final_logit_softcapping": self.get("final_logit_softcapping") or None,
            "rope_parameters": self.rope(),
        }

    def place(self, tensor: Tensor) -> Place:
        if match := _LAYER.fullmatch(tensor.name):
            return self.place_in_layer(tensor, f"blk.{match[1]}.", match[2])
        return Place(sources=(self._name_of(tensor.name),))

    def place_in_layer(self, tensor: Tensor, block: str, part: str) -> Place:
        """`block` starts the file's names in that layer, and `part` ends transformers' name."""
        if part.endswith("experts.down_proj"):
            return Place(sources=(f"{block}ffn_down_exps.weight",))
        if part.endswith("experts.gate_up_proj"):
            return self._gate_and_up(tensor, block)
        own = dict(self.renames).get(part) or self._name_of(f"model.layers.0.{part}").removeprefix("blk.0.")
        module, _, suffix = part.rpartition(".")
        if (index := _PROJECTIONS.get(module)) is None:
            return Place(sources=(block + own,))
        rows = np.arange(tensor.shape[0])
        if self.interleaves_heads and not module.endswith("v_proj"):
            rows = rows.reshape(-1, self.head_size // 2, 2).swapaxes(1, 2).reshape(-1)
        if self.has(block + own) or not self.has(fused := f"{block}attn_qkv.{suffix}"):
            return Place(sources=(block + own,), rows=rows)
        total = max(self.shape(fused)[0], len(rows) * (3 if index else 1))
        start = total - (3 - index) * len(rows) if index else 0
        return Place(sources=(fused,), rows=start + rows, shape=(total, *tensor.shape[1:]))

    def _gate_and_up(self, tensor: Tensor, block: str) -> Place:
        if self.has(fused := f"{block}ffn_gate_up_exps.weight"):
            return Place(sources=(fused,))
        experts, outputs, inputs = tensor.shape
        return Place(
            sources=(f"{block}ffn_gate_exps.weight", f"{block}ffn_up_exps.weight"),
            rows=np.arange(experts * outputs).reshape(2, experts, -1).swapaxes(0, 1).reshape(-1),
            shape=(experts, outputs // 2, inputs),
        )

    def skips(self, name: str) -> bool:
        """Whether the file's tensor of that name plays no part in the logits."""
        return name.startswith(tuple(f"blk.{index}." for index in range(self.layers, self._blocks)))

    def attending_layers(self) -> list[bool]:
        """Recurrent layers have no key heads."""
        return [bool(heads) for heads in self.per_layer("attention.head_count_kv")]

    def window_types(self, usual_period: int) -> list[str]:
        """Each layer's type. Unless the file says otherwise, the last of each period has no window."""
        pattern = self.get("attention.sliding_window_pattern", usual_period)
        if not isinstance(pattern, list):
            pattern = [(index + 1) % pattern for index in range(self.layers)]
        return [SLIDING if slides else FULL for slides in pattern[: self.layers]]

    def rope_by_layer_type(self) -> dict[str, Any]:
        return {SLIDING: {"rope_theta": self.get("rope.freq_base_swa", 10_000.0)}, FULL: self.rope()}

    def rope(self) -> dict[str, Any]:
        rope = {"rope_type": "default", "rope_theta": self.get("rope.freq_base", 10_000.0)}
        if (rotated := self.count("rope.dimension_count", self.head_size)) != self.head_size:
            rope["partial_rotary_factor"] = (rotated + 0.5) / self.head_size  # It is rounded down.
        kind, trained = self.get("rope.scaling.type", "linear"), self.trained_length
        factor = self.get("rope.scaling.factor") or self.get("rope.scale_linear") or 1
        if self.has(_LONG):
            return rope | {
                "rope_type": "longrope",
                "short_factor": self._factors(_SHORT),
                "long_factor": self._factors(_LONG),
                "attention_factor": self.get("rope.scaling.attn_factor", 1),
                "original_max_position_embeddings": trained,
            }
        if self.get("rope.scaling.attn_factor", 1) != 1:
            raise ModelError("its rope.scaling.attn_factor is not supported")
        if self.has(_FACTORS):
            factors = [x * factor if x < _STILL else None for x in self._factors(_FACTORS)]
            return rope | {"rope_type": "factors", "factors": factors}
        if kind == "none" or factor == 1:
            return rope
        if kind != "yarn":
            return rope | {"rope_type": kind, "factor": factor}
        return rope | {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": trained,
            "attention_factor": self.get("rope.scaling.yarn_attn_factor"),
            "beta_fast": self.get("rope.scaling.yarn_beta_fast"),
            "beta_slow": self.get("rope.scaling.yarn_beta_slow"),
            "truncate": self.get("rope.scaling.yarn_truncate"),
            "mscale": 1,
            "mscale_all_dim": self.get("rope.scaling.yarn_log_multiplier"),
        }

    @property
    def head_size(self) -> int:
        shared_out = self.count("embedding_length") // self.count("attention.head_count")
        return self.count("attention.key_length", shared_out)

    @property
    def trained_length(self) -> int:
        return self.count("rope.scaling.original_context_length", self.count("context_length"))

    @property
    def _kv_heads(self) -> int:
        heads: int = max(self.per_layer("attention.head_count_kv", self.count("attention.head_count")))
        return heads

    def _name_of(self, name: str) -> str:
        return self._names.get_name(name, try_suffixes=(".weight", ".bias")) or name

    def get(self, key: str, default: Any = None) -> Any:
        """One of the architecture's own keys."""
        return self.header.metadata.get(f"{self.header.architecture}.{key}", default)

    def per_layer(self, key: str, default: Any = None) -> list[Any]:
        value = self.get(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def count(self, key: str, default: int | None = None) -> int:
        """Of a list by layer, the value in those layers that have one."""
        value = self.get(key, default)
        if isinstance(value, list) and len(distinct := set(value) - {0}) == 1:
            [value] = distinct
        if type(value) is not int or value < 1:
            raise ModelError(f"its {self.header.architecture}.{key} is {value!r:.40}, not a positive number")
        return value

    def has(self, name: str) -> bool:
        return name in self.header.tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if not self.has(name):
            raise ModelError(f"it lacks the tensor {name}")
        return self.header.tensors[name].shape

    def _factors(self, name: str) -> list[float]:
        if len(shape := self.shape(name)) > 1 or not 0 < shape[0] <= _MOST_FACTORS:
            raise ModelError(f"its tensor {name} is {list(shape)}")
        return [float(factor) for factor in read_floats(self.header.tensors[name])]
