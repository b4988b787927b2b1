"""The tilings that `tune.py` tries: those that cover a row with a plausible load on each thread."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from triton import cdiv

from triton_layernorm.tuning import VECTOR_BYTES, WARP, Tiling

THREADS = (8, 16, 32, 64, 128, 256, 512, 1024)  # along a row
MOST_CHUNKS = 10  # each is unrolled, so more take long to build


def _alignments(width: int) -> tuple[int, ...]:
    return (2, 4, 8) if width % 4 else (1,)


def _held(width: int, element_bytes: int, most_per_thread: int) -> Iterator[Tiling]:
    for align, threads, rows_per_thread in product(_alignments(width), THREADS, (1, 2)):
        block = threads * (align if align > 1 else VECTOR_BYTES // element_bytes)
        chunks = cdiv(width + align - 1, block)
        load = rows_per_thread * chunks * block // threads
        if block < 2 * width and chunks <= MOST_CHUNKS and load <= most_per_thread:
            for warps in {max(least, threads // WARP) for least in ((1, 4) if threads <= WARP else (1,))}:
                yield Tiling(rows_per_thread * warps * WARP // threads, block, chunks, warps, align)


def forward_tilings(width: int, element_bytes: int) -> Iterator[Tiling]:
    yield from _held(width, element_bytes, most_per_thread=64)
    if width >= 16384:
        align = VECTOR_BYTES // element_bytes if width % 4 else 1
        for warps, vectors in product((16, 32), (1, 2)):
            block = warps * WARP * vectors * VECTOR_BYTES // element_bytes
            chunks = cdiv(width, block)
            for held in {0, 1, chunks // 2, min(chunks, MOST_CHUNKS)}:
                yield Tiling(1, block, chunks, warps, align, run=512, held=held, packed=element_bytes == 2)


def _sliced(width: int) -> Iterator[Tiling]:
    for align, warps, columns in product(_alignments(width), (8, 16), (16, 24, 32)):
        block = warps * WARP * (max(align, 4) if align > 1 else 8)
        slices = cdiv(width + align - 1, warps * WARP * columns)
        if slices > 1:
            yield Tiling(1, block, cdiv(width + align - 1, block * slices), warps, align, slices=slices)


def backward_tilings(width: int, element_bytes: int) -> Iterator[Tiling]:
    """Without their stages and programs for each processor, which `tune.py` varies."""
    yield from _held(width, element_bytes, most_per_thread=48)
    if width > 8192:
        yield from _sliced(width)


def prefetching_tilings(current: Tiling) -> Iterator[Tiling]:
    """Backward's, with the tile that it has now."""
    for stages, further, late in product((1, 2, 3, 4), (0, 1), (False, True)):
        if ahead := stages - 1 + further:
            yield replace(current, stages=stages, ahead=ahead, late=late)
