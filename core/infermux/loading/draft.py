"""The settings that a draft model is loaded with."""

import attrs

from infermux.contract.backend import LoadRequest
from infermux.contract.errors import ConfigError
from infermux.contract.fields import normal_key
from infermux.contract.settings import EngineSettings


def require_consistent_drafting(settings: EngineSettings) -> None:
    if settings.draft_backend and not settings.draft_model:
        raise ConfigError(f"draft_backend = '{settings.draft_backend}' has nothing to run. Set draft_model.")
    if settings.draft_model and not settings.num_draft_tokens:
        raise ConfigError(
            f"draft_model = '{settings.draft_model}' would guess nothing. Set num_draft_tokens, to 4 say."
        )


def draft_settings(main: LoadRequest) -> EngineSettings:
    """It shares the main model's resources. What describes the main model's files is left behind."""
    settings = main.settings
    assert settings.draft_model is not None
    backend = settings.draft_backend or main.backend
    draft = EngineSettings(
        model=settings.draft_model,
        backend=backend,
        allow_emulation=settings.allow_emulation,
        self_check=settings.self_check,
        threads=main.threads,
        cache_dir=settings.cache_dir,
        kv_cache_bytes=settings.kv_cache_bytes,
    )
    # Another backend may lack the main model's device, and has its own names for them.
    return (
        attrs.evolve(draft, device=main.device.name)
        if normal_key(backend) == normal_key(main.backend)
        else draft
    )
