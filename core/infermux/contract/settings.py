"""The settings of an engine, a session and a request. `None` always means unset."""

from pathlib import Path
from typing import Any, Literal

import attrs

from infermux.contract.fields import setting

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Weights = Literal["auto", "float32", "float16", "int8", "int4"]
Activations = Literal["default", "float32", "float16", "int16", "int8"]
CacheType = Literal["default", "float32", "float16", "int8"]


@attrs.frozen(kw_only=True)
class EngineSettings:
    """What `load` takes."""

    model: str = setting(DEFAULT_MODEL, "A folder, a file or a Hugging Face hub id.")
    revision: str | None = setting(None, "A hub commit or tag. Default: what is cached, else the newest.")
    variant: str | None = setting(None, "A subfolder or file, where a repository holds several models.")
    backend: str = setting("auto", "A backend's name, which never falls back, or auto.")
    device: str = setting("auto", "cpu, gpu, npu, cuda:1 and so on, which never falls back, or auto.")
    allow_emulation: bool = setting(False, "Accept a GPU or NPU that is emulated on the CPU, for tests.")
    self_check: bool = setting(True, "Check an unproven GPU or NPU once, and refuse it if it is wrong.")
    weights: Weights = setting("auto", "auto keeps a runtime's own format, and converts to int8.")
    activation_data_type: Activations = setting("default", "The type of the matrix products' inputs.")
    threads: int | None = setting(
        None, "Default: the physical cores that the process may use.", minimum=1, maximum=1024
    )
    cache_dir: Path | None = setting(None, "Where converted models are kept.")
    max_num_tokens: int | None = setting(
        None, "Input plus output, per session. Default: the model's window.", minimum=1
    )
    kv_cache_bytes: int | None = setting(
        None, "A bound on all sessions' KV caches. Default: a quarter of the memory.", minimum=1
    )
    kv_cache_type: CacheType = setting("default", "The type of the cached keys and values.")
    prefix_cache_bytes: int | None = setting(
        None, "How much of that closed sessions leave for reuse; 0 shares nothing.", minimum=0
    )
    sequence_batch_size: int = setting(0, "Tokens per prefill step; 0 chooses.", minimum=0)
    num_decode_steps_per_sync: int = setting(1, "Decode steps between hand-overs to the caller.", minimum=1)
    max_top_k: int | None = setting(None, "Refuse a larger top_k, and use this one by default.", minimum=1)
    supported_lora_ranks: tuple[int, ...] = setting((), "An adapter rank that sessions may bring.")
    image_longest_edge: int | None = setting(
        None, "Pixels that a picture is scaled to; fewer make fewer tiles.", minimum=1, maximum=4096
    )
    num_draft_tokens: int = setting(0, "The most tokens to guess ahead; 0 is off.", minimum=0, maximum=32)
    draft_model: str | None = setting(
        None, "A smaller model that guesses. Default: the session's own tokens."
    )
    draft_backend: str | None = setting(None, "The draft model's backend. Default: the main model's.")


@attrs.frozen(kw_only=True)
class SamplingOptions:
    """How a token is drawn. A session sets these, and a request may override them."""

    temperature: float | None = setting(None, "0 is greedy.", minimum=0)
    top_k: int | None = setting(None, "Keep the k likeliest tokens; 0 keeps all.", minimum=0)
    top_p: float | None = setting(
        None, "Keep the likeliest tokens that reach this probability.", minimum=0, maximum=1
    )
    min_p: float | None = setting(
        None, "Drop tokens below this share of the likeliest one.", minimum=0, maximum=1
    )
    repetition_penalty: float | None = setting(None, "Above 1 discourages the history's tokens.", above=0)
    presence_penalty: float | None = setting(None, "Subtracted from each token already in the reply.")
    frequency_penalty: float | None = setting(None, "The same, once for each time it is there.")
    logit_bias: dict[int, float] | None = setting(None, "Added to the logits, by token id.")
    seed: int | None = setting(None, "Default: a random one, which the response reports.")


@attrs.frozen(kw_only=True)
class SessionOptions(SamplingOptions):
    """What `create_session` and `clone` take."""

    lora_path: Path | None = setting(None, "A folder with a PEFT adapter.")
    tools: tuple[dict[str, Any], ...] | None = setting(None, "A function that the model may call.")
    thinking: bool | None = setting(None, "Whether the model reasons first. Default: the template's.")
    chat_template: str | None = setting(None, "Jinja text that replaces the model's chat template.")
    template_kwargs: dict[str, Any] | None = setting(None, "More variables for the chat template.")
    on_overflow: Literal["error", "drop_oldest"] | None = setting(
        None, "When a chat outgrows max_num_tokens: error, or drop_oldest."
    )


@attrs.frozen(kw_only=True)
class Request(SamplingOptions):
    """What `predict` and the streaming calls take, besides `streamer` and `logits_processors`."""

    max_new_tokens: int | None = setting(None, "Default: the room left in the session.", minimum=1)
    stop: tuple[str, ...] = setting((), "End the reply just before this text.")
    ignore_eos: bool = setting(False, "Go on past the model's end token.")
    num_responses: int = setting(1, "How many candidates to generate.", minimum=1, maximum=128)
    logprobs: int | None = setting(
        None, "Report each token's log-probability, and this many alternatives.", minimum=0, maximum=1024
    )
    json_schema: dict[str, Any] | None = setting(None, "The answer is JSON that fits this schema.")
    regex: str | None = setting(None, "The whole answer matches this regular expression.")
    grammar: str | None = setting(None, "The answer follows this grammar, in Lark or GBNF.")
    tools: tuple[dict[str, Any], ...] | None = setting(None, "Replaces the session's tools for this reply.")
    tool_choice: str | None = setting(None, "auto, none, required, or the name of the tool to call.")
    thinking: bool | None = setting(None, "Replaces the session's thinking for this reply.")
    max_thinking_tokens: int | None = setting(
        None, "After this many, the thoughts are closed and the answer begins.", minimum=0
    )
    continue_final_message: bool = setting(False, "Go on with the last assistant message.")
