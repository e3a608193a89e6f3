import json
from pathlib import Path
from typing import Annotated, Any

import typer

from infermux.cli.flags import JsonFlag, StatsFlag, with_pipeline_settings
from infermux.cli.terminal import note, open_pipeline, progress_display, utf8_text
from infermux.contract.fields import parse
from infermux.loading.config import Config
from infermux.media import require_library
from infermux.media.images import read_picture
from infermux.pipelines.diffusion import Painter, Painting, PaintOptions
from infermux.pipelines.diffusion.painting import require_png_path


@with_pipeline_settings("painter", PaintOptions)
def paint(
    prompt: Annotated[str, typer.Argument(help="What to paint.")],
    *,
    output: Annotated[Path, typer.Option("--output", "-o", help="The PNG file to write.")],
    image: Annotated[Path | None, typer.Option(help="A picture to start from.")] = None,
    config: Config,
    request: dict[str, Any],
    stats: StatsFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Paint a picture."""
    # All that can be refused before the model is loaded.
    request["negative_prompt"] = utf8_text(parse(PaintOptions, request, "flags").negative_prompt)
    prompt = utf8_text(prompt)
    require_png_path(output)
    require_library("PIL.Image")
    picture = image and read_picture(image)
    with open_pipeline(config, Painter) as painter, progress_display() as progress:
        painting = painter.paint(
            prompt, image=picture, on_step=lambda done, total: progress("paint", done, total), **request
        )
    painting.save(output)
    if as_json:
        where = {"backend": painter.backend, "device": painter.device}
        print(json.dumps({"seed": painting.seed, **where, "metrics": painting.metrics.to_dict()}))
    else:
        note(f"Wrote {output} with seed {painting.seed}.")
    if stats:
        note(f"{painter.backend} on {painter.device}: {_speed(painting)}")


def _speed(painting: Painting) -> str:
    metrics = painting.metrics
    text = sum(metrics.text_encoder_infer_duration.values())
    vae = metrics.vae_encoder_infer_duration + metrics.vae_decoder_infer_duration
    return (
        f"loaded in {metrics.load_time:.0f} ms, painted in {metrics.generate_duration:.0f} ms: "
        f"text {text:.0f} ms, {len(metrics.raw.iteration_durations)} steps of "
        f"{metrics.iteration_duration.mean:.0f} ms, autoencoder {vae:.0f} ms"
    )
