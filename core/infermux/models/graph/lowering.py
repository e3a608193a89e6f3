"""The passes that every model goes through, in order."""

import attrs

from infermux.contract.model.family import LanguageModel
from infermux.models.graph.fusing import fuse
from infermux.models.graph.lora import take_adapters
from infermux.models.graph.rows import drop_unwanted_rows
from infermux.models.graph.scales import fold_scales
from infermux.models.graph.sensitivity import mark_sensitive


def lower(model: LanguageModel, lora_ranks: tuple[int, ...] = ()) -> LanguageModel:
    """The same function, in the form that backends build."""
    logits = mark_sensitive(fuse(fold_scales(model.logits)))
    if lora_ranks:
        logits = take_adapters(logits, max(lora_ranks))
    return attrs.evolve(model, logits=drop_unwanted_rows(logits))
