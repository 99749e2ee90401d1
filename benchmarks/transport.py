"""Each patch in `maculink.network.pynetdicom_patches` against stock pynetdicom.

Run with `python -m benchmarks.transport`. The peers are DCMTK processes, so the CPU time is
pynetdicom's alone. Stock pynetdicom is given the same maximum PDU length.
"""

import os
import socket
import statistics
import struct
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

import numpy as np
from pydicom import Dataset, uid
from pynetdicom import AE, build_context, evt
from pynetdicom.association import Association
from pynetdicom.dul import DULServiceProvider
from pynetdicom.transport import AssociationSocket

from maculink.demo import datasets
from maculink.intake.store_scp import StoreScpProvider
from maculink.network import pynetdicom_patches as patches
from maculink.network.associations import LocalEntity, RemoteEntity, open_association
from tests.support.external_tools import find_free_port, find_program, is_listening, wait_until

_OPT = uid.OphthalmicTomographyImageStorage
_CONTEXTS = [build_context(_OPT, uid.ExplicitVRLittleEndian)]
_BSCAN_COUNT, _VOLUME_COUNT, _ROUND_COUNT = 25, 2, 3
_IDLE_SECONDS = 1
_STOCK = "stock"


def _poll_transport(dul: Any) -> bool:
    dul._run_loop_delay = 0.001
    return DULServiceProvider._is_transport_event(dul)


@contextmanager
def _restore_polling() -> Iterator[None]:
    with (
        patch.object(patches._BlockingDulProvider, "_is_transport_event", _poll_transport),
        patch.object(patches, "_TIMER_CHECK_SECONDS", 0.001),
    ):
        yield


def _receive_in_small_reads(connected_socket: Any, byte_count: int) -> bytearray:
    data = AssociationSocket.recv(connected_socket, byte_count)
    patches._send_quick_ack(connected_socket.socket)
    return data


_VARIANTS: dict[str, Callable[[], AbstractContextManager[object]]] = {
    _STOCK: nullcontext,
    "all patches": nullcontext,
    "without blocking waits": _restore_polling,
    "without large reads": lambda: patch.object(
        patches.ConnectedSocket, "recv", _receive_in_small_reads
    ),
    "without TCP_NODELAY": lambda: patch.object(socket, "TCP_NODELAY", socket.TCP_QUICKACK),
    "without TCP_QUICKACK": lambda: patch.object(patches, "_send_quick_ack", lambda _: None),
}
"""`_AlwaysPausedAssociation` has no variant: without it, the blocking waits deadlock."""


class _DiscardingWriter(Mock):
    rejection = None

    def write(self, data: bytes) -> None:
        pass


@contextmanager
def _run_scp(is_stock: bool, timeout_seconds: float = 30) -> Iterator[int]:
    """Yield the port of a store SCP that discards what it receives."""

    def on_connection_open(event: evt.Event) -> None:
        association, writer = event.assoc, _DiscardingWriter()
        connection = association.dul.socket.socket
        connection.settimeout(timeout_seconds)
        patches.patch_association(association, StoreScpProvider(association, lambda _: writer))
        association.set_socket(patches.ConnectedSocket(association, connection))

    entity = LocalEntity("SCP", timeout_seconds)
    entity.add_supported_context(_OPT)
    handler = (
        (evt.EVT_C_STORE, lambda _: 0) if is_stock else (evt.EVT_CONN_OPEN, on_connection_open)
    )
    server = entity.start_server(("127.0.0.1", 0), block=False, evt_handlers=[handler])
    try:
        yield server.server_address[1]
    finally:
        threading.Thread(target=server.shutdown, daemon=True).start()


@contextmanager
def _associate(is_stock: bool, port: int) -> Iterator[Association]:
    if not is_stock:
        remote = RemoteEntity("127.0.0.1", port, "SCP")
        with open_association("SCU", remote, _CONTEXTS) as association:
            yield association
        return
    association = AE("SCU").associate("127.0.0.1", port, _CONTEXTS, max_pdu=patches.MAX_PDU_BYTES)
    yield association
    association.release()


def _measure_ms(work: Callable[[], object], count: int) -> tuple[float, float]:
    """Return the CPU time and the elapsed time per item."""
    cpu_start, start = time.process_time(), time.perf_counter()
    work()
    return (
        (time.process_time() - cpu_start) * 1000 / count,
        (time.perf_counter() - start) * 1000 / count,
    )


def _measure_variant(
    is_stock: bool, scp_port: int, inputs: dict[str, tuple[Dataset, Path, int]]
) -> dict[str, tuple[float, float]]:
    results = {}
    with _associate(is_stock, scp_port) as association:
        results["idle second"] = _measure_ms(lambda: time.sleep(_IDLE_SECONDS), _IDLE_SECONDS)
        for name, (dataset, _, count) in inputs.items():

            def send_datasets(dataset: Dataset = dataset, count: int = count) -> None:
                assert all(association.send_c_store(dataset).Status == 0 for _ in range(count))

            results[f"send {name}"] = _measure_ms(send_datasets, count)
    with _run_scp(is_stock) as port:
        for name, (_, file, count) in inputs.items():
            command = [find_program("storescu"), "-R", "127.0.0.1", str(port), *[str(file)] * count]

            def run_storescu(command: list[str] = command) -> None:
                subprocess.run(command, check=True, env=os.environ | {"TCP_NODELAY": "0"})

            results[f"receive {name}"] = _measure_ms(run_storescu, count)
    return results


def _is_dropped(is_stock: bool, data: bytes) -> bool:
    """Return whether an SCP with a timeout of 0.5 s disconnects within 3 s of receiving `data`."""
    with _run_scp(is_stock, 0.5) as port, socket.create_connection(("127.0.0.1", port), 3) as peer:
        with suppress(TimeoutError):
            with suppress(ConnectionError):
                peer.sendall(data)
                while peer.recv(4096):
                    pass
            return True
        return False


def _is_oversized_pdu_buffered(is_stock: bool) -> bool:
    with _run_scp(is_stock) as port, socket.create_connection(("127.0.0.1", port), 30) as peer:
        with suppress(ConnectionError):
            peer.sendall(struct.pack(">BxL", 1, 2**31) + bytes(64 << 20))
            return True
        return False


def main() -> None:
    samples: dict[str, list[dict[str, tuple[float, float]]]] = {name: [] for name in _VARIANTS}
    port = find_free_port()
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        inputs = {}
        for name, shape, count in (
            ("header", (1, 16, 16), _BSCAN_COUNT),
            ("B-scan", (1, 496, 512), _BSCAN_COUNT),
            ("volume", (49, 496, 512), _VOLUME_COUNT),
        ):
            pixels = np.zeros(shape, np.uint8)
            dataset = datasets.build_spectralis_opt(pixels, datasets.create_study())
            inputs[name] = dataset, datasets.save_dataset(dataset, directory / name), count
        command = [find_program("storescp"), "--ignore", "-pdu", "131072", str(port)]
        storescp = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        stack.callback(storescp.kill)
        wait_until(lambda: is_listening(port))
        for _ in range(_ROUND_COUNT):
            for name, apply_variant in _VARIANTS.items():
                with apply_variant():
                    samples[name].append(_measure_variant(name == _STOCK, port, inputs))
    workloads = list(samples[_STOCK][0])
    print("Median CPU ms / elapsed ms, per instance")
    print(f"{'':28}" + "".join(f"{workload:>18}" for workload in workloads))
    for name, rounds in samples.items():
        cells = [
            "/".join(f"{statistics.median(r[workload][i] for r in rounds):.1f}" for i in (0, 1))
            for workload in workloads
        ]
        print(f"{name:28}" + "".join(f"{cell:>18}" for cell in cells))
    for name, is_stock in ((_STOCK, True), ("all patches", False)):
        is_dropped = _is_dropped(is_stock, b"\1\0\0\0\1\0half")
        print(f"{name}: drops a peer that stalls inside a PDU: {is_dropped}")
        print(f"{name}: buffers 64 MiB of a 2 GiB PDU: {_is_oversized_pdu_buffered(is_stock)}")


if __name__ == "__main__":
    main()
