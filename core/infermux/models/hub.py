"""Every call to the Hugging Face hub, with its own cache, login and offline switch."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from infermux.contract.errors import ModelAccessError, ModelError, describe
from infermux.contract.protocols import Progress

_LISTING_TIMEOUT_SECONDS = 30


def snapshot_folder(repository: str, commit: str) -> Path:
    return _repository_folder(repository) / "snapshots" / commit


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """What is on disk of `revision`; without one, of the main branch, or else of the latest download."""
    folder = _repository_folder(repository)
    with _hub_errors(repository):
        reference = folder / "refs" / (revision or "main")
        commit = reference.read_text(encoding="ascii").strip() if reference.is_file() else revision
        snapshots = [snapshot_folder(repository, commit)] if commit else folder.glob("snapshots/*")
        return max(filter(Path.is_dir, snapshots), key=lambda path: path.stat().st_mtime, default=None)


def remember_revision(repository: str, revision: str | None, commit: str) -> None:
    """Record what a branch or tag came to, as the hub's client does when it is given the name itself."""
    reference = _repository_folder(repository) / "refs" / (revision or "main")
    if revision != commit and not reference.exists():
        with suppress(OSError):  # Only a shortcut for the next load.
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(commit, encoding="ascii")


def list_files(repository: str, revision: str | None) -> tuple[str, set[str]]:
    """The commit of `revision`, and its files."""
    with _hub_errors(repository):
        info = _client().model_info(repository, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
        return info.sha, {sibling.rfilename for sibling in info.siblings}


def download(repository: str, name: str, commit: str, progress: Progress) -> None:
    import tqdm

    class Reporter(tqdm.tqdm):  # type: ignore[type-arg]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **kwargs)

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            progress(f"download {name}", int(self.n), int(self.total or 0))

    with _hub_errors(repository):
        _client().hf_hub_download(repository, name, revision=commit, tqdm_class=Reporter)


def _client() -> ModuleType:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub.constants

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # In case it was imported earlier.
    return huggingface_hub


def _repository_folder(repository: str) -> Path:
    return Path(_client().constants.HF_HUB_CACHE, "--".join(["models", *repository.split("/")]))


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _explain(error, repository) from error


def _explain(error: Exception, repository: str) -> ModelError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return ModelAccessError(
            f"{repository} is gated. Accept its terms at https://huggingface.co/{repository}, "
            "then run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return ModelError(f"{repository} has no such revision. Check the revision setting.")
    if isinstance(error, errors.HFValidationError):
        return ModelError(f"'{repository}' is not a hub id: {error}")
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return ModelAccessError(
            f"'{repository}' is no local path, and the hub does not offer it (HTTP "
            f"{error.response.status_code}). Check the name; for a private model, run `hf auth login`."
        )
    if type(error) in (OSError, PermissionError) and getattr(error, "errno", None):
        return ModelError(f"Cannot store {repository}: {error}. Free some space, or set HF_HOME.")
    return ModelAccessError(
        f"{repository} is not cached, and the hub cannot be reached ({describe(error)}). Connect once, or "
        "copy a folder made by `infermux convert --output`."
    )
