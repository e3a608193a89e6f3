"""Reads `generation_config.json`. Each key that can change a reply is followed, or refused by name."""

from collections.abc import Mapping
from typing import Any

import attrs

from infermux.contract.errors import ConfigError, ModelError, reraised_as
from infermux.contract.fields import parse_fields
from infermux.contract.generation import GenerationRules
from infermux.contract.settings import SamplingOptions

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
# Each with the value at which it does nothing.
_REFUSED = {"num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "guidance_scale": 1}
_REFUSED |= {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0, "max_time": 0}
_REFUSED |= dict.fromkeys(("dola_layers", "constraints", "force_words_ids", "watermarking_config"), 0)
_REFUSED |= {"token_healing": 0}
_REFUSED_IN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": 0}
_REFUSED_IN_GREEDY = {"penalty_alpha": 0}
_PAIRS = ("sequence_bias", "exponential_decay_length_penalty")


def sampling_defaults(generation: Mapping[str, Any], name: str) -> dict[str, Any]:
    try:
        given = parse_fields(SamplingOptions, {key: generation.get(key) for key in _SAMPLING}, name)
    except ConfigError as error:
        raise ModelError(f"The model's generation config is wrong. {error}") from None
    return {"temperature": 1.0} | given if generation.get("do_sample") else given | {"temperature": 0.0}


def generation_rules(generation: Mapping[str, Any], name: str) -> GenerationRules:
    refused = _REFUSED | (_REFUSED_IN_SAMPLING if generation.get("do_sample") else _REFUSED_IN_GREEDY)
    for key, idle in refused.items():
        if generation.get(key) and generation[key] != idle:
            raise ModelError(
                f"The generation_config.json of {name} sets {key} = {generation[key]!r:.80}, which infermux "
                "cannot follow. To run the model without it, remove that key in a copy of its folder."
            )
    given = {key: generation.get(key) for key in attrs.fields_dict(GenerationRules) if key not in _PAIRS}
    try:
        rules = parse_fields(GenerationRules, given, name)
    except ConfigError as error:
        raise ModelError(f"The model's generation config is wrong. {error}") from None
    with reraised_as(ModelError, f"The sequence_bias in the generation config of {name} is wrong"):
        pairs = generation.get("sequence_bias") or ()
        rules["sequence_bias"] = tuple((tuple(map(int, ids)), float(bias)) for ids, bias in pairs)
    if decay := generation.get(_PAIRS[1]):
        with reraised_as(ModelError, f"The {_PAIRS[1]} in the generation config of {name} is wrong"):
            rules[_PAIRS[1]] = int(decay[0]), float(decay[1])
    for key, value in rules.items():
        if key != _PAIRS[1] and _is_wrong([ids for ids, _ in value] if key == _PAIRS[0] else value):
            raise ModelError(
                f"The {key} in the generation config of {name} holds a negative number or an empty entry."
            )
    return GenerationRules(**rules)


def _is_wrong(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(item in ("", ()) or _is_wrong(item) for item in value)
    return isinstance(value, int) and value < 0
