"""Makes room for LoRA adapters."""

import attrs

from infermux.contract.model.graph import Project, Value
from infermux.models.graph.rewriting import rewrite


def take_adapters(result: Value, rank: int) -> Value:
    """Every projection but the head gets room for an adapter of `rank` on each of its modules."""

    def widen(value: Value) -> Value:
        if isinstance(project := value.operation, Project) and not project.is_head:
            return attrs.evolve(value, operation=attrs.evolve(project, lora_rank=rank * len(project.modules)))
        return value

    return rewrite(result, widen)
