"""Runs the ONNX and OpenVINO files that sentence-transformers and optimum export."""

import numpy as np

from infermux.contract.backend import LoadRequest
from infermux.contract.encoder import Encoder, TextBatch
from infermux.contract.errors import ModelError
from infermux.contract.protocols import Floats

_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


class ExportedEncoder(Encoder):
    """The file of a classifier gives one row for each text, which then stands for each of its tokens."""

    weights = "exported"
    pads = True

    def __init__(self, request: LoadRequest, *, classifies: bool) -> None:
        model = request.model
        self._graph = graph = request.load_graph(model.path)
        self._filler = model.read_json("config.json").get("pad_token_id") or 0
        rank = 2 if classifies else 3
        outputs = [name for name, port in graph.outputs.items() if len(port.shape) == rank]
        if not outputs or not {"input_ids", "attention_mask"} <= graph.inputs.keys() <= _INPUTS:
            graph.close()
            task = "text-classification" if classifies else "feature-extraction"
            raise ModelError(
                f"{model.path} takes {', '.join(list(graph.inputs)[:6])} and gives "
                f"{', '.join(list(graph.outputs)[:3])}, so it is no export for the task {task}. "
                "Export the model for that task, or load its checkpoint."
            )
        self._output = outputs[0]

    def encode(self, batch: TextBatch) -> Floats:
        mask = batch.mask
        offered = {
            "input_ids": batch.padded(batch.tokens, self._filler),
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": batch.padded(batch.types),
            "position_ids": batch.padded(batch.positions),
        }
        result = self._graph.run({name: offered[name] for name in self._graph.inputs})[self._output]
        rows = result[mask] if result.ndim == 3 else np.repeat(result, batch.lengths, axis=0)
        return rows.astype(np.float32, copy=False)

    def close(self) -> None:
        self._graph.close()
