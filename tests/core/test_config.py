import os
from pathlib import Path

import pytest

import infermux
from infermux import ConfigError
from infermux.loading.config import read_config
from infermux.loading.load import backend_options
from infermux.loading.registry import Registry

CLEAN = """\
backend = "openvino"
max_num_tokens = 64

[session]
top_p = 0.5
on_overflow = "drop_oldest"

[backends.openvino]
attention = "paged"
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **arguments):
        path = tmp_path / "my.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        config = read_config(path, arguments)
        return config.settings, config.session, backend_options(config, Registry.installed())

    return read


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace('backend = "openvino"', 'Backend = "OpenVINO"'),
        CLEAN.replace('"openvino"', '" openvino "'),
        CLEAN.replace("max_num_tokens", "max-num-tokens"),
        CLEAN.replace("64", '"64"').replace("0.5", '"0.5"'),
        CLEAN.replace("64", "64.0"),
        CLEAN.replace("drop_oldest", "Drop-Oldest"),
        CLEAN.upper(),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, variant):
    settings, session, options = read(variant)
    assert (settings.backend, settings.max_num_tokens) == ("openvino", 64)
    assert session == {"top_p": 0.5, "on_overflow": "drop_oldest"}
    assert options["openvino"] == {"attention": "paged"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[session]\ntemprature = 1", ["temprature", "'temperature'"]),
        ("temprature = 1", ["temprature", "'temperature'", "[session]"]),
        ("[session]\ntop_p = 7", ["top_p = 7", "at most 1"]),
        ("[session]\ntemperature = nan", ["temperature"]),
        ("[session]\nbackend = 'openvino'", ["backend", "top of the config"]),
        ("max_new_tokens = 5", ["max_new_tokens", "request"]),
        ("[sesion]\ntop_p = 1", ["sesion", "'session'"]),
        ("threads = 2.5", ["threads", "whole number"]),
        ("threads = true", ["threads", "whole number"]),
        ("weights = 'fp16'", ["fp16", "float16"]),
        ("threads = 1\nThreads = 2", ["threads", "twice"]),
        ("backend = openvino", ["line 1", 'key = "text"']),
        ("backend = “openvino”\n", ["straight quotes"]),
        ("backend\u00a0= 'openvino'\n", ["non-breaking"]),
        ("[session]\ntop_p = 0,5\n", ["line 2", "point"]),
        ('cache_dir = "C:\\Users\\ada"\n', ["single quotes"]),
        ('cache_dir = "C:\\temp\\new"', ["cache_dir", "single quotes"]),
        (CLEAN.encode("utf-16"), ["UTF-8"]),
        (CLEAN.encode("utf-16-le"), ["UTF-8"]),
        ("# café".encode("cp1252"), ["UTF-8"]),
        ("[targets]\ndevice = 'cpu'", ["[[targets]]"]),
        ("[[targets]]\ndevice = 'cpu'\n[[targets]]\ndevise = 'npu'", ["target 2", "devise", "'device'"]),
        ("[backends.openvino]\natention = 'paged'", ["atention", "'attention'"]),
        ("[backends.openvinno]\nattention = 'paged'", ["openvinno", "'openvino'"]),
        pytest.param("#" * 2**21, ["1 MiB"], id="huge"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(read, content, words):
    with pytest.raises(ConfigError) as raised:
        read(content)
    for word in ["my.toml", *words]:
        assert word in str(raised.value)


def test_arguments_beat_variables_which_beat_the_file(read, monkeypatch):
    monkeypatch.setenv("INFERMUX_THREADS", "2")
    monkeypatch.setenv("INFERMUX_MAX_TOP_K", "2")
    monkeypatch.setenv("INFERMUX_TOP_P", "0.25")
    settings, session, _ = read("threads = 1\nmax_top_k = 1\n" + CLEAN, threads=3, backend=None)
    assert (settings.threads, settings.max_top_k, settings.backend) == (3, 2, "openvino")
    assert session == {"top_p": 0.25, "on_overflow": "drop_oldest"}


def test_a_misspelt_variable_is_refused_and_a_foreign_one_is_not(monkeypatch):
    monkeypatch.setenv("INFERMUX_MY_PLUGINS_SECRET", "1")
    read_config(None, {})
    monkeypatch.setenv("INFERMUX_BACKEN", "openvino")
    with pytest.raises(ConfigError, match="INFERMUX_BACKEND"):
        read_config(None, {})


def test_where_the_file_is_looked_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_config_path", lambda *_, **__: tmp_path / "user")
    (tmp_path / "user").mkdir()
    assert read_config(None, {}).file is None
    for threads, name in enumerate(["user/infermux.toml", "infermux.toml", "variable.toml", "named.toml"], 1):
        Path(name).write_text(f"threads = {threads}")
        if name == "variable.toml":
            monkeypatch.setenv("INFERMUX_CONFIG", name)
        assert read_config(name if name == "named.toml" else None, {}).settings.threads == threads
    with pytest.raises(ConfigError, match=r"absent\.toml"):
        read_config("absent.toml", {})


def test_paths_count_from_the_file(read, tmp_path, monkeypatch):
    monkeypatch.delenv("INFERMUX_CACHE_DIR")
    (tmp_path / "mine").mkdir()
    settings, _, _ = read("model = 'mine'\ncache_dir = 'cache'")
    assert (settings.model, settings.cache_dir) == (str(tmp_path / "mine"), tmp_path / "cache")
    settings, _, _ = read("model = 'owner/name'\ncache_dir = '~/cache'")
    assert (settings.model, settings.cache_dir) == ("owner/name", Path.home() / "cache")


def test_native_code_is_refused_in_a_file_that_was_only_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("infermux.toml").write_text("[backends.onnxruntime]\ncustom_ops_library = 'ops.so'")
    with pytest.raises(ConfigError, match="native code"):
        backend_options(read_config(None, {}), Registry.installed())
    named = backend_options(read_config("infermux.toml", {}), Registry.installed())
    assert named["onnxruntime"]["custom_ops_library"] == tmp_path / "ops.so"


def test_a_stronger_backend_or_device_overrides_targets(tmp_path):
    path = tmp_path / "my.toml"
    path.write_text(
        "threads = 1\nweights = 'int8'\n[[targets]]\ndevice = 'npu'\nweights = 'int4'\nthreads = 2"
    )
    (target,) = read_config(path, {"threads": 3}).targets
    assert (target.device, target.weights, target.threads) == ("npu", "int4", 3)
    assert read_config(path, {"device": "cpu"}).targets == read_config(path, {"backend": "x"}).targets == []


def test_session_defaults_reach_sessions(checkpoint):
    with infermux.load(os.fspath(checkpoint), backend="reference", session={"seed": 7}) as engine:
        for options, seed in (({}, 7), ({"seed": 8}, 8)):
            session = engine.create_session(**options)
            session.add_query_chunk("b")
            assert session.predict(max_new_tokens=1).seed == seed
