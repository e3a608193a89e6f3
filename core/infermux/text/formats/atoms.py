"""Compares markup in whole tags and words, so that a common part never ends inside one."""

import itertools
import re

from infermux.text.spelling import TAG

_ATOM = re.compile(rf"{TAG.pattern}|(?:</?|\$)?[\w｜]+|.", re.DOTALL)


def common_start(first: str, second: str) -> str:
    return "".join(_shared(_ATOM.findall(first), _ATOM.findall(second)))


def common_end(first: str, second: str) -> str:
    return "".join(reversed(_shared(_ATOM.findall(first)[::-1], _ATOM.findall(second)[::-1])))


def _shared(first: list[str], second: list[str]) -> list[str]:
    pairs = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
    return [atom for atom, _ in pairs]
