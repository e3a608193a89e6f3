"""Top-p sampling through a `TextStreamer` against plain greedy decoding, on one engine."""

import argparse
from typing import Any

from contenders import MODEL, NEW_TOKENS, prompt_ids
from harness import Rounds, median, print_table, processor, speed_ratio

import infermux


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", default=["onnxruntime", "openvino"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    prompt, rows = prompt_ids(MODEL), []
    for backend in arguments.backends:
        with infermux.load(
            MODEL, backend=backend, device="cpu", weights="int8", threads=arguments.threads
        ) as engine:
            session = engine.create_session()
            session.add_tokens(prompt)
            streamer = infermux.TextStreamer(engine.tokenizer, skip_prompt=True, callback_function=len)
            greedy: Rounds = []
            sampled: Rounds = []
            top_p: dict[str, Any] = {"temperature": 0.8, "top_p": 0.9, "streamer": streamer}
            for number in range(arguments.rounds):
                for rounds, request in [(greedy, {}), (sampled, top_p)][:: 1 if number % 2 else -1]:
                    response = session.clone(seed=number).predict(
                        max_new_tokens=NEW_TOKENS, ignore_eos=True, **request
                    )
                    rounds.append({"tpot": response.metrics.tpot.mean})
        speeds = [f"{1000 / median(rounds, 'tpot'):.1f}" for rounds in (greedy, sampled)]
        rows.append([f"`{backend}`", *speeds, speed_ratio(sampled, greedy, "tpot")])
    print(f"{MODEL}, {processor()}, {arguments.threads} threads, median of {arguments.rounds} pairs\n")
    print_table(["Backend", "Greedy, tokens/s", "Sampled and streamed", "Ratio"], rows)


if __name__ == "__main__":
    main()
