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
Conflict = tuple[Place, Place | None]  # an access, and a store by another program


def bytes_of(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_anothers(programs: np.ndarray, program: int) -> np.ndarray:
    return (programs != 0) & (programs != program)


def _joined(programs: np.ndarray, program: int) -> np.ndarray:
    return np.where(_is_anothers(programs, program), SEVERAL, program)


def _in_lanes(value: Any, active: np.ndarray) -> np.ndarray:
    return np.broadcast_to(numbers(value), active.shape)[active]


@dataclass
class Cells:
    """One storage. A program counts from 1, and 0 stands for none."""

    name: str  # of the first argument that lies in it
    itemsize: int
    before: torch.Tensor  # its bytes as the launch began
    writer: np.ndarray
    reader: np.ndarray
    store: np.ndarray  # which of the ledger's stores wrote each element
    plain_store: np.ndarray  # the same, without the atomics
    updater: np.ndarray  # by an atomic

    def of(self, tensor: torch.Tensor, values: np.ndarray) -> np.ndarray:
        """`values`, one for each element of the storage, as the tensor views them."""
        layout = tensor.shape, tensor.stride(), int(tensor.storage_offset())
        return torch.from_numpy(values).as_strided(*layout).numpy()

    def without_atomics(self, storage: torch.UntypedStorage) -> torch.Tensor:
        """The elements that no atomic has changed, as bytes. The others round differently in each order."""
        elements = bytes_of(storage)[: len(self.updater) * self.itemsize].view(-1, self.itemsize)
        return elements[torch.from_numpy(self.updater == 0)]


@dataclass
class Ledger:
    """With `is_isolated`, a program sees no other's stores, as if all had read before any wrote."""

    memory: Memory
    is_isolated: bool = False
    cells: dict[int, Cells] = field(default_factory=dict)  # by tag
    stores: list[Place] = field(default_factory=list)
    conflicts: dict[int, Conflict] = field(default_factory=dict)  # which may be harmless
    lost_updates: dict[int, Conflict] = field(default_factory=dict)  # a plain store and another's atomic
    unwritten: dict[Place, str] = field(default_factory=dict)  # loads of poison, and their tensors
    stores_nan: bool = False  # after such a load
    has_signals: bool = False  # a read by which a program may wait for others, such as of an atomic's result

    def follow(self, name: str, tensor: torch.Tensor) -> None:
        count, tag = tensor.untyped_storage().nbytes() // tensor.element_size(), self.memory.tag_of(tensor)
        if tag not in self.cells and 0 < count <= MOST_ELEMENTS:
            before = bytes_of(self.memory.contents[tag]).clone()
            self.cells[tag] = Cells(name, tensor.element_size(), before, *np.zeros((5, count), np.int32))

    def note(self, kind: str, pointers: np.ndarray, active: np.ndarray, values: Any) -> None:
        self.has_signals |= kind == "signal"
        (x, y, z), (_, rows, columns) = interpreter_builder.grid_idx, interpreter_builder.grid_dim
        program = 1 + (x * rows + y) * columns + z
        for tag, lanes, offsets in self.memory.by_storage(pointers[active]):
            if cells := self.cells.get(tag):
                at = offsets // cells.itemsize
                if kind == "load":
                    self._load(tag, at, program, np.flatnonzero(active)[lanes], values)
                    continue
                if kind == "store":
                    self._store(tag, at, program)
                else:  # many kernels add 0 where they could mask, which is right in any order
                    self._update(tag, at[_in_lanes(values, active)[lanes] != 0], program)
                cells.writer[at], cells.store[at] = program, self._this_store()
                if self.unwritten and values.dtype.scalar.is_floating():
                    self.stores_nan |= bool(np.isnan(_in_lanes(values, active)).any())

    def _this_store(self) -> int:
        if (place := users_place()) not in self.stores:
            self.stores.append(place)
        return 1 + self.stores.index(place)

    def _first_store(self, stores: np.ndarray) -> Place | None:
        return self.stores[stores[0] - 1] if stores[0] else None

    def _conflict(self, tag: int, shared: np.ndarray) -> None:
        if tag not in self.conflicts and shared.size:
            self.conflicts[tag] = users_place(), self._first_store(self.cells[tag].store[shared])

    def _load(self, tag: int, at: np.ndarray, program: int, lanes: np.ndarray, loaded: Any) -> None:
        cells = self.cells[tag]
        writer = cells.writer[at]
        is_anothers = _is_anothers(writer, program) | (cells.updater[at] == SEVERAL)
        self._conflict(tag, at[is_anothers])
        cells.reader[at] = _joined(cells.reader[at], program)
        if not loaded.dtype.scalar.is_floating():  # it may be a flag or a count of finished programs
            self.has_signals |= bool(_is_anothers(cells.updater[at], program).any())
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

    def _store(self, tag: int, at: np.ndarray, program: int) -> None:
        cells = self.cells[tag]
        is_shared = _is_anothers(cells.writer[at], program) | _is_anothers(cells.reader[at], program)
        self._conflict(tag, at[is_shared])
        if (lost := at[_is_anothers(cells.updater[at], program)]).size:
            self.lost_updates.setdefault(tag, (users_place(), self._first_store(cells.store[lost])))
        cells.plain_store[at] = self._this_store()

    def _update(self, tag: int, at: np.ndarray, program: int) -> None:
        cells = self.cells[tag]
        self._conflict(tag, at[_is_anothers(cells.reader[at], program)])
        if store := cells.plain_store[at[_is_anothers(cells.writer[at], program)]].max(initial=0):
            self.lost_updates.setdefault(tag, (self.stores[store - 1], users_place()))
        cells.updater[at] = _joined(cells.updater[at], program)
