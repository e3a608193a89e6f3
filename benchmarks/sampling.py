"""Top-p sampling through a `TextStreamer` against plain greedy decoding, on one engine."""

from functools import partial
from typing import Any

from contenders import NEW_TOKENS, load, prompt_ids
from harness import alternate, common_flags, median, print_heading, print_table, speed_ratio

import infermux


def decode(session: infermux.Session, **request: Any) -> dict[str, float]:
    with session.clone() as clone:
        return {
            "tpot": clone.predict(max_new_tokens=NEW_TOKENS, ignore_eos=True, **request).metrics.tpot.mean
        }


def main() -> None:
    arguments = common_flags(__doc__, rounds=21).parse_args()
    rows = []
    for backend in arguments.backends:
        with load(arguments.model, backend=backend, weights="int8", threads=arguments.threads) as engine:
            session = engine.create_session()
            session.add_tokens(prompt_ids(arguments.model))
            streamer = infermux.TextStreamer(engine.tokenizer, skip_prompt=True, callback_function=len)
            trials = {
                "greedy": partial(decode, session, temperature=0),
                "sampled": partial(decode, session, temperature=0.8, top_p=0.9, streamer=streamer),
            }
            greedy, sampled = alternate(trials, arguments.rounds).values()
        speeds = [f"{1000 / median(rounds, 'tpot'):.1f}" for rounds in (greedy, sampled)]
        rows.append([f"`{backend}`", *speeds, speed_ratio(sampled, greedy, "tpot")])
    print_heading(arguments)
    print_table(["Backend", "Greedy, tokens/s", "Sampled and streamed", "Ratio"], rows)


if __name__ == "__main__":
    main()
