"""The share of a greedy decoding step that is spent outside the runtime."""

import pkgutil
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from contenders import NEW_TOKENS, load, prompt_ids
from harness import Trial, common_flags, interleave, median, print_heading, print_table

#: The calls in which each runtime computes. TVM's are native objects, which cannot be wrapped.
_RUNTIME_CALLS = {
    "onnxruntime": ["onnxruntime:InferenceSession.run_with_iobinding"],
    "openvino": ["openvino:InferRequest.start_async", "openvino:InferRequest.wait"],
}


def on_backend(prompt: list[int], backend: str, **settings: Any) -> Trial:
    session = load(backend=backend, **settings).create_session()
    session.add_tokens(prompt)
    seconds: list[float] = []
    for name in _RUNTIME_CALLS.get(backend, ()):
        owner, method = name.rsplit(".", 1)
        setattr(pkgutil.resolve_name(owner), method, _timed(pkgutil.resolve_name(name), seconds))

    def trial() -> dict[str, float]:
        session.rewind(len(prompt))
        seconds.clear()
        metrics = session.predict(temperature=0, max_new_tokens=NEW_TOKENS, ignore_eos=True).metrics
        whole = metrics.generate_duration.mean
        return {
            "step": metrics.tpot.mean,
            "toolkit": 1 - metrics.inference_duration.mean / whole,
            "all": 1 - sum(seconds) * 1000 / whole,
        }

    return trial


def _timed(call: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any, **named: Any) -> Any:
        started = time.perf_counter()
        result = call(*arguments, **named)
        seconds.append(time.perf_counter() - started)
        return result

    return timed


def main() -> None:
    arguments = common_flags(__doc__, rounds=5).parse_args()
    settings = {"model": arguments.model, "weights": "int8", "threads": arguments.threads}
    contender = partial(on_backend, prompt_ids(arguments.model), **settings)
    results = interleave({name: partial(contender, name) for name in arguments.backends}, arguments.rounds)
    rows = [
        [
            f"`{backend}`",
            f"{median(rounds, 'step'):.2f}",
            f"{median(rounds, 'toolkit'):.1%}",
            f"{median(rounds, 'all'):.1%}" if backend in _RUNTIME_CALLS else "not measured",
        ]
        for backend, rounds in results.items()
    ]
    print_heading(arguments)
    print_table(["Backend", "Step, ms", "In the toolkit", "In the toolkit and the plugin"], rows)


if __name__ == "__main__":
    main()
