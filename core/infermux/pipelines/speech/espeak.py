"""Phonemes from the espeak-ng program. It is under the GPL, so it is only ever run, never linked."""

import re
import shutil
import subprocess

from infermux.contract.errors import InferenceError, UnsupportedFeatureError, reraised_as

# It would take control characters as commands, and what follows "[[" as phonemes.
_MARKUP = re.compile(r"[\x00-\x1f]|\[(?=\[)")
_LANGUAGE_SWITCH = re.compile(r"\([\w-]+\)")
_TIMEOUT_SECONDS = 60


def espeak_phonemes(words: str, language: str) -> str:
    """`words` in the International Phonetic Alphabet. `language` is one of `espeak-ng --voices`."""
    if not (program := shutil.which("espeak-ng")):
        raise UnsupportedFeatureError(
            "This voice needs phonemes, and espeak-ng is not on the PATH. Install it (apt install espeak-ng, "
            "brew install espeak-ng), or set the speaker's phonemizer to a function of your own."
        )
    with reraised_as(InferenceError, f"Cannot run {program}"):
        done = subprocess.run(
            [program, "-q", "--ipa", "-b", "1", "-v", language, "--stdin"],
            input=_MARKUP.sub(" ", words) + "\n",
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    if done.returncode:
        raise InferenceError(f"espeak-ng failed for the language '{language}': {done.stderr.strip()}")
    return " ".join(_LANGUAGE_SWITCH.sub("", done.stdout).split())
