"""Answers a batch through the server's own routes, in this process and without a socket."""

import asyncio
import collections
import json
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from starlette.types import ASGIApp, Message

from infermux.cli.batch.jobs import ENCODER_URLS, Job
from infermux.cli.batch.results import Results
from infermux.cli.terminal import note, progress_display
from infermux.contract.protocols import Progress
from infermux.loading.config import Config
from infermux.server.app import create_app
from infermux.server.served import load_served
from infermux.server.settings import ServerSettings

# Results that are finished wait for an earlier one, and a kill loses them. This many for each session may.
_AHEAD = 16


def run_jobs(jobs: Sequence[Job], config: Config, results: Results, max_sessions: int) -> None:
    settings = ServerSettings(max_sessions=max_sessions, max_held_bytes=sys.maxsize, max_stored_bytes=0)
    with ExitStack() as stack:
        with progress_display() as progress:
            is_text = any(job.url not in ("", *ENCODER_URLS) for job in jobs)
            served = stack.enter_context(load_served(config, None, progress, any_kind=not is_text))
        names = [name for slot in served.slots for name in (slot.name, *slot.aliases)]
        if other := next((m for job in jobs if (m := job.body.get("model")) and m not in names), None):
            note(f"The input names {other!r:.80}. {served.names[0]} answers instead; -m chooses another.")
        runner = _Runner(create_app(served, settings), names, results, max_sessions)
        with progress_display() as progress:
            asyncio.run(runner.run(jobs, progress))


class _Runner:
    def __init__(self, app: ASGIApp, names: Sequence[str], results: Results, max_sessions: int) -> None:
        self._app = app
        self._names = names
        self._results = results
        self._places = asyncio.Semaphore(max_sessions)
        self._most_begun = _AHEAD * max_sessions

    async def run(self, jobs: Sequence[Job], progress: Progress) -> None:
        begun: collections.deque[tuple[Job, asyncio.Task[dict[str, Any]]]] = collections.deque()
        done, total = len(self._results), len(self._results) + len(jobs)

        def count(_: object) -> None:
            nonlocal done
            progress("batch", done := done + 1, total)

        async def write_first() -> None:
            job, task = begun.popleft()
            self._results.add(result := await task)
            if result["error"]:
                note(f"line {job.line}: {result['error']['message']}")

        progress("batch", done, total)
        for job in jobs:
            if len(begun) == self._most_begun:
                await write_first()
            begun.append((job, task := asyncio.create_task(self._result(job))))
            task.add_done_callback(count)
        while begun:
            await write_first()

    async def _result(self, job: Job) -> dict[str, Any]:
        """In the shape of OpenAI's output files."""
        response, error = None, {"code": "invalid_line", "message": job.fault}
        if job.fault is None:
            body = {key: value for key, value in job.body.items() if key != "model" or value in self._names}
            async with self._places:
                status, reply = await _post(self._app, job.url, json.dumps(body).encode())
            response = {"status_code": status, "request_id": job.id, "body": reply}
            error = {} if status == 200 else reply["error"]
        described = error and {"code": error.get("code") or error["type"], "message": error["message"]}
        return {
            "id": job.id,
            "custom_id": job.custom_id,
            "response": response,
            "error": described | {"line": job.line} if described else None,
        }


async def _post(app: ASGIApp, path: str, body: bytes) -> tuple[int, Any]:
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    headers = [(b"host", b"localhost"), (b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
    await app(scope, inbox.get, send)
    return sent[0]["status"], json.loads(b"".join(message.get("body", b"") for message in sent))
