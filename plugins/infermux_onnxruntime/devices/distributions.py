"""ONNX Runtime's builds all install into one folder, so the last one silently replaces the others."""

import importlib.metadata

_BUILDS = (
    "onnxruntime",
    "onnxruntime-gpu",
    "onnxruntime-directml",
    "onnxruntime-migraphx",
    "onnxruntime-openvino",
    "onnxruntime-webgpu",
)


def describe_clash() -> str:
    """Empty unless several builds are installed."""
    builds = _installed()
    if len(builds) < 2:
        return ""
    return (
        f"{' and '.join(builds)} are installed together and overwrite each other's files, which can switch "
        f"off a GPU. Keep one: {reinstall(builds[-1])}"
    )


def reinstall(requirement: str) -> str:
    """The commands that leave `requirement` as the only build."""
    return f'pip uninstall -y {" ".join(_installed())} && pip install "{requirement}"'


def _installed() -> list[str]:
    return [name for name in _BUILDS if any(importlib.metadata.distributions(name=name))]
