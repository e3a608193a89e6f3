from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from infermux.cli.batch.jobs import read_jobs
from infermux.cli.batch.results import open_results
from infermux.cli.flags import Command, Fields, Flags, SystemFlag, with_flags
from infermux.cli.terminal import note, require_server, utf8_text
from infermux.contract.errors import InputError
from infermux.contract.fields import parse
from infermux.contract.settings import EngineSettings, Request, SessionOptions
from infermux.loading.config import Config, read_config

_REQUEST_FLAGS = ("max_new_tokens", "stop", "ignore_eos", "json_schema", "regex", "grammar")


def _with_batch_settings(command: Command) -> Command:
    def fill(file: Path | None, flags: Flags) -> dict[str, Any]:
        config = read_config(file, flags["Engine"] | {"session": flags["Session"]})
        checked = parse(Request, flags["Request"], "flags")
        return {"config": config, "request": {name: getattr(checked, name) for name in flags["Request"]}}

    panels: dict[str, Fields] = {
        "Engine": attrs.fields(EngineSettings),
        "Session": attrs.fields(SessionOptions),
        "Request": [field for field in attrs.fields(Request) if field.name in _REQUEST_FLAGS],
    }
    return with_flags(command, panels, fill)


@_with_batch_settings
def batch(
    source: Annotated[
        Path, typer.Argument(metavar="IN", help="Requests as in OpenAI's Batch API, or one prompt a line.")
    ],
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="A result a line. If it exists, resume.")],
    config: Config,
    request: dict[str, Any],
    system: SystemFlag = None,
    max_sessions: Annotated[int, typer.Option(min=1, max=1024, help="Replies generated at once.")] = 32,
) -> None:
    """Answer many requests together, in the input's order. Run it again to go on after an interruption."""
    require_server("A batch")
    from infermux.cli.batch.running import run_jobs

    settings = (config.targets or [config.settings])[0]
    manner = [settings.model, settings.revision, settings.variant, sorted(config.session.items())]
    jobs = read_jobs(source, request, system and utf8_text(system), repr(manner))
    with open_results(output, [job.id for job in jobs]) as results:
        if done := len(results):
            note(f"{output} already has {done:,} of the {len(jobs):,} results.")
        if pending := [job for job in jobs if job.id not in results]:
            run_jobs(pending, config, results, max_sessions)
    if failed := [str(job.line) for job in jobs if job.id in results.failed]:
        lines = ", ".join(failed[:10]) + (", ..." if failed[10:] else "")
        raise InputError(
            f"{len(failed):,} of {len(jobs):,} lines failed ({lines}), and {output} says why. Mend them and "
            "run this again: the other results are kept."
        )
    note(f"{output} has all {len(jobs):,} results.")
