"""The models that the operator has named. No request can add one."""

import asyncio
import collections
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from infermux.contract.errors import ConfigError, InfermuxError
from infermux.contract.fields import suggest
from infermux.contract.protocols import Progress
from infermux.loading import machine
from infermux.loading.config import Config
from infermux.loading.kinds import KINDS
from infermux.loading.registry import Registry
from infermux.server.errors import ApiError
from infermux.server.log import log
from infermux.server.pool import Pool, Slot
from infermux.server.recipes import CHAT, Recipe
from infermux.server.settings import ServerSettings
from infermux.server.visit import Visit

_IDLE_SECONDS = 900


class Served:
    def __init__(self, slots: Sequence[Slot] = (), pool: Pool | None = None) -> None:
        self.slots = slots
        self._pool = pool or Pool(slots)

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self.slots]

    def named(self, name: str) -> Slot:
        for slot in self.slots:
            if name in (slot.name, *slot.aliases):
                return slot
        raise _not_found(f"The model {name!r:.200} is not served. {suggest(name[:200], self.names)}")

    def retire(self, name: str) -> None:
        self._pool.retire(self.named(name))

    async def use(self, visit: Visit, kind: str, asked: str | None) -> tuple[Slot, Any]:
        """The model of that name, or else the first of its kind. It stays until the visit ends."""
        if asked is not None:
            slot = self.named(asked)
            if slot.recipe.kind is None:  # It was out of reach at the start.
                with suppress(InfermuxError):  # Loading it reports that.
                    await asyncio.to_thread(slot.recipe.recognise)
        elif slots := [slot for slot in self.slots if slot.recipe.kind == kind]:
            slot = slots[0]
        else:
            flag = "model" if kind == CHAT else kind
            raise _not_found(f"This server has no model for this route. Start it with --{flag}.")
        visit.model = slot.name
        if slot.recipe.kind in (kind, None):
            model = await self._pool.acquire(slot, visit.cleanup)
            if slot.recipe.kind == kind:
                return slot, model
        raise _not_found(f"{slot.name!r} is a {slot.recipe.kind} model, and this route takes a {kind} model.")


def _not_found(message: str) -> ApiError:
    return ApiError(404, message, code="model_not_found", param="model")


@contextmanager
def load_served(
    config: Config,
    name: str | None,
    progress: Progress | None = None,
    limits: ServerSettings | None = None,
    *,
    any_kind: bool = False,
) -> Iterator[Served]:
    """With at most one model of each kind and no limit on them, all load now and stay. Others wait.

    One that loads now as the top-level model is taken for a chat model, unless `any_kind` is set.
    """
    limits, slots = limits or ServerSettings(), named_slots(config, name)
    if not loads_on_demand(config, limits):
        with closing(pool := Pool(slots)):
            for slot in slots:
                if not any_kind:
                    slot.recipe.config = slot.recipe.config or config
                slot.model, slot.loads = slot.recipe.load(progress), 1
            yield Served(slots, pool)
        return
    for slot in slots:
        try:
            slot.recipe.recognise()
        except ConfigError:
            raise
        except InfermuxError as error:
            log.warning("warning: requests for %s will fail until this is mended: %s", slot.name, error)
    max_bytes = limits.max_loaded_bytes or 2 * machine.default_kv_cache_bytes()
    _share_machine([slot.recipe for slot in slots if slot.recipe.kind in (CHAT, None)], max_bytes)
    idle_seconds = _IDLE_SECONDS if limits.idle_timeout is None else limits.idle_timeout
    with closing(pool := Pool(slots, max_bytes, idle_seconds)):
        yield Served(slots, pool)


def loads_on_demand(config: Config, limits: ServerSettings) -> bool:
    is_limited = limits.max_loaded_bytes is not None or limits.idle_timeout is not None
    return is_limited or any(layer.models for layer in config.layers)


def named_slots(config: Config, first_name: str | None) -> list[Slot]:
    """The top-level model, the pipelines' tables, then the others. The default model stands in for none."""
    registry, slots = Registry.installed(), list[Slot]()
    for kind in KINDS:
        if any(kind in layer.pipelines for layer in config.layers):
            own = config.for_pipeline(kind)
            recipe = Recipe(registry=registry, config_for=config.as_kind, config=own)
            slots.append(Slot(name=own.settings.variant or own.settings.model, recipe=recipe))
    for name in dict.fromkeys(name for layer in reversed(config.layers) for name in layer.models):
        tables = [layer.models[name] for layer in config.layers if name in layer.models]
        recipe = Recipe(registry=registry, config_for=functools.partial(config.for_model, name))
        slots.append(Slot(name=name, aliases=sum((table.aliases for table in tables), ()), recipe=recipe))
    tables_at_top = [table for layer in config.layers for table in (layer.engine, *layer.targets)]
    if not slots or any("model" in table for table in tables_at_top):
        name = (config.targets or [config.settings])[0].model
        first = next((slot for slot in slots if name in (slot.name, *slot.aliases)), None)
        first = first or Slot(name=name, recipe=Recipe(registry=registry, config_for=config.as_kind))
        slots = [first, *(slot for slot in slots if slot is not first)]
        first.name = first_name or first.name
    counts = collections.Counter(name for slot in slots for name in {slot.name, *slot.aliases})
    if twice := [name for name, count in counts.items() if count > 1]:
        raise ConfigError(f"Two models are called {twice[0]!r}. Give each name and alias to one.")
    return slots


def _share_machine(recipes: Sequence[Recipe], max_bytes: int) -> None:
    """Chat models divide the default KV cache, and what they keep of it counts against `max_bytes`."""
    for recipe in recipes:
        own = recipe.config_for(None).settings.kv_cache_bytes
        kv_bytes = own or math.ceil(machine.default_kv_cache_bytes() / len(recipes))
        share: dict[str, Any] = {"kv_cache_bytes": kv_bytes}
        share["prefix_cache_bytes"] = min(kv_bytes // 4, max_bytes // 10)
        if len(recipes) > 1:  # Threads that spin while they wait would take the cores from another model.
            share["backends"] = {"onnxruntime": {"spin": False}}
        recipe.share = share
