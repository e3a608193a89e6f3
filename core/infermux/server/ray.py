"""The same application as Ray Serve replicas: `serve run infermux.server.ray:build model=...`."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import attrs
from fastapi import FastAPI
from ray import serve

from infermux.contract.fields import normal_table, parse, setting
from infermux.loading.config import read_config
from infermux.server.app import create_app
from infermux.server.served import load_served
from infermux.server.settings import API_KEY_VARIABLE, ServerSettings

_SOURCE = "Ray Serve arguments"
# Ray's proxy listens, as its own `http_options` say.
_SERVER_KEYS = attrs.fields_dict(ServerSettings).keys() - {"host", "port"}


@attrs.frozen(kw_only=True)
class _Scale:
    replicas: int = setting(1, "How many copies of the application run.", minimum=1)
    threads: int = setting(2, "Each replica's threads, and the CPUs that Ray reserves for it.", minimum=1)


def build(arguments: Mapping[str, Any]) -> Any:
    """`arguments` holds `replicas`, the server's settings, and what `infermux.load` takes."""
    given = normal_table(arguments, _SOURCE)
    scale = parse(_Scale, {key: given.pop(key, None) for key in attrs.fields_dict(_Scale)}, _SOURCE)
    own = {key: given.pop(key) for key in _SERVER_KEYS & given.keys()}
    settings = parse(ServerSettings, {"api_key": os.environ.get(API_KEY_VARIABLE)} | own, _SOURCE)
    file, given["threads"] = given.pop("config", None), scale.threads
    config = read_config(file, given)

    def load_replica() -> FastAPI:
        models = ExitStack()
        app = create_app(models.enter_context(load_served(config, settings.name, None, settings)), settings)
        app.state.models = models  # They live as long as the replica's process.
        return app

    deployment = serve.deployment(
        serve.ingress(load_replica)(),
        name="infermux",
        num_replicas=scale.replicas,
        # Ray's default of 5 would keep batches small, and its own queue has no limit.
        max_ongoing_requests=settings.max_sessions,
        max_queued_requests=max(1, settings.max_queue),
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        ray_actor_options={"num_cpus": scale.threads},
    )
    return deployment.bind()
