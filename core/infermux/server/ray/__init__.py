"""The same application as Ray Serve replicas: `serve run infermux.server.ray:build model=...`."""

import math
import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

import attrs
from fastapi import FastAPI
from ray import serve

from infermux.contract.fields import normal_table, parse, setting
from infermux.loading.config import Config, read_config
from infermux.server.app import create_app
from infermux.server.ray import multiplexing
from infermux.server.routes.responses_store import Store
from infermux.server.served import load_served, loads_on_demand, named_slots
from infermux.server.settings import API_KEY_VARIABLE, ServerSettings

_SOURCE = "Ray Serve arguments"
# Ray's proxy listens, as its own `http_options` say.
_SERVER_KEYS = attrs.fields_dict(ServerSettings).keys() - {"host", "port"}
_GPUS = ("gpu", "cuda", "rocm", "vulkan", "metal", "opencl", "webgpu")


@attrs.frozen(kw_only=True)
class _Scale:
    replicas: int = setting(1, "How many copies of the application run.", minimum=1)
    threads: int = setting(2, "Each replica's threads, and the CPUs that Ray reserves for it.", minimum=1)
    gpus: float | None = setting(None, "The GPUs that Ray reserves for each replica.", minimum=0)
    models_per_replica: int | None = setting(None, "How many of several models a replica keeps.", minimum=1)


@attrs.frozen
class _SharedStore:
    """A `Store` in a deployment of its own, so that any replica can go on from another's response."""

    _handle: Any

    def __getattr__(self, method: str) -> Any:
        return getattr(self._handle, method).remote


def build(arguments: Mapping[str, Any]) -> Any:
    """`arguments` holds the fields of `_Scale`, the server's settings, and what `infermux.load` takes."""
    given = normal_table(arguments, _SOURCE)
    scale = parse(_Scale, {key: given.pop(key, None) for key in attrs.fields_dict(_Scale)}, _SOURCE)
    own = {key: given.pop(key) for key in _SERVER_KEYS & given.keys()}
    settings = parse(ServerSettings, {"api_key": os.environ.get(API_KEY_VARIABLE)} | own, _SOURCE)
    file, given["threads"] = given.pop("config", None), scale.threads
    config = read_config(file, given)
    slots = named_slots(config, settings.name)
    configs = [slot.recipe.config or slot.recipe.config_for(None) for slot in slots]
    gpus = int(any(map(_needs_gpu, configs))) if scale.gpus is None else scale.gpus
    held = settings.max_sessions + settings.max_queue
    stores = [_store(settings, scale.replicas * held)] if scale.replicas > 1 else []

    def load_replica() -> FastAPI:
        store = cast(Store, _SharedStore(serve.get_deployment_handle("responses"))) if stores else None
        models = ExitStack()
        served = models.enter_context(load_served(config, settings.name, None, settings))
        app = create_app(served, settings, store)
        app.state.models, app.state.served = models, served  # They live as long as the replica's process.
        return app

    common = {"num_replicas": scale.replicas, "graceful_shutdown_timeout_s": settings.shutdown_timeout}
    # Ray's default of 5 ongoing requests would keep batches small, and its own queue has no limit.
    options = common | {"name": "infermux", "max_ongoing_requests": settings.max_sessions}
    options["ray_actor_options"] = {"num_cpus": scale.threads, "num_gpus": gpus}
    bounded = {"max_queued_requests": max(1, settings.max_queue)}
    if len(slots) == 1 or not loads_on_demand(config, settings):
        return serve.deployment(serve.ingress(load_replica)(), **options, **bounded).bind(*stores)
    most = scale.models_per_replica or max(3, math.ceil(len(slots) / scale.replicas))
    replicas = serve.deployment(multiplexing.replica(load_replica, most), **options).bind(*stores)
    names = {name: slot.name for slot in slots for name in (slot.name, *slot.aliases)}

    def load_router() -> FastAPI:
        return multiplexing.router(serve.get_deployment_handle("infermux"), names, settings)

    options = common | {"name": "router", "max_ongoing_requests": held, "ray_actor_options": {"num_cpus": 0}}
    return serve.deployment(serve.ingress(load_router)(), **options, **bounded).bind(replicas)


def _store(settings: ServerSettings, callers: int) -> Any:
    options = {"name": "responses", "max_ongoing_requests": callers, "ray_actor_options": {"num_cpus": 0}}
    return serve.deployment(Store, **options).bind(settings.max_stored_bytes)


def _needs_gpu(config: Config) -> bool:
    """Ray shows a replica its reserved GPU as the first, so one that names another reserves none."""
    devices = [settings.device.removesuffix(":0") for settings in config.targets or [config.settings]]
    return all(device in _GPUS for device in devices)
