"""The tokens a second of several sessions together, against one session, on the same engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from contenders import PROMPT_TOKENS, load, prompt_ids
from harness import alternate, common_flags, median, print_heading, print_table, speed_ratio

import infermux


def decode(sessions: list[infermux.Session], prompt_tokens: int, new_tokens: int) -> dict[str, float]:
    """A thread a session, as a server has. The prompts are already in their caches."""
    with ThreadPoolExecutor(len(sessions)) as pool:
        started = time.perf_counter()
        replies = pool.map(
            lambda session: session.predict(temperature=0, max_new_tokens=new_tokens, ignore_eos=True),
            sessions,
        )
        tokens = sum(reply.metrics.num_generated_tokens for reply in replies)
        seconds = time.perf_counter() - started
    for session in sessions:
        session.rewind(prompt_tokens)
    return {"seconds_a_token": seconds / tokens}


def main() -> None:
    parser = common_flags(__doc__, rounds=5)
    parser.add_argument("--weights", nargs="+", default=["int8", "float32"])
    parser.add_argument("--sessions", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    parser.add_argument("--new-tokens", type=int, default=48)
    arguments = parser.parse_args()
    length, rows = arguments.prompt_tokens, []
    text = prompt_ids(arguments.model, length + arguments.sessions + 1)
    for backend in arguments.backends:
        for weights in arguments.weights:
            with load(arguments.model, backend=backend, weights=weights, threads=arguments.threads) as engine:
                lone, *others = sessions = [engine.create_session() for _ in range(1 + arguments.sessions)]
                for start, session in enumerate(sessions):  # No two share a prefix.
                    session.add_tokens(text[start : start + length])
                run = partial(decode, prompt_tokens=length, new_tokens=arguments.new_tokens)
                trials = {"alone": partial(run, [lone]), "together": partial(run, others)}
                alone, together = alternate(trials, arguments.rounds).values()
            speeds = [f"{1 / median(rounds, 'seconds_a_token'):.1f}" for rounds in (alone, together)]
            rows.append([f"`{backend}`", weights, *speeds, speed_ratio(together, alone, "seconds_a_token")])
    print_heading(arguments)
    print(f"Each session adds {arguments.new_tokens} tokens to {length} of its own.\n")
    print_table(["Backend", "Weights", "One, tokens/s", f"{arguments.sessions} together", "Ratio"], rows)


if __name__ == "__main__":
    main()
