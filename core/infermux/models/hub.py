"""Every call to the Hugging Face hub, with its own cache, login and offline switch."""

import dataclasses
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import attrs

from infermux.contract.errors import ModelAccessError, ModelError, describe
from infermux.contract.protocols import Progress

_LISTING_TIMEOUT_SECONDS = 30


@attrs.frozen(kw_only=True)
class Download:
    """What the hub's cache has of one repository."""

    repository: str
    size: int
    #: The folder of each commit, latest download first.
    snapshots: tuple[Path, ...]


def cached_snapshot(repository: str, revision: str | None) -> Path | None:
    """What is on disk of `revision`; without one, of the main branch, or else of the latest download."""
    client = _client()
    with _hub_errors(repository), suppress(client.errors.LocalEntryNotFoundError):
        folder = client.snapshot_download(
            repository, revision=revision, local_files_only=True, allow_patterns=[]
        )
        return Path(folder)
    latest = (found.snapshots[0] for found in downloads() if found.repository == repository)
    return None if revision else next(latest, None)


def downloads() -> list[Download]:
    """Every model in the hub's cache, whichever program fetched it."""
    found = []
    for repository in _cached_models():
        commits = sorted(repository.revisions, key=lambda commit: commit.last_modified, reverse=True)
        if snapshots := tuple(commit.snapshot_path for commit in commits):
            found.append(
                Download(repository=repository.repo_id, size=repository.size_on_disk, snapshots=snapshots)
            )
    return found


def remove_download(repository: str) -> int:
    """Gives the bytes freed."""
    for cached in _cached_models():
        if cached.repo_id == repository:
            # The client finds a commit by its hash alone, which a fork of the repository shares.
            alone = dataclasses.replace(_client().scan_cache_dir(), repos=frozenset([cached]))
            deletion = alone.delete_revisions(*(commit.commit_hash for commit in cached.revisions))
            deletion.execute()
            return int(deletion.expected_freed_size)
    return 0


def list_files(repository: str, revision: str | None) -> tuple[str, set[str]]:
    """The commit of `revision`, and its files."""
    with _hub_errors(repository):
        info = _client().model_info(repository, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS)
        return info.sha, {sibling.rfilename for sibling in info.siblings}


def download(repository: str, name: str, revision: str | None, progress: Progress) -> Path:
    """Gives the folder of the commit that `revision` came to, which the client then remembers."""
    import tqdm

    size = furthest = 0

    class Reporter(tqdm.tqdm):  # type: ignore[type-arg]
        """Xet makes two of these for a file, for the bytes received and for those written."""

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            nonlocal size
            kwargs.update(file=io.StringIO(), disable=False)
            super().__init__(*args, **kwargs)
            size = size or int(self.total or 0)

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += n or 0
            furthest = max(furthest, int(min(self.n, size or self.n)))
            progress(f"download {name}", furthest, size)

    with _hub_errors(repository):
        path = Path(_client().hf_hub_download(repository, name, revision=revision, tqdm_class=Reporter))
    return path.parents[name.count("/")]


def _client() -> ModuleType:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub.constants
    import huggingface_hub.errors

    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True  # In case it was imported earlier.
    return huggingface_hub


def _cached_models() -> list[Any]:
    client = _client()
    with suppress(client.errors.CacheNotFound):
        return [cached for cached in client.scan_cache_dir().repos if cached.repo_type == "model"]
    return []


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
