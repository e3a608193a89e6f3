"""The process that tries grammars, one a line, and answers each with a line. It imports nothing of infermux.

A grammar can overflow llguidance's stack or keep it busy for hours, and only a process survives or ends that.
"""

import faulthandler
import json
import re
import signal
import sys
import threading

import llguidance

# Less than any thread has on which the grammar is compiled again.
_STACK_BYTES = 1 << 20
_STEPS = 48
# The vocabulary here has single bytes and a few control tokens. One of those stands for all the model's.
_CONTROL_TOKEN, _STAND_IN = re.compile(r"<\[[0-9][0-9, -]*\]>"), 256
_NAMED_TOKEN = re.compile(r'(?<!\?P)<[^<>\s"]+>')
# For systems without a timer of CPU time.
_WALL_FACTOR = 30


def answer(question: dict[str, str], vocabulary: llguidance.LLTokenizer) -> dict[str, str]:
    if "written" not in question:
        ((kind, text),) = question.items()
        written = llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
        return {
            "lark": json.loads(written)["grammars"][0]["lark_grammar"] if written.startswith("{") else written
        }
    grammar = _CONTROL_TOKEN.sub(f"<[{_STAND_IN}]>", question["written"])
    matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
    if "special token" in matcher.get_error():  # A user's grammar may give them by name.
        matcher = llguidance.LLMatcher(vocabulary, _NAMED_TOKEN.sub(f"<[{_STAND_IN}]>", grammar), log_level=0)
    for _ in range(_STEPS):  # Much of the work, and many a dead end, comes with the first steps.
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped() or not mask:
            break
        matcher.consume_token((mask & -mask).bit_length() - 1)
    return {"fault": matcher.get_error()} if matcher.is_error() else {}


def serve(seconds: float) -> None:
    vocabulary = llguidance.LLTokenizer("byte")
    print("ready", flush=True)
    for line in sys.stdin:
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, seconds)
        faulthandler.dump_traceback_later(seconds * _WALL_FACTOR, exit=True)
        try:
            result = answer(json.loads(line), vocabulary)
        except MemoryError:
            return
        except Exception as error:
            result = {"fault": str(error) or type(error).__name__}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if sys.platform == "linux":
            hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
            most = int(sys.argv[2]) if hard == resource.RLIM_INFINITY else min(hard, int(sys.argv[2]))
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=serve, args=[float(sys.argv[1])]).start()
