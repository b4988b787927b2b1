"""Which program loaded and stored each element in one launch. That shows races, and what was left out."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from triton.runtime.interpreter import interpreter_builder

from normlab.core.tracing import Place
from normlab.emulation.addresses import Memory
from normlab.emulation.arithmetic import numbers
from normlab.emulation.rewriting import users_place

MOST_ELEMENTS = 2**24  # of a storage that is followed
SEVERAL = -1


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@dataclass
class Cells:
    """One storage. A program counts from 1, and 0 stands for none."""

    name: str  # of the first argument that lies in it
    itemsize: int
    before: torch.Tensor  # its bytes as the launch began
    writer: np.ndarray
    reader: np.ndarray
    store: np.ndarray  # which of the ledger's stores wrote each element
    is_atomic: bool = False

    def of(self, tensor: torch.Tensor, values: np.ndarray) -> np.ndarray:
        """`values`, one for each element of the storage, as the tensor views them."""
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return torch.from_numpy(values).as_strided(*layout).numpy()


@dataclass
class Ledger:
    """With `is_isolated`, a program sees no other's stores, as if all had read before any wrote."""

    memory: Memory
    is_isolated: bool = False
    cells: dict[int, Cells] = field(default_factory=dict)  # by tag
    stores: list[Place] = field(default_factory=list)
    conflicts: dict[int, tuple[Place, Place | None]] = field(default_factory=dict)  # an access, and a store
    unwritten: dict[Place, str] = field(default_factory=dict)  # loads of poison, and their tensors
    stores_nan: bool = False  # after such a load
    has_signals: bool = False  # an integer atomic or a volatile load, by which programs may wait for others

    def follow(self, name: str, tensor: torch.Tensor) -> None:
        count, tag = tensor.untyped_storage().nbytes() // tensor.element_size(), self.memory.tag_of(tensor)
        if tag not in self.cells and 0 < count <= MOST_ELEMENTS:
            before = bytes_of(self.memory.contents[tag]).clone()
            self.cells[tag] = Cells(name, tensor.element_size(), before, *np.zeros((3, count), np.int32))

    def note(self, kind: str, pointers: np.ndarray, active: np.ndarray, values: Any) -> None:
        self.has_signals |= kind == "signal"
        (x, y, z), (_, rows, columns) = interpreter_builder.grid_idx, interpreter_builder.grid_dim
        program = 1 + (x * rows + y) * columns + z
        for tag, lanes, offsets in self.memory.by_storage(pointers[active]):
            if cells := self.cells.get(tag):
                at = offsets // cells.itemsize
                if kind == "load":
                    self._load(tag, at, program, np.flatnonzero(active)[lanes], values)
                else:
                    cells.is_atomic |= kind != "store"
                    self._store(tag, at, program, active, values)

    def _conflict(self, tag: int, at: np.ndarray, is_shared: np.ndarray) -> None:
        if tag not in self.conflicts and is_shared.any():
            store = self.cells[tag].store[at[is_shared][0]]
            self.conflicts[tag] = users_place(), self.stores[store - 1] if store else None

    def _load(self, tag: int, at: np.ndarray, program: int, lanes: np.ndarray, loaded: Any) -> None:
        cells = self.cells[tag]
        writer, reader = cells.writer[at], cells.reader[at]
        is_anothers = (writer != 0) & (writer != program)
        self._conflict(tag, at, is_anothers)
        cells.reader[at] = np.where((reader == 0) | (reader == program), program, SEVERAL)
        if loaded.data.itemsize != cells.itemsize:
            return
        bits = loaded.data.reshape(-1).view(f"i{cells.itemsize}")
        if self.is_isolated:
            bits[lanes[is_anothers]] = cells.before.numpy().view(bits.dtype)[at[is_anothers]]
        if (
            loaded.dtype.scalar.is_floating()
            and cells.itemsize > 1
            and (bits[lanes][writer == 0] == -1).any()
        ):
            self.unwritten.setdefault(users_place(), cells.name)

    def _store(self, tag: int, at: np.ndarray, program: int, active: np.ndarray, value: Any) -> None:
        cells, place = self.cells[tag], users_place()
        writer, reader = cells.writer[at], cells.reader[at]
        self._conflict(tag, at, ((writer != 0) & (writer != program)) | ((reader != 0) & (reader != program)))
        if place not in self.stores:
            self.stores.append(place)
        cells.writer[at], cells.store[at] = program, 1 + self.stores.index(place)
        if self.unwritten and value.dtype.scalar.is_floating():
            self.stores_nan |= bool(np.isnan(np.broadcast_to(numbers(value), active.shape)[active]).any())

    def suspected_races(self) -> list[int]:
        """The tags of storages that programs share with no atomic, in a launch that has no lock."""
        return [tag for tag in self.conflicts if not self.has_signals and not self.cells[tag].is_atomic]
