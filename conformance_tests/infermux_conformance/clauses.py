"""Ties a test to its clause of the contract. The test's docstring is the clause's text."""

import pytest

#: A need besides the features: the engine is a `DecoderEngine`.
DECODER = "decoder"
NOT_APPLICABLE = "not applicable"
UNTESTED = "not tested"


def clause(number, *needs):
    """The clause applies only to a backend that declares all of `needs`."""
    return pytest.mark.infermux_clause(number, *needs)


def not_applicable(reason):
    """The backend does not promise this. A skip that comes neither this way nor the next is a failure."""
    pytest.skip(f"{NOT_APPLICABLE}: {reason}")


def untested(reason):
    """The clause applies, but could not be run, so the run is not complete."""
    pytest.skip(f"{UNTESTED}: {reason}")
