"""Images in each chat protocol."""

import base64

import openai
import pytest
from servers import alone, data_url, serving

import infermux
from infermux.media.images import encode_picture, read_picture
from infermux_conformance.vision_checkpoint import noise_picture, write_vision_checkpoint

FILES = [encode_picture(read_picture(noise_picture(seed))) for seed in (1, 2)]
HELLO = {"type": "text", "text": "Hello"}


def in_chat(server, file):
    return (
        server.chat([{"type": "image_url", "image_url": {"url": data_url(file)}}, HELLO])
        .choices[0]
        .message.content
    )


def in_responses(server, file):
    parts = [{"type": "input_image", "image_url": data_url(file)}, HELLO | {"type": "input_text"}]
    return server.client.responses.create(
        input=[{"role": "user", "content": parts}], max_output_tokens=8
    ).output_text


def in_messages(server, file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    messages = [{"role": "user", "content": [{"type": "image", "source": source}, HELLO]}]
    return server.anthropic.messages.create(model="tiny", max_tokens=8, messages=messages).content[0].text


def test_a_model_that_sees(tmp_path):
    model = write_vision_checkpoint(tmp_path / "model")
    with infermux.load(model, backend="onnxruntime", weights="float32", threads=1) as engine:
        expected = [alone(engine, ("user", [file, "Hello"])).text for file in FILES]
    assert expected[0] != expected[1]
    with serving(tmp_path, model) as seeing:
        for ask in (in_chat, in_responses, in_messages):
            assert [ask(seeing, file) for file in FILES] == expected
        with pytest.raises(openai.BadRequestError, match="damaged"):
            in_chat(seeing, FILES[0][:60])


def test_one_that_does_not_says_so_before_decoding(server):
    for file in (FILES[0], FILES[0][:60]):
        with pytest.raises(openai.BadRequestError, match="does not see images"):
            in_chat(server, file)
