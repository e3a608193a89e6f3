import pytest
from dialects import CONTROLS, ENDS
from puppet import load_puppet


@pytest.fixture(scope="session", params=["text", "control tokens"])
def any_engine(request, tmp_path_factory):
    """With the markers of replies as each of these."""
    controls = CONTROLS if request.param == "control tokens" else ()
    with load_puppet(tmp_path_factory.mktemp("puppet"), controls=controls, ends=ENDS) as engine:
        yield engine


@pytest.fixture(scope="session")
def engine(tmp_path_factory):
    with load_puppet(tmp_path_factory.mktemp("puppet"), controls=["<|halt|>"], ends=ENDS) as engine:
        yield engine
