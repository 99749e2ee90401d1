"""Export of a trained network as a bundle."""

import copy
import io
import json
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
import torch
from safetensors.torch import save
from torch import nn

from maculink_models.runtime.bundle import (
    MANIFEST_FILE,
    WEIGHTS_FILE,
    Bundle,
    BundleError,
    get_graph_filename,
    write_manifest,
)
from maculink_models.runtime.weights import get_storable_weights
from maculink_models.training.config import TrainingJob
from maculink_models.types import Kind


@dataclass(frozen=True)
class Graph:
    """A module that takes images as floats from 0 to 255 and returns a tuple of tensors."""

    input_shape: tuple[int, int, int]
    """Channels, rows and columns of a typical image."""
    outputs: Sequence[str]
    any_width: bool = False


@dataclass(frozen=True)
class BundleSpec:
    """The manifest entries of a network. Every value must be JSON-serialisable."""

    kind: Kind
    architecture: Mapping[str, Any]
    graphs: Mapping[str, Graph]
    """Each is a child of the network, under that name."""
    trained_steps: int
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    thresholds: Mapping[str, Any] = field(default_factory=dict)
    checked_devices: Sequence[Mapping[str, str]] = ()
    """Each has a `manufacturer` and a `model`."""
    training: Mapping[str, Any] = field(default_factory=dict)
    """From `TrainingJob.build_training_record`."""
    summary: str = ""
    limits: Sequence[str] = ()


def write_bundle(output_directory: Path, network: nn.Module, spec: BundleSpec) -> Bundle:
    """Write `network` as a bundle. Raises `BundleError` if it is untrained or not finite."""
    if spec.trained_steps <= 0:
        raise BundleError(f"Not writing {output_directory}: its network was never trained.")
    weights = get_storable_weights(network)
    if not all(value.isfinite().all() for value in weights.values()):
        raise BundleError(
            f"Not writing {output_directory}: training diverged. Lower the learning rate."
        )
    rounded = copy.deepcopy(network).cpu().float().eval()
    rounded.load_state_dict(weights)
    graphs = {
        name: _export_graph(rounded.get_submodule(name), graph)
        for name, graph in spec.graphs.items()
    }
    detached = {name: _detach_weights(name, graph, set(weights)) for name, graph in graphs.items()}
    manifest = {"name": output_directory.resolve().name, **asdict(spec), "figures": {}}

    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output_directory, prefix=".") as staging_directory:
        staged = Path(staging_directory)
        (staged / WEIGHTS_FILE).write_bytes(save(weights, {"graphs": json.dumps(detached)}))
        for name, graph in graphs.items():
            (staged / get_graph_filename(name)).write_bytes(graph.SerializeToString())
        write_manifest(staged, manifest)
        for name in (WEIGHTS_FILE, *map(get_graph_filename, graphs), MANIFEST_FILE):
            shutil.move(staged / name, output_directory / name)
    return Bundle.open(output_directory)


def calibrate_and_export(
    network: nn.Module,
    spec: BundleSpec,
    job: TrainingJob,
    choose_thresholds: Callable[[Bundle], Mapping[str, Any]],
) -> Bundle:
    """Write the job's bundle, with the thresholds that `choose_thresholds` returns for a draft.

    The draft is a complete bundle with the thresholds of `spec`, so that calibration sees the
    rounded weights and the engine that will grade.
    """
    draft = write_bundle(job.checkpoint_directory / "draft", network, spec)
    calibrated_spec = replace(spec, thresholds=choose_thresholds(draft))
    return write_bundle(job.output_directory, network, calibrated_spec)


def _export_graph(network: nn.Module, graph: Graph) -> onnx.ModelProto:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter is deprecated, but twenty times faster, and keeps weights' names.
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network,
            (torch.zeros(1, *graph.input_shape),),
            buffer,  # type: ignore[arg-type]
            dynamo=False,
            do_constant_folding=False,
            opset_version=18,
            input_names=["images"],
            output_names=list(graph.outputs),
            dynamic_axes={"images": {3: "columns"}} if graph.any_width else None,
        )
    return onnx.load_from_string(buffer.getvalue())


def _detach_weights(name: str, graph: onnx.ModelProto, stored: set[str]) -> list[str]:
    """Drop the graph's copy of each stored weight; the CPU engine supplies them by name."""
    detached = []
    for tensor in graph.graph.initializer:
        if f"{name}.{tensor.name}" in stored and tensor.data_type == onnx.TensorProto.FLOAT:
            onnx.external_data_helper.set_external_data(tensor, location=WEIGHTS_FILE)
            tensor.ClearField("raw_data")
            detached.append(tensor.name)
    for node in graph.graph.node:
        node.ClearField("doc_string")
    return detached
