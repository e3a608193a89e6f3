import json
import shutil
from unittest.mock import Mock

import pytest

import infermux
from infermux.loading.config import read_config
from infermux.loading.load import convert
from infermux.loading.registry import Registry
from infermux_mlc import engine as mlc_engine


def pytest_addoption(parser):
    parser.addoption("--mlc-device", default="cpu", help="where test_kernels.py runs")


@pytest.fixture(scope="session")
def settings(tmp_path_factory):
    """With one cache, so that each library is compiled once."""
    folder = tmp_path_factory.mktemp("mlc")
    (folder / "empty.toml").touch()
    return {"backend": "mlc", "device": "cpu", "cache_dir": folder / "cache", "config": folder / "empty.toml"}


@pytest.fixture(scope="session")
def load(settings):
    def load(model, model_lib=None, **changes):
        options = {"backends": {"mlc": {"model_lib": model_lib}}} if model_lib else {}
        return infermux.load(model, **settings | options | changes)

    return load


@pytest.fixture(scope="session")
def converted(settings):
    def converted(checkpoint, **changes):
        given = {"model": checkpoint, **settings, **changes}
        return convert(read_config(given.pop("config"), given), Registry.installed())[0]

    return converted


@pytest.fixture
def folder(converted, checkpoint, tmp_path):
    """The tiny model in int8, as an MLC folder that a test may damage."""
    return shutil.copytree(converted(checkpoint), tmp_path / "folder")


@pytest.fixture(scope="session")
def library(load, checkpoint):
    """The library for `folder`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mlc_engine, "open_module", spy := Mock(wraps=mlc_engine.open_module))
        load(checkpoint).close()
    return spy.call_args.args[0]


@pytest.fixture
def edit_json():
    def edit_json(path, change):
        content = json.loads(path.read_bytes())
        change(content)
        path.write_text(json.dumps(content), encoding="utf-8")

    return edit_json


@pytest.fixture
def reply():
    def reply(engine):
        with engine, engine.create_session() as session:
            session.add_query_chunk("Hello world, the ferry")
            return session.predict(max_new_tokens=12).token_ids

    return reply
