"""A backend shaped like llama.cpp's: the model is one file, which holds the tokenizer and the template too.

It has no fork, rewind or multi-row logits, so the toolkit replays.
"""

import json
import os
import zipfile

import attrs
import tokenizers

from infermux.plugin import (
    Backend,
    DecoderEngine,
    Device,
    TextAssets,
    UnsupportedFeatureError,
    hookimpl,
    read_architecture,
    require_activations,
)
from infermux_reference.decoder import ReferenceDecoder
from infermux_reference.operations import NumpyOperations


class OwnTokenizer:
    bos_id = None

    def __init__(self, definition, eos_ids):
        self._tokenizers = {special: tokenizers.Tokenizer.from_str(definition) for special in (True, False)}
        self._tokenizers[False].encode_special_tokens = True
        self.vocab_size = self._tokenizers[True].get_vocab_size()
        self.eos_ids = set(eos_ids)

    def encode(self, text, *, special=True):
        return self._tokenizers[special].encode(text).ids

    def decode(self, ids, *, skip_special_tokens=True):
        return self._tokenizers[True].decode(list(ids), skip_special_tokens)

    def token_bytes(self, id):
        stand_ins = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 0x20]
        name = self._tokenizers[True].id_to_token(id)
        return bytes(ord(c) if ord(c) < 256 else stand_ins[ord(c) - 256] for c in name)


class OneFileBackend(Backend):
    name = "onefile"
    api_version = (1, 0)
    formats = ("bundle",)

    def devices(self):
        return [Device(name="cpu", kind="cpu")]

    def prepare_test_model(self, checkpoint, folder):
        if (
            os.environ.get("FAULT") == "it converts only the first model"
            and vars(self).setdefault("first", checkpoint) != checkpoint
        ):
            raise UnsupportedFeatureError("The test converter knows one model.")
        with zipfile.ZipFile(folder / "tiny.bundle", "w") as bundle:
            for path in checkpoint.iterdir():
                bundle.write(path, path.name)
        return folder / "tiny.bundle"

    def create_engine(self, request):
        require_activations(request, "float32", ("float32",))
        with zipfile.ZipFile(request.model.path) as bundle:
            config = json.loads(bundle.read("config.json"))
            config |= config.get("text_config", {})
            assets = TextAssets(
                tokenizer=OwnTokenizer(bundle.read("tokenizer.json").decode(), config["eos_token_id"]),
                chat_template=json.loads(bundle.read("tokenizer_config.json"))["chat_template"],
                window=config["max_position_embeddings"],
            )
            folder = request.store.get_or_build(
                {"bundle": request.model.fingerprint},
                lambda folder: bundle.extractall(folder, ["config.json", "model.safetensors"]),
            )
        unpacked = attrs.evolve(request.model, path=folder / "model.safetensors", folders=(folder,))
        program = NumpyOperations()
        read_architecture(attrs.evolve(request, model=unpacked)).build(program)
        decoder = ReferenceDecoder(program, config["vocab_size"], request.threads)
        decoder.info = attrs.evolve(decoder.info, features=())
        return DecoderEngine(request, lambda: decoder, assets)


@hookimpl
def infermux_backends():
    return [OneFileBackend()]
