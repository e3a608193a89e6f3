"""An infermux backend for a runtime that takes text and gives text.

`Runner` stands for such a runtime: it keeps transformers' tokens, template and sampling to itself.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from infermux.plugin import (
    Backend,
    BaseEngine,
    BaseSession,
    Device,
    LoadRequest,
    Prompt,
    Runtime,
    hookimpl,
    require_activations,
)


class Runner:
    def __init__(self, folder: Path, threads: int) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.window: int = self._model.config.max_position_embeddings

    def count(self, prompt: Prompt) -> int:
        return len(self._encode(prompt))

    def generate(self, prompt: Prompt) -> Iterator[str]:
        import tokenizers.decoders
        import torch
        import transformers

        request = prompt.request
        options: dict[str, Any] = {"do_sample": False}
        if request.temperature:
            options = {"do_sample": True, "temperature": request.temperature, "top_k": request.top_k or 0}
        ends = torch.tensor(self._model.generation_config.eos_token_id)
        ids, past = torch.tensor([self._encode(prompt)]), transformers.DynamicCache()
        text = tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        while True:  # infermux stops reading at max_new_tokens, a stop string or a cancel.
            torch.manual_seed((request.seed or 0) * 1_000_003 + ids.shape[1])  # Sessions share this state.
            mask = torch.ones_like(ids)
            ids = self._model.generate(ids, attention_mask=mask, cache=past, max_new_tokens=1, **options)
            if ids[0, -1] in ends:
                return
            yield text.step(self._tokenizer.backend_tokenizer, int(ids[0, -1])) or ""

    def close(self) -> None:
        del self._model

    def _encode(self, prompt: Prompt) -> list[int]:
        text = prompt.text
        if prompt.messages:
            turns = [{"role": message.role, "content": message.content} for message in prompt.messages]
            text = self._tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        return list(self._tokenizer.encode(text + prompt.reply, add_special_tokens=not prompt.messages))


class TextOnlySession(BaseSession):
    engine: "TextOnlyEngine"

    def size_in_tokens(self, text: str) -> int:
        return self.prompt_size(Prompt(text=text))

    def prompt_size(self, prompt: Prompt) -> int:
        return self.engine.runner.count(prompt)

    def stream_text(self, prompt: Prompt) -> Iterator[str]:
        return self.engine.runner.generate(prompt)


class TextOnlyEngine(BaseEngine):
    session_type = TextOnlySession
    supported = ("temperature", "top_k", "seed")

    def open(self, request: LoadRequest) -> Runtime:
        require_activations(request, "float32", ("float32",))
        self.runner = Runner(request.model.path.parent, request.threads)
        return Runtime(weights="float32", window=self.runner.window, close=self.runner.close)


class TextOnlyBackend(Backend):
    name = "textonly"
    api_version = (1, 0)
    formats = ("safetensors",)
    install_hint = "pip install torch transformers"
    priority = None

    def devices(self) -> list[Device]:
        import torch

        return [Device(name="cpu", kind="cpu", description=f"PyTorch {torch.__version__}")]

    def create_engine(self, request: LoadRequest) -> TextOnlyEngine:
        return TextOnlyEngine(request)


@hookimpl
def infermux_backends() -> list[Backend]:
    return [TextOnlyBackend()]
