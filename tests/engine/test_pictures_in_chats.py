"""The vision encoder runs only for what the KV cache lacks."""

import infermux
from infermux.engine.worker import pictures
from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint


def test_each_picture_of_a_chat_is_encoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "_KEPT_BYTES", 0)  # As if each were too large to keep.
    with infermux.load(write_vision_checkpoint(tmp_path), backend="reference") as engine:
        vision, encoded = type(engine._vision), []
        embed = vision.embed
        monkeypatch.setattr(vision, "embed", lambda self, one: encoded.append(one.digest) or embed(self, one))
        session = engine.create_session()
        for seed in range(6):
            session.add_message("user", [noise_picture(seed), "b"])
            session.predict(max_new_tokens=2)
        again = engine.create_session()  # As a server's next request brings it.
        again.add_messages([*session.messages, infermux.Message(role="user", content="c")])
        again.predict(max_new_tokens=2)
        session.clone().predict(max_new_tokens=2)
    assert len(encoded) == len(set(encoded)) == 6
