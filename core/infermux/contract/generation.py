"""What a model's own files demand of every reply."""

import attrs


@attrs.frozen(kw_only=True)
class GenerationRules:
    """The keys of `generation_config.json` that are not sampling options, with transformers' meanings."""

    stop_strings: tuple[str, ...] = ()
    #: These two hold only for a request without `max_new_tokens`.
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    sequence_bias: tuple[tuple[tuple[int, ...], float], ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    exponential_decay_length_penalty: tuple[int, float] | None = None
