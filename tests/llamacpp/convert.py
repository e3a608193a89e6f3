"""Runs llama.cpp's own converter on tiny checkpoints: `convert.py SOURCE FOLDER...`.

It has a process to itself, since it needs the `gguf` package of llama.cpp's source, not the released one.
"""

import json
import sys
from pathlib import Path

source, *folders = map(Path, sys.argv[1:])
sys.path[:0] = [str(source), str(source / "gguf-py")]

import gguf  # noqa: E402
import torch  # noqa: E402
from conversion import TextModel, get_model_class  # noqa: E402


def convert(folder):
    [architecture] = json.loads((folder / "config.json").read_bytes())["architectures"]
    theirs = get_model_class(architecture)

    class WithOurTokenizer(theirs):
        model_arch = theirs.model_arch
        no_mtp = True

        def set_vocab(self):
            self._set_vocab_gpt2()

    fused = dict.fromkeys(("fuse_qkv", "fuse_gate_up_exps"), folder.name.endswith("fused"))
    WithOurTokenizer(
        folder, gguf.LlamaFileType.ALL_F32, folder.with_name(f"{folder.name}.gguf"), eager=True, **fused
    ).write()


TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # It knows only the tokenizers of real models.
with torch.inference_mode():
    for folder in folders:
        convert(folder)
