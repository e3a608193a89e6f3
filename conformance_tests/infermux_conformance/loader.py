"""Loads further checkpoints on the backend under test, and tells its refusals from its converter's."""

import tempfile
from pathlib import Path

import infermux
from infermux.contract.files import read_json
from infermux.loading.registry import states_more
from infermux.plugin import DecoderEngine
from infermux_conformance import variants

_TYPED = (infermux.UnsupportedFeatureError, infermux.ModelError)


class Refused(Exception):
    """The backend says that it cannot run the model, so it promises nothing about it."""


class Unconverted(Exception):
    """The backend might run the model, but it could not be had in the backend's format."""


class Loader:
    def __init__(self, backend, settings, folder, *, converts=True):
        self._backend, self.settings, self._folder, self._converts = backend, settings, folder, converts
        self._prepared, self._other_families = {}, set()

    def new_folder(self):
        return Path(tempfile.mkdtemp(dir=self._folder))

    def prepared(self, write, **changes):
        """The checkpoint that `write(folder, **changes)` makes, and the same in the backend's format."""
        if not self._converts:
            raise Unconverted("--model gave only the suite's first model in the backend's format")
        if (key := (write, repr(changes))) not in self._prepared:
            folder = self.new_folder()
            checkpoint = write(folder / "checkpoint", **changes)
            (folder / "prepared").mkdir()
            try:
                self._prepared[key] = (
                    checkpoint,
                    self._backend.prepare_test_model(checkpoint, folder / "prepared"),
                )
            except (*_TYPED, NotImplementedError) as error:
                raise Unconverted(f"prepare_test_model does not convert the model: {error}") from error
            if read_json(checkpoint / "config.json")["model_type"] != "llama":
                self._other_families.add(self._prepared[key][1])
        return self._prepared[key]

    def engine(self, model, **settings):
        try:
            return variants.load(**self.settings | {"model": model} | settings)
        except _TYPED as error:
            # That is how the toolkit words an exception that the backend let slip.
            if error.__cause__ and f"backend cannot load {model}" in str(error):
                if model in self._other_families and not states_more(self._backend):
                    # Version 1.0 of the plugin API gave no way to say which families a backend runs.
                    raise Unconverted(f"the backend fails to load this family: {error}") from error
                raise
            raise Refused(f"the backend refuses the model: {error}") from error

    def variant(self, write, changes=None, *, tolerance=0.001, **settings):
        checkpoint, model = self.prepared(write, **changes or {})
        if not isinstance(engine := self.engine(model, **settings), DecoderEngine):
            engine.close()
            raise Refused("the backend has no decoder whose logits could be compared")
        return variants.Variant(engine, checkpoint, tolerance=tolerance)
