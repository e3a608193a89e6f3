"""What a model's own files say about its input: its prompts, its window and its format."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import tokenizers

from infermux.contract.errors import ConfigError, ModelError, reraised_as
from infermux.contract.files import ModelFiles
from infermux.models.encoders.folder import SETTINGS, TRANSFORMER_SETTINGS
from infermux.pipelines.embedding.templates import TemplateFormat
from infermux.pipelines.embedding.tokens import read_tokenizer

# Room for the special tokens of a pair, and a token of each part.
_SMALLEST_WINDOW = 6


@attrs.frozen(kw_only=True)
class ModelSettings:
    model: ModelFiles
    #: `config.json`, `tokenizer_config.json`, and sentence-transformers' two files.
    config: Mapping[str, Any]
    tokenizer: Mapping[str, Any]
    transformer: Mapping[str, Any]
    general: Mapping[str, Any]

    @classmethod
    def read(cls, model: ModelFiles) -> Self:
        settings = cls(
            model=model,
            config=model.read_json("config.json"),
            tokenizer=model.read_json("tokenizer_config.json"),
            transformer=next(filter(None, map(model.read_json, TRANSFORMER_SETTINGS)), {}),
            general=model.read_json(SETTINGS),
        )
        if settings.transformer.get("query_expansion"):
            raise ModelError(
                f"{model.name} sets query_expansion, which is not supported. Choose another model."
            )
        if (name := settings.general.get("default_prompt_name")) not in (None, *settings.prompts):
            raise ModelError(f"The default prompt of {model.name}, {name!r:.40}, is none of its prompts.")
        return settings

    @property
    def prompts(self) -> dict[str, str]:
        given = self.general.get("prompts") or {}
        if not isinstance(given, dict) or not all(isinstance(text, str | None) for text in given.values()):
            raise ModelError(f"prompts in the {SETTINGS} of {self.model.name} must map names to texts.")
        return {name: text or "" for name, text in given.items()}

    def prompt(self, name: str | None) -> str:
        """The text of the prompt of that name, or of the model's default one."""
        if name is None and (name := self.general.get("default_prompt_name")) is None:
            return ""
        if not isinstance(name, str) or name not in self.prompts:
            known = f"Its prompts are: {', '.join(self.prompts)}." if self.prompts else "Its files list none."
            raise ConfigError(
                f"{self.model.name} has no prompt named {name!r:.60}. {known} "
                "Put any other prefix in the text itself."
            )
        return self.prompts[name]

    def window(self, max_positions: int | None) -> int:
        """The most tokens in a text, for a network that has so many positions."""
        stated = self.transformer.get("max_seq_length") or self.tokenizer.get("model_max_length")
        with reraised_as(
            ModelError, f"The maximum length of {self.model.name}, {stated!r:.40}, is no number"
        ):
            window = int(min(filter(None, [stated, max_positions, 2**31])))
        if window < _SMALLEST_WINDOW:
            raise ModelError(
                f"The maximum length of {self.model.name} is {window}, which leaves no room for text."
            )
        return window

    def open_tokenizer(self) -> tokenizers.Tokenizer:
        path = self.model.find("tokenizer.json")
        assert path is not None
        return read_tokenizer(path, self.tokenizer, lower_case=bool(self.transformer.get("do_lower_case")))

    @property
    def takes_messages(self) -> bool:
        return "message" in (self.transformer.get("modality_config") or ())

    def template(self, tokenizer: tokenizers.Tokenizer, source: str | None = None) -> TemplateFormat:
        """The model's own, unless a `source` is given."""
        if source is None:
            path = self.model.find("chat_template.jinja")
            source = path.read_text(encoding="utf-8-sig") if path else self.tokenizer.get("chat_template", "")
        spellings = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in self.tokenizer.items()
            if key.endswith("_token") and value
        }
        more = (self.transformer.get("processing_kwargs") or {}).get("chat_template") or {}
        return TemplateFormat(tokenizer, source, spellings | more)
