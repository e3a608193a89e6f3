"""What constraints cost, and what speculation, clones and shared prefixes save, with default weights."""

import json
import time
from functools import partial
from typing import Any

import jsonschema
from contenders import PROSE, load, prompt_ids
from harness import alternate, common_flags, print_heading, print_table, speed_ratio

import infermux

DRAFT_TOKENS, NEW_TOKENS = 8, 96
SHARED_TOKENS, OWN_TOKENS = 1024, 8
_PERSON = {"name": {"type": "string"}, "job": {"type": "string"}, "age": {"type": "integer"}}
PEOPLE = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": _PERSON, "required": [*_PERSON]},
}
COPY = "Repeat this text exactly, word for word:\n\n" + PROSE.read_text(encoding="utf-8")[:600]
FREE = ["Write a story about a lighthouse keeper.", "Explain how vaccines work.", "How do I bake bread?"]


def asked(engine: infermux.Engine, question: str) -> infermux.Session:
    session = engine.create_session(temperature=0)
    session.add_message("user", question)
    return session


def decode(sessions: list[infermux.Session], **request: Any) -> dict[str, float]:
    pooled = infermux.GenerationMetrics()
    for session in sessions:
        with session.clone() as clone:
            pooled.add(clone.predict(max_new_tokens=NEW_TOKENS, **request).metrics)
    return {"ms": pooled.tpot.mean}


def first_token(new_session: Any, ids: list[int]) -> dict[str, float]:
    """With the time of making the session. Its own tokens differ in every round."""
    own = [100 + time.perf_counter_ns() // 1000 % 10_000] * OWN_TOKENS
    started = time.perf_counter()
    with new_session() as session:
        session.add_tokens(ids + own)
        session.predict(max_new_tokens=1)
        return {"ms": (time.perf_counter() - started) * 1000}


def ratio(ours: Any, plain: Any, rounds: int) -> str:
    return speed_ratio(*alternate({"ours": ours, "plain": plain}, rounds).values(), "ms")


def finished_replies(engine: infermux.Engine) -> str:
    """Of 20 sampled replies to each of ten schemas. One that does not validate raises."""
    finished = 0
    for schema in json.loads((PROSE.parent / "schemas.json").read_bytes()):
        with asked(engine, "Give an example in JSON.") as session:
            response = session.predict(
                json_schema=schema, temperature=1, seed=0, num_responses=20, max_new_tokens=256
            )
        for reply in response.candidates:
            if reply.finish_reason == "stop":
                jsonschema.validate(json.loads(reply.text), schema)
                finished += 1
    return f"{finished} of 200"


def measure(model: str, rounds: int, **settings: Any) -> dict[str, str]:
    with (
        load(model, **settings) as plain,
        load(model, **settings, num_draft_tokens=DRAFT_TOKENS, prefix_cache_bytes=None) as drafting,
    ):
        people = [asked(plain, "List people with their name, job and age, in JSON.")]
        figures = {
            "Schemas: replies that finish and validate": finished_replies(plain),
            "JSON against free decoding": ratio(
                partial(decode, people, json_schema=PEOPLE), partial(decode, people, ignore_eos=True), rounds
            ),
        }
        for task, questions in (("copying", [COPY]), ("free text", FREE)):
            trials = [partial(decode, [asked(engine, q) for q in questions]) for engine in (drafting, plain)]
            figures[f"Speculation, {task}"] = ratio(*trials, rounds)
        shared = prompt_ids(model, SHARED_TOKENS)
        parent = drafting.create_session()
        parent.add_tokens(shared)
        firsts = alternate(
            {
                "cold": partial(first_token, plain.create_session, shared),
                "clone": partial(first_token, parent.clone, []),
                "prefix hit": partial(first_token, drafting.create_session, shared),
            },
            rounds,
        )
        cold = firsts.pop("cold")
        return figures | {
            f"First token, {name}": speed_ratio(warm, cold, "ms") for name, warm in firsts.items()
        }


def main() -> None:
    arguments = common_flags(__doc__, rounds=5).parse_args()
    columns = {
        f"`{backend}`": measure(arguments.model, arguments.rounds, backend=backend, threads=arguments.threads)
        for backend in arguments.backends
    }
    first, *_ = columns.values()
    print_heading(arguments)
    print_table(["", *columns], [[name, *(column[name] for column in columns.values())] for name in first])


if __name__ == "__main__":
    main()
