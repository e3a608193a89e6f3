"""What a plugin registers to add a kind of model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import attrs

from infermux.contract.model.config import ModelConfig
from infermux.contract.model.graph import Value

if TYPE_CHECKING:
    from infermux.contract.model.network import Network


@attrs.frozen(kw_only=True)
class LanguageModel:
    """What a family makes of a config."""

    logits: Value
    #: The context length.
    max_positions: int
    #: What checkpoints may have in the place of a prefix of the tensors' names, or of a part of them that
    #: starts with a dot. These are tried first.
    stored_as: Mapping[str, Sequence[str]] = attrs.Factory(dict)
    #: The names of tensors that a checkpoint may hold in its layers, and that the model does not use.
    leftovers: Collection[str] = ()


@attrs.frozen(kw_only=True)
class Family:
    """A kind of model, which every backend can then run."""

    #: The values of `model_type` in `config.json` that it describes.
    model_types: tuple[str, ...] = attrs.field(validator=attrs.validators.instance_of(tuple))
    #: Describes the model. It refuses a config by raising `ModelError`.
    build: Callable[[ModelConfig, "Network"], LanguageModel]
    #: Keys that it follows, of those that are otherwise refused, such as `final_logit_softcapping`.
    handles: Collection[str] = ()
    #: The built-in vision encoder that its checkpoints hold.
    vision: Literal["smolvlm"] | None = None
    #: For the conformance suite: changes to its tiny `config.json`. Each gives a checkpoint to check.
    examples: Sequence[Mapping[str, Any]] = ({},)
