"""What a model's side files say about its text: tokenizer, chat template, window and sampling defaults."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, ModelError, reraised_as
from infermux.contract.files import ModelFiles
from infermux.contract.generation import GenerationRules
from infermux.contract.protocols import Tokenizer
from infermux.contract.remedies import missing_tokenizer
from infermux.contract.replies import ReplyFormat
from infermux.text.formats.response_template import stated_format
from infermux.text.generation_config import generation_rules, sampling_defaults
from infermux.text.tokenizer import JsonTokenizer

_WINDOW_KEYS = ("max_position_embeddings", "n_positions", "context_length", "max_seq_len", "seq_length")


@attrs.frozen(kw_only=True)
class TextAssets:
    """A model's handling of text. A plugin whose format holds these itself builds its own."""

    tokenizer: Tokenizer
    #: Whether a prompt starts with the begin token even where no template writes it.
    adds_bos: bool = False
    chat_template: str | None = None
    #: Replaces it in a chat with tools.
    tool_template: str | None = None
    #: What the template may print, such as `bos_token`.
    template_variables: Mapping[str, Any] = attrs.Factory(dict)
    #: Sampling options by name.
    sampling_defaults: Mapping[str, Any] = attrs.Factory(dict)
    #: The longest sequence that the model was trained for.
    window: int | None = None
    rules: GenerationRules = GenerationRules()
    #: Where the model's files state one. Otherwise it is learnt from the chat template.
    reply_format: ReplyFormat | None = None


def read_text_assets(model: ModelFiles, tokenizer: Tokenizer | None = None) -> TextAssets:
    """The assets in the side files that transformers and the runtimes' exporters write.

    A runtime's own `tokenizer` takes the place of `tokenizer.json`.
    """
    with reraised_as(ModelError, f"The config files of {model.name} are malformed"):
        genai = model.read_json("genai_config.json")
        generation = model.read_json("generation_config.json") or _search_options(genai)
        config = genai.get("model", {}) | model.read_json("config.json")
        config |= config.get("text_config") or {}
        tokenizer_config = model.read_json("tokenizer_config.json")
        tokens = _special_tokens(model.read_json("special_tokens_map.json")) | _special_tokens(
            tokenizer_config
        )
        end_ids = generation.get("eos_token_id", config.get("eos_token_id"))
        ends = [*(end_ids if isinstance(end_ids, list) else [end_ids]), tokens.get("eos_token")]
        tokenizer = tokenizer or JsonTokenizer(
            _tokenizer_file(model),
            bos=tokens.get("bos_token", config.get("bos_token_id")),
            eos=[end for end in ends if end is not None],
        )
        templates = _chat_templates(model, tokenizer_config)
        return TextAssets(
            tokenizer=tokenizer,
            adds_bos=(isinstance(tokenizer, JsonTokenizer) and tokenizer.adds_bos)
            or bool(tokenizer_config.get("add_bos_token")),
            chat_template=templates.get("default"),
            tool_template=templates.get("tool_use"),
            template_variables=tokens,
            sampling_defaults=sampling_defaults(generation, model.name),
            rules=generation_rules(generation, model.name),
            reply_format=_reply_format(tokenizer_config, model.name),
            window=next((int(config[key]) for key in _WINDOW_KEYS if config.get(key)), None),
        )


def _tokenizer_file(model: ModelFiles) -> Path:
    if path := model.find("tokenizer.json"):
        return path
    raise missing_tokenizer(model)


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    return {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, str | dict)
    }


def _chat_templates(model: ModelFiles, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    if path := model.find("chat_template.jinja"):
        return {"default": path.read_text(encoding="utf-8-sig")}
    template = (model.read_json("chat_template.json") or tokenizer_config).get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}
    return {"default": str(template)} if template else {}


def _search_options(genai: Mapping[str, Any]) -> dict[str, Any]:
    search = dict(genai.get("search", {}))
    if not search.get("do_sample"):
        search.pop("top_k", None)  # The builder writes 50 where the model said nothing.
    return search


def _reply_format(tokenizer_config: Mapping[str, Any], name: str) -> ReplyFormat | None:
    if not (template := tokenizer_config.get("response_template")):
        return None
    try:
        with reraised_as(ModelError, f"The response_template of {name} cannot be followed"):
            return stated_format(template)
    except (ModelError, ConfigError) as error:
        warnings.warn(f"{error} Replies are read as the chat template writes them.", stacklevel=1)
        return None
