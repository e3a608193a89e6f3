import importlib.resources
import json
import math
from pathlib import Path
from typing import Annotated, Any

import attrs
import typer

from infermux.cli.flags import JsonFlag, with_settings
from infermux.cli.measuring.contenders import BackendsFlag, name_contenders
from infermux.cli.measuring.report import as_text, require_plottable, save_plot, summarize
from infermux.cli.measuring.tournament import Tournament
from infermux.cli.measuring.trials import Workload
from infermux.cli.prompts import read_prompt
from infermux.cli.terminal import note
from infermux.contract.errors import BackendUnavailableError, ConfigError
from infermux.loading.config import Config
from infermux.loading.load import backend_options
from infermux.loading.registry import Registry
from infermux.loading.speeds import Measurement, save_measurements

_PASSAGE = importlib.resources.files("infermux.cli.measuring") / "passage.txt"


@with_settings
def bench(
    text: Annotated[
        str | None, typer.Argument(help="What to measure on; - reads standard input. Default: English prose.")
    ] = None,
    *,
    config: Config,
    backends: BackendsFlag = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The text is cut or repeated to this.")] = 256,
    new_tokens: Annotated[int, typer.Option(min=2, help="The length of each reply.")] = 64,
    rounds: Annotated[int, typer.Option(min=1, help="The figures are medians over these.")] = 3,
    max_kl: Annotated[float, typer.Option(help="How far from float32 the best choice may be.")] = 0.01,
    plot: Annotated[Path | None, typer.Option(help="Also draw the figures, as PNG, SVG or PDF.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure the model on each backend and weight type, and print the config of the best."""
    if not 0 <= max_kl < math.inf:
        raise ConfigError(f"--max-kl is {max_kl}, but must be a number from 0 up.")
    if plot is not None:
        require_plottable(plot)
    registry = Registry.installed()
    backend_options(config, registry)
    contenders = name_contenders(backends, config, registry)
    passage = _PASSAGE.read_text(encoding="utf-8") if text is None else read_prompt(text)
    workload = Workload(text=passage, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
    tournament = Tournament(config, registry, workload)
    tournament.run(contenders, rounds)
    if not tournament.results:
        reasons = dict.fromkeys(tournament.skipped.values()) or ["See `infermux backends`."]
        raise BackendUnavailableError("\n  ".join(["No backend could run the benchmark.", *reasons]))
    summary = summarize(tournament, workload, max_kl)
    print(json.dumps(summary, ensure_ascii=False) if as_json else as_text(summary))
    _save_for_auto(config, summary)
    if plot is not None:
        save_plot(summary, plot)


def _save_for_auto(config: Config, summary: dict[str, Any]) -> None:
    rows = [{name: row[name] for name in attrs.fields_dict(Measurement)} for row in summary["results"]]
    if len({row["backend"] for row in rows}) > 1:
        try:
            path = save_measurements(config.settings, (Measurement(**row) for row in rows))
            note(f'backend = "auto" now goes by these figures, which are saved in {path}.')
        except OSError as error:
            note(f"These figures could not be saved: {error}")
