"""Errors about one text of many. Each has its `index`, and the `problem` as the rest of a sentence."""

from infermux.contract.errors import ContextOverflowError, InputError


class BadTextError(InputError):
    def __init__(self, problem: str, index: int, name: str) -> None:
        super().__init__(problem, index, name)
        self.problem, self.index, self._name = problem, index, name

    def __str__(self) -> str:
        return f"The {self._name} at index {self.index} {self.problem}"


class TextOverflowError(ContextOverflowError):
    index: int

    def __init__(self, needed: int, limit: int, index: int = 0, name: str = "text") -> None:
        super().__init__(needed, limit)
        self.index, self._name = index, name
        self.problem = (
            f"has {needed} tokens{' with the query' * (name == 'document')}, but the model reads at most "
            f"{limit}. Split it, or set truncate to use only its start."
        )

    def __str__(self) -> str:
        return f"The {self._name} at index {self.index} {self.problem}"
