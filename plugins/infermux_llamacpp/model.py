"""A GGUF file, loaded by llama.cpp."""

import ctypes
import os

from infermux.plugin import Device, ModelError, ModelFiles
from infermux_llamacpp.devices import find_devices
from infermux_llamacpp.runtime import lib, logged_errors


class Model:
    def __init__(self, files: ModelFiles, device: Device | None) -> None:
        """Without a `device`, only its vocabulary is loaded."""
        self.name, self.on_gpu = files.name, device is not None and device.kind == "gpu"
        # llama.cpp would otherwise spread the model over every GPU. The list ends with a null.
        self._devices = (ctypes.c_void_p * 2)(find_devices()[device] if device and self.on_gpu else None)
        parameters = lib.llama_model_default_params()
        parameters.devices = ctypes.addressof(self._devices)
        parameters.n_gpu_layers = -1 if self.on_gpu else 0
        parameters.vocab_only = device is None
        with logged_errors() as errors:
            self.handle = lib.llama_model_load_from_file(os.fsencode(files.path), parameters)
        if not self.handle:
            raise ModelError(
                f"llama.cpp cannot load {files.name}: {next(iter(errors), 'it gives no reason'):.300}. If "
                "the model is newer than llama.cpp, upgrade llama-cpp-python."
            )
        self.vocabulary = lib.llama_model_get_vocab(self.handle)
        self.vocab_size: int = lib.llama_vocab_n_tokens(self.vocabulary)

    @property
    def has_state(self) -> bool:
        return bool(lib.llama_model_is_recurrent(self.handle) or lib.llama_model_is_hybrid(self.handle))

    @property
    def generates_text(self) -> bool:
        """One token after another, and with no encoder before it."""
        is_other = lib.llama_model_has_encoder(self.handle) or lib.llama_model_is_diffusion(self.handle)
        return not is_other and self._stated("attention.causal") != "false"

    @property
    def window(self) -> int:
        return int(lib.llama_model_n_ctx_train(self.handle))

    @property
    def short_rope_tokens(self) -> int | None:
        """With LongRoPE, llama.cpp rotates by other frequencies in a context that is larger than this."""
        trained = self._stated("rope.scaling.original_context_length")
        return int(trained) if trained and self._stated("rope.scaling.type") in ("", "longrope") else None

    def close(self) -> None:
        lib.llama_model_free(self.handle)

    def _stated(self, key: str) -> str:
        return self._metadata(f"{self._metadata('general.architecture')}.{key}")

    def _metadata(self, key: str) -> str:
        text = ctypes.create_string_buffer(256)
        lib.llama_model_meta_val_str(self.handle, key.encode(), text, len(text))
        return text.value.decode(errors="replace")
