"""The share of a greedy decoding step that is spent outside the runtime."""

import pkgutil
import re
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from contenders import NEW_TOKENS, load, prompt_ids
from harness import Trial, common_flags, interleave, median, print_heading, print_table

#: The calls in which each runtime computes.
_RUNTIME_CALLS = {
    "onnxruntime": ["onnxruntime:InferenceSession.run_with_iobinding"],
    "openvino": ["openvino:InferRequest.start_async", "openvino:InferRequest.wait"],
}
#: TVM's are native objects, so these calls, which hand them out, wrap them.
_RUNTIME_LOOKUPS = {"mlc": ["tvm:get_global_func", "tvm.runtime.vm:VirtualMachine.__getitem__"]}


def on_backend(prompt: list[int], backend: str, **settings: Any) -> Trial:
    seconds: list[float] = []
    for name in _RUNTIME_CALLS.get(backend, ()):
        _wrap(name, partial(_timed, seconds))
    for name in _RUNTIME_LOOKUPS.get(backend, ()):
        _wrap(name, partial(_giving_timed, seconds))
    session = load(backend=backend, **settings).create_session()
    session.add_tokens(prompt)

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


def _wrap(name: str, wrapper: Callable[[Any], Any]) -> None:
    owner, attribute = re.fullmatch(r"(.*)[.:](\w+)", name).groups()
    setattr(pkgutil.resolve_name(owner), attribute, wrapper(pkgutil.resolve_name(name)))


def _giving_timed(seconds: list[float], lookup: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **named: (call := lookup(*arguments, **named)) and _timed(seconds, call)


def _timed(seconds: list[float], call: Callable[..., Any]) -> Callable[..., Any]:
    def timed(*arguments: Any, **named: Any) -> Any:
        started = time.perf_counter()
        result = call(*arguments, **named)
        seconds.append(time.perf_counter() - started)
        return result

    return timed


def main() -> None:
    arguments = common_flags(__doc__, rounds=15).parse_args()
    settings = {"model": arguments.model, "weights": "int8", "threads": arguments.threads}
    contender = partial(on_backend, prompt_ids(arguments.model), **settings)
    results = interleave({name: partial(contender, name) for name in arguments.backends}, arguments.rounds)
    rows = [
        [
            f"`{backend}`",
            f"{median(rounds, 'step'):.2f}",
            f"{median(rounds, 'toolkit'):.1%}",
            f"{median(rounds, 'all'):.1%}",
        ]
        for backend, rounds in results.items()
    ]
    print_heading(arguments)
    print_table(["Backend", "Step, ms", "In the toolkit", "In the toolkit and the plugin"], rows)


if __name__ == "__main__":
    main()
