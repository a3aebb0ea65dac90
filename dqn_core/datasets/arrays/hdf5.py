"""The datasets of an HDF5 file, as D4RL stores them. `observations/speed` is known as `observations.speed`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dqn_core.datasets.arrays.table import Array
from dqn_core.extras import import_extra


@contextmanager
def open_datasets(path: Path) -> Iterator[dict[str, Any]]:
    h5py = import_extra("h5py", "hdf5", path.name)
    datasets = {}

    def collect(name: str, node: Any) -> None:
        if isinstance(node, h5py.Dataset) and node.shape is not None:
            datasets[name.replace("/", ".")] = node

    with h5py.File(path, "r") as file:
        file.visititems(collect)
        yield datasets


@contextmanager
def open_hdf5(path: Path) -> Iterator[dict[str, Array]]:
    with open_datasets(path) as datasets:
        yield {name: Array(data.shape, data.dtype, data.__getitem__, _unit(data)) for name, data in datasets.items()}


def _unit(dataset: Any) -> str | None:
    unit = dataset.attrs.get("units", dataset.attrs.get("unit"))
    return unit.decode(errors="replace") if isinstance(unit, bytes) else unit if isinstance(unit, str) else None
