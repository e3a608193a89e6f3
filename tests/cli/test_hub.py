"""The hub's real client against a small stand-in for the hub, on loopback."""

import hashlib
import http.server
import json
import threading

import numpy as np
import onnx
import pytest

from infermux.models.hub import download
from infermux_conformance.voice import write_voice
from infermux_llamacpp.writing import write_gguf

COMMIT, OLD_COMMIT = "a" * 40, "b" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path, files = self.path.partition("?")[0], self.server.files
        commit = OLD_COMMIT if "/v1" in path or OLD_COMMIT in path else COMMIT
        if "owner/gated/resolve" in path:
            return self.answer(403, b"", {"X-Error-Code": "GatedRepo"})
        if "owner/absent" in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if path.startswith("/api/models/"):
            info = {"id": "owner/model", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.answer(200, json.dumps(info).encode(), {})
        name = path.split("/", 5)[5]
        self.server.downloads.add(name)
        etag = hashlib.sha256(files[name]).hexdigest()
        return self.answer(200, files[name], {"ETag": f'"{etag}"', "X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(checkpoint, cli, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {path.name: path.read_bytes() for path in checkpoint.iterdir()}
        server.requests, server.downloads = [], set()
        home = {
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_CACHE": tmp_path / "hf/hub",
            "HF_TOKEN": "",
            "NO_PROXY": "*",
        }
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_OFFLINE": "0"}

        def command(*arguments, env=None, **options):
            cache = {"INFERMUX_CACHE_DIR": tmp_path / "cache"}
            return cli(*arguments, env=home | endpoint | cache | (env or {}), **options)

        def run(*flags, model="owner/model", **options):
            return command(
                "run", "--raw", "[other end]", *(["-m", model] if model else []), *flags, **options
            )

        server.command, server.run = command, run
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_download_shows_progress_and_then_needs_no_network(hub):
    hub.files |= {"onnx/model.onnx": b"unwanted", "README.md": b"unwanted"}
    done = hub.run()
    assert (done.stdout, "download model.safetensors" in done.stderr) == ("bye\n", True)
    assert not hub.downloads & {"onnx/model.onnx", "README.md"}
    assert all("owner/model" in path for path in hub.requests)
    hub.requests.clear()
    assert hub.run("-b", "reference", model="HF://owner/model").stdout == "bye\n"
    assert hub.requests == []


def test_a_revision_is_fetched_once(hub, tmp_path):
    hub.run("--revision", "v1")
    assert [path.name for path in tmp_path.glob("hf/hub/*/snapshots/*")] == [OLD_COMMIT]
    hub.requests.clear()
    hub.run("--revision", "v1")
    assert hub.requests == []


def test_several_models_are_refused_and_a_variant_is_downloaded_alone(hub, cli, checkpoint, tmp_path):
    cli("convert", "-m", checkpoint, "--weights", "int4", "--output", "onnx")
    parts = list((tmp_path / "onnx").iterdir())
    hub.files = {
        f"{device}/int4/{path.name}": path.read_bytes() for path in parts for device in ("cpu", "gpu")
    }
    assert "cpu/int4, gpu/int4" in hub.run(fails=True).stderr
    assert not hub.downloads
    assert hub.run("--variant", "cpu/int4").stdout == "bye\n"
    assert hub.downloads == {f"cpu/int4/{path.name}" for path in parts}
    assert "cpu/int4, gpu/int4" in hub.run(fails=True).stderr
    assert "gpu/int4/model.onnx" in hub.run("--variant", "npu", fails=True).stderr


def test_nothing_is_downloaded_for_targets_that_cannot_run(hub, tmp_path):
    targets = [("npu", "owner/for-npu"), ("cuda", "owner/for-cuda"), ("cpu", "owner/model")]
    config = "".join(f"[[targets]]\ndevice = '{device}'\nmodel = '{model}'\n" for device, model in targets)
    (tmp_path / "infermux.toml").write_text(config)
    assert json.loads(hub.run("--json", model=None).stdout)["device"] == "cpu"
    assert all("owner/model" in path for path in hub.requests)


def test_an_unknown_architecture_is_refused_before_its_weights_are_downloaded(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert "optimum-cli export openvino -m owner/model" in hub.run("-b", "openvino", fails=True).stderr
    assert "model.safetensors" not in hub.downloads


def test_models_out_of_reach(hub):
    assert "Accept its terms" in hub.run(model="owner/gated", fails=True).stderr
    assert "Check the name" in hub.run(model="owner/absent", fails=True).stderr
    assert "not cached" in hub.run(env={"HF_HUB_OFFLINE": "1"}, fails=True).stderr


def test_pull_list_and_rm(hub, tmp_path):
    def listed():
        return json.loads(hub.command("list", "--json").stdout)["models"]

    assert listed() == []
    backend = hub.command("pull", "owner/model").stdout.partition("ready for ")[2].split()[0]
    hub.requests.clear()
    done = hub.run(env={"HF_HUB_OFFLINE": "1"})
    assert (done.stdout, done.stderr, hub.requests) == ("bye\n", "", [])
    (model,) = listed()
    assert (model["model"], model["kind"]) == ("owner/model", "chat")
    assert model["download_bytes"] == sum(len(hub.files[name]) for name in hub.downloads)
    assert model["converted_bytes"] > 0 and model["backends"] == [backend]
    assert "Did you mean 'owner/model'" in hub.command("rm", "owner/modle", fails=True).stderr
    assert "name owner/model." in hub.command("rm", "owner/model:Q4_0", fails=True).stderr
    hub.command("rm", "owner/model")
    assert listed() == [model | {"backends": [], "converted_bytes": 0, "bytes": model["download_bytes"]}]
    hub.command("rm", "owner/model", "--downloads")
    assert listed() == [] == list(tmp_path.glob("hf/hub/models*"))


def test_progress_never_goes_back(monkeypatch):
    def download_as_xet_does(*_, tqdm_class, **__):
        written, received = tqdm_class(total=100), tqdm_class(total=100)
        received.update(60)
        written.update(20)
        received.total = 150
        received.update(55)
        written.update(80)
        return "commit/weights"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_as_xet_does)
    seen = []
    download("owner/model", "weights", None, lambda _, *counts: seen.append(counts))
    assert seen == [(60, 100), (60, 100), (100, 100), (100, 100)]


@pytest.mark.parametrize(
    ("name", "advice"),
    [("pytorch_model.bin", "save_pretrained"), ("consolidated.safetensors", "transformers' layout")],
)
def test_weights_in_another_form_are_named_and_not_downloaded(hub, name, advice):
    hub.files[name] = hub.files.pop("model.safetensors")
    message = hub.run(fails=True).stderr
    assert name in message and advice in message and not hub.downloads


def test_openvino_reads_external_weights_through_the_hubs_links(hub, tmp_path):
    voice = write_voice(tmp_path / "voice")
    graph = onnx.load(voice)
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones(300, np.float32), "outside"))
    onnx.save(graph, voice, save_as_external_data=True, location=f"{voice.name}_data")
    hub.files = {path.name: path.read_bytes() for path in voice.parent.iterdir()}
    assert f"{voice.name}_data" in hub.files
    for model, output in ((voice, "local.wav"), ("owner/model", "hub.wav")):
        hub.command("speak", "ab", "-m", model, "-b", "openvino", "--variation", "0", "-o", output)
    assert (tmp_path / "hub.wav").read_bytes() == (tmp_path / "local.wav").read_bytes()
    assert "ready for onnxruntime" in hub.command("pull", "owner/model").stdout
    models = json.loads(hub.command("list", "--json").stdout)["models"]
    assert [(m["kind"], m["backends"]) for m in models] == [("speaker", ["onnxruntime", "openvino"])]


def test_a_tag_downloads_only_that_gguf_file(hub, checkpoint, tmp_path):
    write_gguf(checkpoint, tmp_path / "tiny-Q8_0.gguf", "Q8_0", tensors_a_part=12)
    parts = {f"Q8_0/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    unwanted = ("tiny-Q4_0.gguf", "tiny-Q4_K_M.gguf", "mmproj-Q8_0.gguf", "config.json")
    hub.files = parts | dict.fromkeys(unwanted, b"unwanted")
    assert hub.run("-b", "reference", model="owner/model:q8_0").stdout == "bye\n"
    assert (hub.downloads, len(parts)) == (parts.keys(), 2)
    hub.requests.clear()
    assert hub.run("-b", "reference", model="owner/model:q8_0").stdout == "bye\n"
    assert hub.requests == []
    listed = hub.run(fails=True).stderr
    assert "Q8_0, tiny-Q4_0.gguf, tiny-Q4_K_M.gguf" in listed
