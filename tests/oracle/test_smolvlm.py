"""SmolVLM against transformers: the processor, a tiny model's logits, and the real model's tokens."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw, ImageFont
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

import infermux
from infermux.contract.files import read_json
from infermux.media.images import read_picture
from infermux.models.vision.tiling import Tiling
from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# One tile a picture. The model's own 2048 makes 23 tiles of these three, which takes minutes.
LONGEST_EDGE = int(os.environ.get("SMOLVLM_LONGEST_EDGE", "512"))


def processor_of(folder, **changes):
    return transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(folder, **changes),
        tokenizer := transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=read_json(folder / "processor_config.json")["image_seq_len"],
        chat_template=tokenizer.chat_template,
    )


def inputs_of(processor, *turns):
    """The user and the assistant take turns, each a list of texts and pictures."""
    messages = [
        {
            "role": ("user", "assistant")[index % 2],
            "content": [
                {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in turn
            ],
        }
        for index, turn in enumerate(turns)
    ]
    pictures = [part for turn in turns for part in turn if not isinstance(part, str)]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=[pictures], return_tensors="pt")


def model_of(folder):
    return transformers.Idefics3ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("changes", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 50}}])
def test_tiles_are_the_processors(changes):
    config = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}} | changes
    processor, tiling = Idefics3ImageProcessorPil(**config), Tiling.parse(config)
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (1, 300), (300, 2), (64, 64), *rng.integers(4, 300, (40, 2))]:
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        expected = processor(
            Image.fromarray(pixels), return_row_col_info=True, input_data_format="channels_first"
        )
        picture = read_picture(pixels)
        assert tiling.grid(picture) == (expected["cols"][0][0], expected["rows"][0][0])
        np.testing.assert_array_equal(
            np.concatenate(list(tiling.tiles(picture))), expected["pixel_values"][0]
        )


def test_logits_over_several_tiles_pictures_and_turns(tmp_path):
    folder = write_vision_checkpoint(tmp_path)
    first, second = (Image.fromarray(noise_picture(*shape)) for shape in ((1, 24, 40), (2, 50, 9)))
    turns = [first, "the ferry", second], ["the north"], ["Hello", first]
    inputs = inputs_of(processor_of(folder), *turns)
    expected = model_of(folder)(**inputs).logits[0, -1].log_softmax(-1).detach().numpy()
    with infermux.load(folder, backend="reference") as engine:
        session = engine.create_session()
        for role, turn in zip(("user", "assistant", "user"), turns, strict=True):
            session.add_message(role, turn)
        response = session.predict(max_new_tokens=1, logprobs=20)
        assert list(session.token_ids[:-1]) == inputs["input_ids"][0].tolist()
    ids, actual = zip(*response.logprobs[0].top, strict=True)
    np.testing.assert_allclose(actual, expected[list(ids)], atol=1e-3)


def drawings():
    circle = Image.new("RGB", (640, 480), "white")
    ImageDraw.Draw(circle).ellipse((200, 120, 440, 360), "red")
    sign = Image.new("RGB", (800, 200), "navy")
    ImageDraw.Draw(sign).text((60, 40), "FERRY 42", "yellow", ImageFont.load_default(110))
    tree = Image.new("RGB", (150, 600), "skyblue")
    ImageDraw.Draw(tree).rectangle((60, 400, 90, 600), "saddlebrown")
    ImageDraw.Draw(tree).polygon([(75, 80), (5, 420), (145, 420)], "green")
    return [circle, sign, tree]


def test_greedy_tokens_of_the_real_model():
    question, replies = "What is in this picture?", []
    with infermux.load(SMOLVLM, weights="float32", image_longest_edge=LONGEST_EDGE) as engine:
        for picture in drawings():
            with engine.create_session() as session:
                session.add_message("user", [picture, question])
                print(session.predict(max_new_tokens=16).text)
                replies.append(list(session.token_ids))
        folder = Path(snapshot_download(SMOLVLM, revision=engine.info.revision, allow_patterns="*.json"))
    model, processor = model_of(folder), processor_of(folder, size={"longest_edge": LONGEST_EDGE})
    for picture, actual in zip(drawings(), replies, strict=True):
        inputs = inputs_of(processor, [picture, question])
        assert actual == model.generate(**inputs, max_new_tokens=16, do_sample=False)[0].tolist()
    assert len({tuple(reply[-8:]) for reply in replies}) == 3
