"""Keeps an interpreted kernel within the storages that it was given.

A pointer carries the number of its storage in its top bits, which no real address uses. Arithmetic,
broadcasts and tl.where keep those bits, so each lane is held to the storage that it was derived from,
even where it lands in a neighbour.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_builder

from normlab.core.errors import CannotEmulate
from normlab.core.tracing import Event, What
from normlab.emulation import rewriting
from normlab.hooks.patching import Patch

_TAG_SHIFT = 52
_FIRST_TAG = 0x5A5  # far from 0, which marks a pointer of unknown origin
_ADDRESS_BITS = np.uint64(2**_TAG_SHIFT - 1)
_HALF_A_TAG = np.uint64(2 ** (_TAG_SHIFT - 1))  # rounding to the nearest tag allows for negative offsets
_NEAR = 2**30  # bytes; a 32-bit index that wraps lands farther away than this


def _tags(pointers: np.ndarray) -> np.ndarray:
    return (pointers + _HALF_A_TAG) >> np.uint64(_TAG_SHIFT)


class Memory:
    """The storages of one launch. A stray store, or a far load, is an illegal access; a near load reads NaN.

    With `report`, strays are passed to it and masked off. With `on_copies`, the storages are left untouched.
    """

    def __init__(self, kernel: str, report: Callable[[Event], None] | None = None, on_copies: bool = False):
        self.has_strayed = False
        self.has_unknown_pointers = False
        self._kernel = kernel
        self._report = report
        self._on_copies = on_copies
        self._tag_of: dict[tuple[int, int], int] = {}
        self._spans: dict[int, tuple[int, int]] = {}
        # It is told of each access, with the addresses, the lanes that are active and the values.
        self.observer: Callable[[str, np.ndarray, np.ndarray, Any], None] | None = None
        self.contents: dict[int, torch.UntypedStorage] = {}  # by tag: the storages that the kernel works on
        self._copies: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []

    def pointer_to(self, tensor: torch.Tensor) -> int:
        storage = tensor.untyped_storage()
        identity = storage.data_ptr(), storage.nbytes()
        if identity not in self._tag_of:
            if self._on_copies:
                copy = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
                self._copies.append((storage, copy))
                storage = copy
            tag = self._tag_of[identity] = _FIRST_TAG + len(self._spans)
            start = (tag << _TAG_SHIFT) + storage.data_ptr()
            self._spans[tag], self.contents[tag] = (start, start + storage.nbytes()), storage
        start, _ = self._spans[self._tag_of[identity]]
        return start + int(tensor.storage_offset()) * tensor.element_size()

    def tag_of(self, tensor: torch.Tensor) -> int:
        return self.pointer_to(tensor) >> _TAG_SHIFT

    def by_storage(self, addresses: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """Each storage's tag, which of the addresses lie in it, and how many bytes from its start."""
        tags = addresses >> np.uint64(_TAG_SHIFT)
        for tag in {int(tags.min()), int(tags.max())} & self._spans.keys() if tags.size else ():
            lanes = tags == tag
            yield tag, lanes, (addresses[lanes] - np.uint64(self._spans[tag][0])).astype(np.int64)

    def in_originals(self, pointers: np.ndarray) -> np.ndarray:
        """As addresses in the storages that the launch was given, which later launches share."""
        addresses = pointers.copy()
        for (start, _), tag in self._tag_of.items():
            lanes = _tags(pointers) == tag
            addresses[lanes] = pointers[lanes] - np.uint64(self._spans[tag][0]) + np.uint64(start)
        return addresses

    def copy_back(self) -> None:
        for storage, copy in self._copies:
            storage.copy_(copy)

    def _strays(self, pointers: Any, active: np.ndarray, access: str) -> np.ndarray | None:
        """The active lanes that leave their storage, or None."""
        addresses = pointers.data[active]
        if not addresses.size:
            return None
        size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        low, high = int(addresses.min()), int(addresses.max())
        start, end = self._spans.get(low >> _TAG_SHIFT, (0, 0))
        if start <= low and high + size <= end:
            return None
        distances = np.zeros(active.shape)
        distances[active] = self._distances(addresses, size)
        if not distances.any():
            return None
        self._found(access, is_illegal=access == "store" or bool(distances.max() > _NEAR))
        return distances > 0

    def _distances(self, addresses: np.ndarray, size: int) -> np.ndarray:
        """How many bytes outside its storage each address lies."""
        tags = _tags(addresses)
        distances = np.full(addresses.shape, np.inf)
        for tag, (start, end) in self._spans.items():
            offsets = (addresses[tags == tag] - np.uint64(start)).view(np.int64)
            distances[tags == tag] = np.maximum(np.maximum(-offsets, offsets + size - (end - start)), 0)
        if (tags == 0).any():  # made from an integer, as those of a pointer table are
            if self._on_copies:
                raise CannotEmulate("It follows pointers that it makes from integers.")
            self.has_unknown_pointers = True
            distances[tags == 0] = 0
        return distances

    def _found(self, access: str, is_illegal: bool) -> None:
        self.has_strayed = True
        if self._report is None and not is_illegal:
            return
        place = rewriting.users_place()
        if self._report is None:
            raise MemoryError(
                f"illegal memory access: {self._kernel} {access}s outside its tensor in `{place.code}`"
            )
        self._report(Event(What.STRAY, place, self._kernel, (("access", access),)))

    def _tell(self, kind: str, pointers: Any, allowed: Any, values: Any) -> None:
        if self.observer:
            self.observer(kind, pointers.data, allowed.data, values)

    def _admit(self, pointers: Any, mask: Any, access: str) -> tuple[Any, Any, np.ndarray | None]:
        """Real addresses, the mask without the strays, and the strays."""
        active = np.asarray(mask.data, dtype=bool)  # a descriptor's mask is a bare array
        strays = self._strays(pointers, active, access)
        allowed = active if strays is None else active & ~strays
        real = TensorHandle(pointers.data & _ADDRESS_BITS, pointers.dtype)
        return real, TensorHandle(allowed, tl.int1), strays

    def patches(self) -> list[Patch]:
        """Every access of the interpreter, block pointers and descriptors too, ends in one of these."""
        builder = interpreter_builder
        unguarded = type(builder)

        def load(pointers: Any, mask: Any, *rest: Any, **options: Any) -> Any:
            real, allowed, strays = self._admit(pointers, mask, "load")
            loaded = unguarded.create_masked_load(builder, real, allowed, *rest, **options)
            if strays is not None and self._report is None:
                loaded.data.view(f"i{loaded.data.itemsize}")[strays] = -1  # NaN in every float type
            is_volatile = options.get("is_volatile") or rest[3:4] == (True,)
            self._tell("signal" if is_volatile else "load", pointers, allowed, loaded)
            return loaded

        def store(pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
            real, allowed, _ = self._admit(pointers, mask, "store")
            self._tell("store", pointers, allowed, value)
            return unguarded.create_masked_store(builder, real, value.clone(), allowed, *rest)

        def update(operation: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
            real, allowed, _ = self._admit(pointers, mask, "store")
            self._tell("atomic" if rewriting.is_result_unread() else "signal", pointers, allowed, value)
            dense = real.clone(), value.clone(), allowed.clone()
            return unguarded.create_atomic_rmw(builder, operation, *dense, *rest)

        def compare_and_swap(pointers: Any, expected: Any, value: Any, *rest: Any) -> Any:
            every = TensorHandle(np.ones(pointers.data.shape, dtype=bool), tl.int1)
            real, allowed, strays = self._admit(pointers, every, "store")
            self._tell("signal", pointers, allowed, value)
            spare = expected.data.copy()  # there is no mask, so strays act on this, and succeed
            if strays is not None:
                real.data[strays] = spare.ctypes.data + spare.itemsize * np.flatnonzero(strays)
            return unguarded.create_atomic_cas(builder, real.clone(), expected.clone(), value.clone(), *rest)

        def to_integer(pointers: Any, target: Any) -> Any:
            real = pointers.data - (_tags(pointers.data) << np.uint64(_TAG_SHIFT))
            return unguarded.create_ptr_to_int(builder, TensorHandle(real, pointers.dtype), target)

        return [
            (builder, "create_masked_load", load),
            (builder, "create_masked_store", store),
            (builder, "create_atomic_rmw", update),
            (builder, "create_atomic_cas", compare_and_swap),
            (builder, "create_ptr_to_int", to_integer),
        ]
