"""A tournament's outcome as plain values, as text and as a picture."""

from pathlib import Path
from typing import Any

import attrs

from infermux.cli.measuring.tournament import Result, Tournament
from infermux.cli.measuring.trials import Workload
from infermux.contract.errors import ConfigError, UnsupportedFeatureError, reraised_as
from infermux.contract.files import require_output_file

_SETTINGS = ("backend", "device", "weights")
# Heading, divisor and format.
_FIGURES = {
    "load_ms": ("Load, ms", 1, ",.0f"),
    "ttft_ms": ("First token, ms", 1, ",.1f"),
    "tpot_ms": ("Later tokens, ms", 1, ",.2f"),
    "tokens_per_second": ("Tokens/s", 1, ",.1f"),
    "memory_bytes": ("Memory, MB", 1e6, ",.0f"),
    "kl": ("KL", 1, ".4f"),
}
_PLOTTED = ("tokens_per_second", "ttft_ms", "memory_bytes", "kl")
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def summarize(tournament: Tournament, workload: Workload, max_kl: float) -> dict[str, Any]:
    """The best choice finishes the whole request first, among those not known to be over `max_kl`."""
    rows = [_row(result, workload) for result in tournament.results.values()]
    close = [row for row in rows if row["kl"] is None or row["kl"] <= max_kl]
    best = min(close, key=lambda row: row["request_ms"], default=None)
    return {
        "model": next(iter(tournament.results.values())).info.model,
        "prompt_tokens": workload.prompt_tokens,
        "new_tokens": workload.new_tokens,
        "max_kl": max_kl,
        "results": rows,
        "skipped": [attrs.asdict(who) | {"reason": reason} for who, reason in tournament.skipped.items()],
        "best": best and {name: best[name] for name in _SETTINGS},
    }


def as_text(summary: dict[str, Any]) -> str:
    rows = [[*map(str.capitalize, _SETTINGS), *(heading for heading, _, _ in _FIGURES.values())]]
    for row in summary["results"]:
        rows.append([*(row[name] for name in _SETTINGS), *(_shown(row, name) for name in _FIGURES)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = "<" * len(_SETTINGS) + ">" * len(_FIGURES)
    lines = [_title(summary), ""]
    lines += ["  ".join(f"{c:{s}{w}}" for c, s, w in zip(row, sides, widths, strict=True)) for row in rows]
    lines += ["", *("Skipped {backend}/{weights}: {reason}".format(**row) for row in summary["skipped"])]
    if summary["best"] is None:
        return "\n".join([*lines, f"Nothing is within --max-kl {summary['max_kl']}."])
    is_scored = all(row["kl"] is not None for row in summary["results"])
    limit = f"with KL at most {summary['max_kl']}" if is_scored else "(a KL of - could not be measured)"
    lines.append(f"# The fastest {limit}, for infermux.toml:")
    return "\n".join([*lines, *(f'{name} = "{value}"' for name, value in summary["best"].items())])


def require_plottable(path: Path) -> None:
    """Before the measuring, which takes minutes."""
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise ConfigError(f"--plot {path}: the name must end in {', '.join(_PLOT_SUFFIXES)}.")
    require_output_file(path)
    try:
        import matplotlib  # noqa: F401
    except ImportError as error:
        raise UnsupportedFeatureError(
            f"--plot needs matplotlib ({error}). Run: pip install matplotlib"
        ) from error


def save_plot(summary: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = summary["results"]
    names = ["{backend} {weights}".format(**row) for row in rows]
    is_best = [{name: row[name] for name in _SETTINGS} == summary["best"] for row in rows]
    figure = Figure(figsize=(12, 1.6 + 0.35 * len(rows)), layout="constrained")
    figure.suptitle(_title(summary), parse_math=False)
    for axes, name in zip(figure.subplots(1, len(_PLOTTED), sharey=True), _PLOTTED, strict=True):
        heading, divisor, _ = _FIGURES[name]
        lengths = [(row[name] or 0) / divisor for row in rows]
        bars = axes.barh(names, lengths, color=["tab:blue" if best else "silver" for best in is_best])
        axes.bar_label(bars, [_shown(row, name) for row in rows], padding=3)
        axes.set(title=heading, xticks=[], xlim=(0, 1.3 * max(*lengths, 0.001)), ylim=(len(rows) - 0.4, -0.6))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with reraised_as(ConfigError, f"Cannot write {path}"):
        figure.savefig(path)


def _row(result: Result, workload: Workload) -> dict[str, Any]:
    median = result.median
    return {
        **{name: getattr(result.info, name) for name in (*_SETTINGS, "threads")},
        **attrs.asdict(median),
        "tokens_per_second": 1000 / median.tpot_ms,
        "request_ms": median.ttft_ms + median.tpot_ms * (workload.new_tokens - 1),
        "kl": result.kl,
        "rounds": [attrs.asdict(timing) for timing in result.rounds],
    }


def _shown(row: dict[str, Any], name: str) -> str:
    _, divisor, form = _FIGURES[name]
    return "-" if row[name] is None else format(row[name] / divisor, form)


def _title(summary: dict[str, Any]) -> str:
    first = summary["results"][0]
    return (
        f"{summary['model']}: {summary['prompt_tokens']} + {summary['new_tokens']} tokens, "
        f"threads: {first['threads']}, rounds: {len(first['rounds'])}"
    )
