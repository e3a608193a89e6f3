"""Session: images"""

import time

import numpy as np
import pytest
from PIL import Image

import infermux
from infermux import Feature
from infermux_conformance.clauses import DECODER, clause, not_applicable, untested
from infermux_conformance.probes import spying
from infermux_conformance.subject import Subject
from infermux_conformance.vision_checkpoint import (
    IMAGE,
    ROWS_PER_TILE,
    noise_picture,
    write_vision_checkpoint,
)

NEEDS = (DECODER, Feature.GRAPH)
FIRST, SECOND = noise_picture(1), noise_picture(2)
WIDE = noise_picture(3, height=8)
QUESTION = "the ferry"
REPLY = {"max_new_tokens": 6, "logprobs": 0}


class Seeing(Subject):
    def __init__(self, subject, checkpoint):
        super().__init__(subject.backend, subject.settings | {"model": checkpoint}, checkpoint)
        self.cold = self.load(prefix_cache_bytes=0)

    def assert_cold(self, session):
        """The next reply is as likely to the session as to one that computes the same messages anew."""
        with self.cold.create_session() as fresh:
            for message in session.messages:
                fresh.add_message(message.role, message.content)
            self.assert_alike(session, fresh)
        session.predict(**REPLY)

    def assert_alike(self, session, other):
        assert session.token_ids == other.token_ids
        assert distance(session, other) < (0.005 if self.exact else 0.5)


def distance(session, other):
    ids = session.token_ids[-3:]
    return np.abs(session.next_logprobs(ids) - other.next_logprobs(ids)).max()


@pytest.fixture(scope="module")
def seeing(subject, pytestconfig, tmp_path_factory):
    if missing := [need for need in NEEDS if need not in subject.declared]:
        not_applicable(f"the backend does not declare {', '.join(missing)}")
    if "safetensors" not in subject.backend.formats:
        not_applicable("images need a safetensors checkpoint, which the backend does not load")
    if pytestconfig.getoption("infermux_model"):
        untested("--model gave only the suite's first model in the backend's format")
    try:
        seeing = Seeing(subject, write_vision_checkpoint(tmp_path_factory.mktemp("vision")))
    except infermux.UnsupportedFeatureError as error:
        not_applicable(f"the backend refuses the model: {error}")
    with seeing.engine, seeing.cold, seeing.oracle:
        if Feature.INPUT_EMBEDDINGS not in seeing.declared:
            not_applicable("the backend does not declare input_embeddings for this model")
        yield seeing


@clause("V1", *NEEDS)
def test_pictures_reach_the_model(seeing):
    """Several pictures, among text and over several turns, give the `reference` backend's logits, however the
    prefill is split."""
    turns = [FIRST, QUESTION, WIDE], "the north", ["Hello", SECOND]
    expected = seeing.chat(*turns, engine=seeing.oracle)
    assert expected.token_ids.count(*seeing.engine.tokenizer.encode(IMAGE)) == (5 + 3 + 5) * ROWS_PER_TILE
    seeing.assert_alike(seeing.chat(*turns), expected)
    with seeing.load(sequence_batch_size=3) as engine:
        seeing.assert_alike(seeing.chat(*turns, engine=engine), expected)


@clause("V2", *NEEDS)
def test_no_cache_is_shared_across_pictures(seeing):
    """The same text with two pictures of one size gives each its cold run, side by side or one after the
    other."""
    first, second = (seeing.chat([picture, QUESTION]) for picture in (FIRST, SECOND))
    assert first.token_ids == second.token_ids
    assert distance(first, second) > 1
    for session in (first, second):
        seeing.assert_cold(session)
        session.close()
    for picture in (FIRST, SECOND, FIRST):
        with seeing.chat([picture, QUESTION]) as session:
            seeing.assert_cold(session)


@clause("V3", *NEEDS)
def test_a_photo_is_upright(seeing, tmp_path):
    """Of a JPEG with EXIF orientation 6, the model gets the upright picture."""
    exif, path = Image.Exif(), tmp_path / "photo.jpg"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(WIDE)).save(path, exif=exif)
    with Image.open(path) as stored:
        upright = np.rot90(np.asarray(stored), -1)
    seeing.assert_alike(seeing.chat([path, QUESTION]), seeing.chat([upright, QUESTION], engine=seeing.cold))


@clause("V4", *NEEDS)
def test_clone(seeing):
    """A clone keeps its parent's pictures, and each may then add its own."""
    parent = seeing.chat([FIRST, QUESTION])
    parent.predict(**REPLY)
    clone = parent.clone()
    for session, picture in ((clone, SECOND), (parent, FIRST)):
        session.add_message("user", [picture])
        seeing.assert_cold(session)
        session.close()


@clause("V5", *NEEDS)
def test_rewind(seeing):
    """After a rewind, another picture takes the place of the one that was dropped."""
    session = seeing.chat([WIDE, QUESTION], "the north", [FIRST, QUESTION])
    session.predict(**REPLY)
    for kept in (2, 0):
        session.rewind(messages=kept)
        session.add_message("user", [SECOND, QUESTION])
        seeing.assert_cold(session)


@clause("V6", *NEEDS)
def test_save(seeing, tmp_path):
    """A saved session holds its pictures: it goes on, on another backend too, when their files are gone."""
    Image.fromarray(FIRST).save(path := tmp_path / "picture.png")
    session = seeing.chat([path, QUESTION])
    path.unlink()
    session.predict(**REPLY)
    session.add_message("user", [WIDE])
    session.save(tmp_path / "session")
    for engine in (seeing.cold, seeing.oracle):
        restored = engine.restore_session(tmp_path / "session")
        assert restored.messages == session.messages
        seeing.assert_alike(restored, session)


@clause("V7", *NEEDS)
def test_refusals(subject, seeing, tmp_path):
    """A file that is no image, a picture that does not fit and a model that does not see get typed errors,
    and the session is unchanged. `<image>` in a message stays text."""
    (tmp_path / "empty.png").touch()
    with seeing.load(max_num_tokens=48) as engine:
        session = seeing.chat(IMAGE, "the north", engine=engine)
        before = session.token_ids
        assert engine.tokenizer.encode(IMAGE)[0] not in before
        with pytest.raises(infermux.InputError, match=r"empty\.png"):
            session.add_message("user", [tmp_path / "empty.png"])
        with pytest.raises(infermux.ContextOverflowError):
            session.add_message("user", [FIRST])
        assert session.token_ids == before
    with pytest.raises(infermux.UnsupportedFeatureError):
        subject.chat([FIRST, QUESTION])


@clause("V8", *NEEDS)
def test_metrics(seeing):
    """`prepare_embeddings_duration` is measured, lies inside TTFT, and pools. A later turn computes no
    picture again."""
    session = seeing.chat([noise_picture(8), QUESTION])
    started = time.perf_counter()
    first = session.predict(**REPLY).metrics
    assert isinstance(first, infermux.VLMPerfMetrics)
    assert (
        0 < first.prepare_embeddings_duration.mean < first.ttft.mean < (time.perf_counter() - started) * 1000
    )
    assert first.to_dict()["prepare_embeddings_duration"]["mean"] == first.prepare_embeddings_duration.mean
    session.add_message("user", [noise_picture(9)])
    before = len(session.token_ids)
    with spying(seeing.engine) as spy:
        second = session.predict(**REPLY).metrics
    if Feature.REWIND in seeing.declared:
        assert spy.computed < before - 5 * ROWS_PER_TILE
    samples = [metrics.raw.prepare_embeddings_durations for metrics in (first, second, first + second)]
    assert samples[2] == samples[0] + samples[1]
    assert len(samples[2]) == 2
