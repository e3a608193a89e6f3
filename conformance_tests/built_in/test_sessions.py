"""Sessions across the built-in backends."""

import json
from contextlib import ExitStack
from itertools import permutations

import jsonschema
import pytest

import infermux
from infermux_conformance.checkpoint import write_checkpoint
from infermux_conformance.families import FAMILIES, SHORT_CONTEXT


def test_a_saved_chat_goes_on_everywhere(checkpoint, tmp_path):
    with ExitStack() as stack:
        names = ("mlc", "onnxruntime", "openvino")
        engines = [
            stack.enter_context(infermux.load(checkpoint, backend=n, weights="float32")) for n in names
        ]
        for seed, (source, target) in enumerate(permutations(engines, 2)):
            session = source.create_session(temperature=0.9, top_k=20, presence_penalty=0.3, seed=seed)
            session.add_message("user", "Hello world")
            session.predict(max_new_tokens=9)
            session.save(tmp_path / "chat")
            replies = []
            for each in (session, target.restore_session(tmp_path / "chat")):
                each.predict(max_new_tokens=9)
                each.add_message("user", "the island")
                replies.append((each.predict(max_new_tokens=20).text, each.token_ids))
            assert replies[0] == replies[1]


@pytest.mark.parametrize("model", ["checkpoint", "sentencepiece_checkpoint"])
def test_sampled_replies_fit_their_schemas(model, data, request):
    finished = 0
    with infermux.load(request.getfixturevalue(model), backend="onnxruntime") as engine:
        for schema in json.loads((data / "schemas.json").read_bytes()):
            session = engine.create_session(temperature=1, seed=0)
            session.add_message("user", "Hello")
            for reply in session.predict(json_schema=schema, num_responses=20, max_new_tokens=256).candidates:
                if reply.finish_reason == "stop":
                    jsonschema.validate(json.loads(reply.text), schema)
                    finished += 1
    assert finished >= 180


@pytest.mark.parametrize("num_draft_tokens", [0, 4])
def test_a_reply_that_outgrows_the_short_context(tmp_path, num_draft_tokens):
    """Each token is the one that a whole pass over its own history gives."""
    folder = write_checkpoint(tmp_path, **FAMILIES["phi4"])
    drafts = {"num_draft_tokens": 4, "draft_model": folder} if num_draft_tokens else {}
    with infermux.load(folder, backend="reference", **drafts) as engine:
        session = engine.create_session()
        session.add_tokens(prompt := list(range(60, 60 + SHORT_CONTEXT - 7)))
        reply = session.predict(max_new_tokens=14, ignore_eos=True, logprobs=0)
        for count, entry in enumerate(reply.logprobs):
            whole = engine.create_session().next_logprobs(prompt + reply.token_ids[:count])[-1]
            assert whole[entry.token_id] == pytest.approx(entry.logprob, abs=0.001)
