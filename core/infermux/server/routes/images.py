"""`/v1/images/generations`"""

import base64
import time
from typing import Literal

from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import Field, field_validator

from infermux.pipelines.diffusion import Painter
from infermux.server.bodies import Body
from infermux.server.pipelines import Checkpoint, InTurns

MAX_PIXELS = 1024 * 1024


class ImagesBody(Body):
    prompt: str = Field(max_length=4096)
    model: str | None = None
    n: int = Field(1, ge=1, le=10)
    size: str = Field("auto", pattern=r"^(auto|[0-9]{1,5}x[0-9]{1,5})$")
    response_format: Literal["b64_json"] = "b64_json"
    output_format: Literal["png"] = "png"
    quality: Literal["auto", "standard"] = "auto"
    background: Literal["auto", "opaque"] = "auto"
    stream: Literal[False] = False
    user: str | None = None

    # These are not OpenAI's.
    negative_prompt: str | None = Field(None, max_length=4096)
    steps: int | None = Field(None, ge=1, le=150)
    guidance: float | None = Field(None, ge=0, le=100)
    seed: int | None = Field(None, ge=0, lt=2**32)

    @field_validator("size")
    @classmethod
    def _fits(cls, size: str) -> str:
        width, _, height = size.partition("x")
        if height and int(width) * int(height) > MAX_PIXELS:
            raise ValueError(f"it is over the limit of {MAX_PIXELS:,} pixels")
        return size

    async def answer(self, painter: InTurns) -> Response:
        return await painter.run(self._paint)

    def _paint(self, painter: Painter, checkpoint: Checkpoint) -> Response:
        options = self.model_dump(include={"negative_prompt", "steps", "guidance"}, exclude_none=True)
        size, seed, images = None if self.size == "auto" else self.size, self.seed, []
        for _ in range(self.n):
            painting = painter.paint(self.prompt, size=size, seed=seed, on_step=checkpoint, **options)
            images.append({"b64_json": base64.b64encode(painting.encode()).decode(), "seed": painting.seed})
            seed = painting.seed + 1
        return JSONResponse({"created": int(time.time()), "data": images, "output_format": "png"})
