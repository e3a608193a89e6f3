"""What follows the encoder: sentence-transformers' later modules, or a checkpoint's own classifier."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, get_args

import attrs

from infermux.contract.errors import ModelError, reraised_as
from infermux.contract.files import ModelFiles, read_json
from infermux.contract.model.encoders import EncoderModel, Pool, Pooling
from infermux.contract.model.graph import Apply, Embed, LayerNormalize, Project
from infermux.contract.protocols import Floats
from infermux.models.checkpoint import Checkpoint
from infermux.models.encoders.conversion import weights_of
from infermux.models.encoders.folder import MODULES, read_modules
from infermux.models.graph.weights import stored_names
from infermux.pipelines.embedding.layers import (
    FUNCTIONS,
    Affine,
    Layer,
    Standardize,
    to_unit_length,
    torch_function,
)

# The switches of older releases, in the order in which their results are joined.
_POOLING_SWITCHES: dict[str, Pooling] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TANH = "torch.nn.modules.activation.Tanh"


@attrs.frozen(kw_only=True)
class Head:
    pooling: tuple[Pooling, ...]
    pools_prompt: bool = True
    layers: tuple[Layer, ...] = ()

    @property
    def normalizes(self) -> bool:
        return self.layers[-1:] == (to_unit_length,)

    def __call__(self, pooled: Floats) -> Floats:
        for layer in self.layers:
            pooled = layer(pooled)
        return pooled


def later_modules(model: ModelFiles) -> list[tuple[str, Path]]:
    """The kind and the folder of each module after the first."""
    path = model.find(MODULES)
    return [(module.kind, path.parent / module.folder) for module in read_modules(path)[1:]] if path else []


def head_of_modules(model: ModelFiles, width: int) -> Head:
    """For rows of `width` values."""
    modules = [(kind, folder) for kind, folder in later_modules(model) if kind != "Dropout"]
    kinds = [kind for kind, _ in modules]
    if kinds[:1] != ["Pooling"] or not {"Dense", "LayerNorm", "Normalize"}.issuperset(kinds[1:]):
        raise ModelError(
            f"{model.name} has the modules {', '.join(['Transformer', *kinds])}. A Pooling must follow the "
            "Transformer, and only Dense, LayerNorm and Normalize may follow that."
        )
    head = _pooling(modules[0][1] / "config.json")
    layers, width = [], width * len(head.pooling)
    for kind, folder in modules[1:]:
        with reraised_as(ModelError, f"The {kind} module in {folder} is malformed"):
            layer, width = _MODULES[kind](folder, width)
        layers.append(layer)
    return attrs.evolve(head, layers=tuple(layers))


def head_of_classifier(model: ModelFiles, encoder: EncoderModel) -> Head:
    if encoder.score is None:
        raise ModelError(f"The family of {model.name} describes no classifier, so it cannot rerank.")
    weights = weights_of(encoder.score, encoder, Checkpoint(model.path))
    layers: list[Layer] = []
    value = encoder.score
    while not isinstance(operation := value.operation, Pool):
        match operation:
            case Project():
                linear = weights.linear(operation)
                layers.append(Affine(linear.weight.load(), linear.bias))
            case Apply(function):
                layers.append(FUNCTIONS[function])
            case LayerNormalize(weight=weight, bias=bias, epsilon=epsilon):
                layers.append(
                    Standardize(
                        weights.array(weight, value.width, 1), weights.array(bias, value.width, 0), epsilon
                    )
                )
            case _:
                raise ModelError(
                    f"The classifier of {model.name} needs {operation.name}, which is not supported."
                )
        [value] = value.inputs
    return Head(pooling=(operation.mode,), layers=tuple(reversed(layers)))


def head_of_answer(model: ModelFiles, encoder: EncoderModel, yes: int, no: int | None) -> Head:
    """A language model's logit for its next token being `yes`, less that for `no`."""
    checkpoint = Checkpoint(model.path)
    table = next(x.operation.table for x in encoder.states.history() if isinstance(x.operation, Embed))
    tied = [table.name] if model.read_json("config.json").get("tie_word_embeddings", True) else []
    names = [name for x in ("lm_head.weight", *tied) for name in stored_names(x, encoder.stored_as)]
    name = next((name for name in names if name in checkpoint), names[0])
    checkpoint.require(name, table.shape)

    def row(token: int) -> Floats:
        if type(token) is not int or not 0 <= token < table.shape[0]:
            raise ModelError(f"{model.name} scores with the token {token!r}, which is not in its vocabulary.")
        return checkpoint.read(name, slice(token, token + 1))

    return Head(pooling=("lasttoken",), layers=(Affine(row(yes) if no is None else row(yes) - row(no)),))


def _pooling(path: Path) -> Head:
    config = read_json(path)
    switched = [mode for key, mode in _POOLING_SWITCHES.items() if config.get(key)]
    given: Any = config.get("pooling_mode") or switched or "mean"
    modes = tuple(given) if isinstance(given, list) else (given,)
    if unknown := [mode for mode in modes if mode not in get_args(Pooling)]:
        raise ModelError(
            f"The pooling mode {unknown[0]!r} in {path} is not supported. "
            f"These are: {', '.join(get_args(Pooling))}."
        )
    return Head(pooling=modes, pools_prompt=bool(config.get("include_prompt", True)))


def _dense(folder: Path, width: int) -> tuple[Layer, int]:
    config, tensors = read_json(folder / "config.json"), _tensors(folder)
    _require_on_vectors(config, folder)
    outputs = config["out_features"]
    bias = tensors.tensor("linear.bias", (outputs,)) if config.get("bias", True) else None
    linear = Affine(tensors.tensor("linear.weight", (outputs, width)), bias)
    function = torch_function(config.get("activation_function", _TANH), str(folder))
    if not config.get("use_residual"):
        return lambda x: function(linear(x)), outputs
    bypass = None if outputs == width else Affine(tensors.tensor("residual.weight", (outputs, width)))
    return lambda x: function(linear(x)) + (bypass(x) if bypass else x), outputs


def _layer_norm(folder: Path, width: int) -> tuple[Layer, int]:
    weight, bias = (_tensors(folder).tensor(f"norm.{name}", (width,)) for name in ("weight", "bias"))
    return Standardize(weight, bias, 1e-5), width


def _normalize(folder: Path, width: int) -> tuple[Layer, int]:
    if (path := folder / "config.json").is_file():
        _require_on_vectors(read_json(path), folder)
    return to_unit_length, width


def _require_on_vectors(config: Mapping[str, Any], folder: Path) -> None:
    if (name := config.get("module_input_name", "sentence_embedding")) != "sentence_embedding":
        raise ModelError(f"The module in {folder} works on {name}, and only sentence_embedding is supported.")


def _tensors(folder: Path) -> Checkpoint:
    if not (path := folder / "model.safetensors").is_file():
        raise ModelError(
            f"{path} is missing, and pytorch_model.bin is not read. Load the model and save it again with a "
            "current release of sentence-transformers."
        )
    return Checkpoint(path)


_MODULES: dict[str, Callable[[Path, int], tuple[Layer, int]]] = {
    "Dense": _dense,
    "LayerNorm": _layer_norm,
    "Normalize": _normalize,
}
