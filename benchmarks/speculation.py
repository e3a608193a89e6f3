"""What speculation gains on a hybrid model, when four drafted tokens in five are right.

The model has random weights in the shape of Qwen3.5-0.8B. Its drafts are scripted: they are the plain reply,
of which each token is made wrong with a chance of one in five.
"""

import argparse
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from contenders import load
from harness import alternate, common_flags, median, print_heading, print_table, speed_ratio

import infermux
from infermux.engine.generation.drafts import LookupDrafter
from infermux_conformance.seeding import write_family_checkpoint

RIGHT_SHARE = 0.8
QWEN3_5 = {
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def write_model(folder: Path, layers: int) -> Path:
    kinds = ["full_attention" if index % 4 == 3 else "linear_attention" for index in range(layers)]
    return write_family_checkpoint(
        folder, "qwen3_5_text", num_hidden_layers=layers, layer_types=kinds, **QWEN3_5
    )


def reply(parent: infermux.Session, count: int) -> infermux.Response:
    with parent.clone() as session:
        return session.predict(max_new_tokens=count, ignore_eos=True, temperature=0)


def scripted(parent: infermux.Session, plain: list[int]) -> dict[str, float]:
    """The figure holds only if the reply is the plain one: once it has left that, every draft is wrong."""
    is_wrong = np.random.default_rng(0).random(len(plain)) >= RIGHT_SHARE
    script = [*parent.token_ids, *(np.array(plain) ^ is_wrong).tolist()]

    def propose(_: LookupDrafter, ids: list[int], __: object, most: int) -> Sequence[int]:
        return script[len(ids) : len(ids) + most]

    with mock.patch.object(LookupDrafter, "propose", propose):
        response = reply(parent, len(plain))
    return timed(response) | {"same": response.token_ids == plain}


def timed(response: infermux.Response) -> dict[str, float]:
    metrics = response.metrics
    return {"ms": metrics.tpot.mean, "tokens a step": len(response.token_ids) / len(metrics.raw.batch_sizes)}


def row(model: Path | str, backend: str, weights: str, arguments: argparse.Namespace) -> list[str]:
    settings = {"backend": backend, "weights": weights, "threads": arguments.threads, "max_num_tokens": 2560}
    settings["cache_dir"] = arguments.cache_dir
    history = np.random.default_rng(0).integers(0, 300, arguments.history).tolist()
    with (
        load(model, **settings) as engine,
        load(model, num_draft_tokens=arguments.drafts, **settings) as drafting,
    ):
        parents = [each.create_session() for each in (engine, drafting)]
        for parent in parents:
            parent.add_tokens(history)
            parent.prefill()
        plain = reply(parents[0], arguments.new_tokens).token_ids
        trials = {
            "drafts": partial(scripted, parents[1], plain),
            "plain": lambda: timed(reply(parents[0], len(plain))),
        }
        drafts, without = alternate(trials, arguments.rounds).values()
    return [
        f"{backend}, {weights}",
        f"{1000 / median(without, 'ms'):.1f}",
        f"{median(drafts, 'tokens a step'):.1f}",
        speed_ratio(drafts, without, "ms"),
        "yes" if all(figures["same"] for figures in drafts) else "no",
    ]


def main() -> None:
    parser = common_flags(__doc__, rounds=3)
    parser.set_defaults(model=None)
    parser.add_argument("--weights", nargs="+", default=["float32", "int8"])
    parser.add_argument("--layers", type=int, default=24, help="Fewer need less memory.")
    parser.add_argument("--history", type=int, default=2048)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--drafts", type=int, default=4)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or write_model(Path(folder, "model"), arguments.layers)
        arguments.cache_dir = None if arguments.model else Path(folder, "cache")
        arguments.model = arguments.model or f"Qwen3.5-0.8B's shape with {arguments.layers} layers"
        print_heading(arguments)
        rows = [row(model, b, w, arguments) for b in arguments.backends for w in arguments.weights]
    print_table(["Backend", "Plain, tokens/s", "Tokens a step", "Speed with drafts", "Same reply"], rows)


if __name__ == "__main__":
    main()
