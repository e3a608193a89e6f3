"""The text handling of a folder from mlc-llm, which keeps its stops and chat format in `conv_template`."""

from collections.abc import Mapping
from typing import Any

import attrs

from infermux.plugin import ModelFiles, TextAssets, read_text_assets
from infermux_mlc.format.folder import CONFIG_FILE, Folder

# MLC's `Conversation.as_prompt`, in Jinja.
_TEMPLATE = """
{%- set has_system = messages and messages[0].role == 'system' -%}
{%- set system = conversation.system_template.replace('{function_string}', '').replace(
    '{system_message}', messages[0].content if has_system else conversation.system_message) -%}
{{- conversation_prefix ~ system -}}
{%- for message in messages[1 if has_system else 0:] -%}
    {%- if message.role not in conversation.roles -%}
        {{- raise_exception('it has no place for a message from ' ~ message.role) -}}
    {%- endif -%}
    {%- if not loop.first or not system or conversation.add_role_after_system_message -%}
        {{- conversation.roles[message.role] ~ conversation.role_content_sep -}}
    {%- endif -%}
    {%- set slot = '{' ~ message.role ~ '_message}' -%}
    {%- set form = conversation.role_templates.get(message.role, slot).replace('{function_string}', '') -%}
    {%- set is_reply = message.role == 'assistant' -%}
    {%- set is_stripped = is_reply and not loop.last and conversation.strip_reasoning_in_history
        and '</think>' in message.content -%}
    {%- set content = message.content.split('</think>')[-1].lstrip() if is_stripped else message.content -%}
    {{- form.replace(slot, content) -}}
    {{- conversation.seps[-1 if is_reply else 0] -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- conversation.roles.assistant ~ conversation.role_empty_sep -}}
{%- endif -%}
"""
_DEFAULTS = {
    "system_template": "{system_message}",
    "system_message": "",
    "add_role_after_system_message": True,
    "role_templates": {},
    "role_content_sep": "",
    "role_empty_sep": "",
}


@attrs.frozen(kw_only=True)
class _WithStops(ModelFiles):
    """Answers for the `generation_config.json` that such a folder lacks."""

    def read_json(self, name: str) -> dict[str, Any]:
        if name != "generation_config.json" or self.find(name):
            return super().read_json(name)
        config = super().read_json(CONFIG_FILE)
        conversation = _conversation(config)
        # A stop string counts where it is one token.
        return {"eos_token_id": [*conversation.get("stop_token_ids", ()), *conversation.get("stop_str", ())]}


def read_assets(model: ModelFiles, folder: Folder) -> TextAssets:
    if folder.program:
        return read_text_assets(model)
    assets = read_text_assets(_WithStops(**attrs.asdict(model, recurse=False)))
    sliding = folder.config.get("sliding_window_size", -1)
    assets = attrs.evolve(assets, window=folder.window or (sliding if sliding > 0 else assets.window))
    conversation = _conversation(folder.config)
    if assets.chat_template or not conversation:
        return assets
    prefix = assets.tokenizer.decode(
        conversation.get("system_prefix_token_ids") or (), skip_special_tokens=False
    )
    variables = {"conversation": _DEFAULTS | conversation, "conversation_prefix": prefix}
    return attrs.evolve(
        assets, chat_template=_TEMPLATE, template_variables={**assets.template_variables, **variables}
    )


def _conversation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Empty in the oldest folders, which only name a template of mlc-llm's."""
    template = config.get("conv_template")
    return template if isinstance(template, dict) else {}
