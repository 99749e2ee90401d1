"""Inference on the CPU with ONNX Runtime, in float32."""

import json
import os

# ONNX Runtime reads this once, on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from safetensors import safe_open

from maculink_models.arrays import Outputs, Pixels
from maculink_models.runtime.bundle import WEIGHTS_FILE, Bundle, get_graph_filename

onnxruntime.disable_telemetry_events()


class OnnxEngine:
    """Runs one graph of a bundle on `threads` CPU cores."""

    def __init__(self, bundle: Bundle, graph: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # Spinning threads would take the cores from decoding and from other workers.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # The graph names its weights but does not hold them, so that a bundle stores them once.
        with safe_open(bundle.path / WEIGHTS_FILE, "numpy") as stored:
            self._weights = {
                name: onnxruntime.OrtValue.ortvalue_from_numpy(
                    stored.get_tensor(f"{graph}.{name}").astype(np.float32)
                )
                for name in json.loads(stored.metadata()["graphs"])[graph]
            }
        options.add_external_initializers(list(self._weights), list(self._weights.values()))
        self._session = onnxruntime.InferenceSession(
            bundle.path / get_graph_filename(graph), options, providers=["CPUExecutionProvider"]
        )
        self._output_names: list[str] = bundle.manifest["graphs"][graph]["outputs"]

    def run(self, images: Pixels) -> Outputs:
        """Return the named outputs for (images, channels, rows, columns). Thread-safe."""
        # One image at a time stays in the cache, which is faster than a batch and bounds memory.
        image_outputs = [
            self._session.run(self._output_names, {"images": image[None].astype(np.float32)})
            for image in images
        ]
        return dict(
            zip(
                self._output_names,
                map(np.concatenate, zip(*image_outputs, strict=True)),
                strict=True,
            )
        )
