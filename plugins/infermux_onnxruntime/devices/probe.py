"""Finds out whether a provider's attention over a long step agrees with the CPU's.

From 32 tokens on, WebGPU takes a shader that relies on variables being zeroed at each turn of a loop. On
Mesa's software driver they are not, and the results are wrong without any error. Others may share that.
"""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from infermux_onnxruntime.devices.provider import CPU
from infermux_onnxruntime.runtime import ort

#: The longest step that avoids that shader.
SHORT_STEP_TOKENS = 31
_TOKENS, _HEAD_SIZE = 64, 64


def long_steps_are_right(open_session: Callable[[bytes], ort.InferenceSession]) -> bool:
    shape = (1, _TOKENS, _HEAD_SIZE)
    values = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    feeds = dict(zip(("query", "key", "value"), values, strict=True))
    feeds |= {"last": np.array([_TOKENS - 1], np.int32), "total": np.array(_TOKENS, np.int32)}
    outputs = ["mixed", "keys", "values"]
    attention = helper.make_node(
        "GroupQueryAttention",
        ["query", "key", "value", "", "", "last", "total"],
        outputs,
        domain="com.microsoft",
        num_heads=1,
        kv_num_heads=1,
    )
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feeds.items()
    ]
    results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([attention], "probe", inputs, results)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    actual = open_session(model).run(["mixed"], feeds)
    expected = ort.InferenceSession(model, providers=[CPU]).run(["mixed"], feeds)
    return bool(np.allclose(actual, expected, atol=0.01))
