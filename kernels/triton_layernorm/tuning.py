"""Launch settings, chosen by rule from the width, the element size and the device, never the row count.

The thresholds come from sweeps on an H100. Sizes are counted in vectors: the 16 bytes that a thread can move
with one instruction.
"""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

VECTOR_BYTES = 16
WARP = 32


@dataclass(frozen=True)
class Hardware:
    processors: int
    shared_bytes: int  # the most that one program may use
    nvidia: bool = False
    interpreted: bool = False


INTERPRETER = Hardware(processors=4, shared_bytes=2**30, interpreted=True)


@dataclass(frozen=True)
class Tiling:
    """A program of `warps` warps works on `rows` rows at a time, in `chunks` chunks of `block` columns."""

    rows: int
    block: int
    chunks: int
    warps: int
    align: int = 1  # see tile_kernels
    run: int = 0  # set only for the streamed forward kernel
    hold_first: bool = False
    slices: int = 1  # programs that share a row in backward
    stages: int = 1  # backward loads `stages - 1` tiles ahead
    programs_per_processor: float = 1


# Two programs must fit in a processor's registers, so that one can load while the other stores.
WIDEST_HELD_FORWARD = 20480
# Backward keeps five values for each column, and a processor has 65536 registers.
WIDEST_HELD_BACKWARD = 12288


def forward_tiling(width: int, element_bytes: int, hardware: Hardware) -> Tiling:
    per_vector = VECTOR_BYTES // element_bytes
    align = _alignment(width, element_bytes)
    span = width + align - 1
    if span > WIDEST_HELD_FORWARD:
        return _streamed_tiling(width, per_vector)

    vectors = cdiv(span, per_vector)
    padded = next_power_of_2(vectors)
    if padded <= WARP:
        # Several rows share a warp, so no sum crosses warps, and each thread still loads two vectors or more.
        threads = padded if 4 * vectors > 3 * padded else padded // 4
        rows, warps = (2 if threads == padded else 1) * 4 * WARP // threads, 4
    else:
        # Two vectors a thread is fastest if they are nearly full. Otherwise three or four pad less.
        nearly_full = 8 * vectors > 7 * padded and align == 1
        threads = min(padded // (2 if nearly_full else 4), 16 * WARP)
        # A processor holds only 32 programs, too few if each is one warp.
        warps = 4 if threads <= WARP else threads // WARP
        rows = warps * WARP // threads
    block = min(threads * per_vector, next_power_of_2(span))
    return _for_interpreter(Tiling(rows, block, cdiv(span, block), warps, align), hardware)


def _streamed_tiling(width: int, per_vector: int) -> Tiling:
    # Up to four vectors a thread, two programs fit in a processor and their rows fit in the L2 cache. Beyond
    # that the cache is the limit: run one program, and hold in registers what then need not be read twice.
    threads = 32 * WARP
    roomy = width <= 4 * threads * per_vector
    block = threads * per_vector * (1 if roomy else 2)
    return Tiling(1, block, cdiv(width, block), 32, run=512, hold_first=not roomy)


# Backward is fastest with 32 to 48 KB of loads in flight on each processor. With less it waits for memory,
# and with more it is up to a tenth slower. Each line gets near that for rows up to its size.
_BACKWARD = (
    # vectors in a row, threads along it, rows, warps, stages, programs for each processor
    (1, 1, 64, 1, 3, 8),
    (2, 1, 32, 1, 3, 8),
    (4, 2, 16, 1, 3, 8),
    (8, 4, 8, 1, 3, 8),
    (16, 8, 4, 1, 3, 8),
    (32, 16, 2, 1, 3, 8),
    (48, 64, 2, 2, 4, 4),
    (64, 64, 2, 2, 3, 5),
    (128, 128, 2, 4, 4, 2),
    (160, 64, 1, 2, 3, 4),
    (208, 256, 2, 8, 3, 2),
    (256, 256, 2, 8, 4, 1),
    (352, 128, 1, 4, 3, 2),
    (384, 128, 1, 4, 4, 1),
    (512, 256, 1, 8, 4, 1),
    (640, 128, 1, 4, 3, 1),
    (768, 256, 1, 8, 3, 1),
    (896, 512, 1, 16, 3, 1),
    (1024, 512, 1, 16, 3, 0.91),  # two rows are already 64 KB, so some processors sit out
    (2048, 512, 1, 16, 3, 1),
)


def backward_tiling(width: int, element_bytes: int, hardware: Hardware) -> Tiling:
    per_vector = VECTOR_BYTES // element_bytes
    align = _alignment(width, element_bytes)
    span = width + align - 1
    vectors = cdiv(span, per_vector)
    if span > WIDEST_HELD_BACKWARD or vectors > _BACKWARD[-1][0]:
        tiling = _sliced_tiling(width, per_vector)
    else:
        _, threads, rows, warps, stages, programs = next(line for line in _BACKWARD if vectors <= line[0])
        block = min(threads * per_vector, next_power_of_2(span))
        tiling = Tiling(rows, block, cdiv(span, block), warps, align, stages=stages)
        tiling = _for_interpreter(replace(tiling, programs_per_processor=programs), hardware)

    # The tiles in flight wait in shared memory, of which smaller GPUs have less. Sums need a little too.
    tile_bytes = 2 * tiling.rows * tiling.block * tiling.chunks * element_bytes
    return replace(tiling, stages=min(tiling.stages, 1 + (hardware.shared_bytes - 4096) // tile_bytes))


def _sliced_tiling(width: int, per_vector: int) -> Tiling:
    # The widest slices that do not spill registers. Each step has a fixed cost, so wider is faster.
    block, most_chunks = 8 * WARP * per_vector, 4 if per_vector == 8 else 6
    slices = cdiv(width, block * most_chunks)
    return Tiling(1, block, cdiv(width, block * slices), 8, slices=slices, stages=3)


def finish_tiling(width: int, hardware: Hardware) -> Tiling:
    if hardware.interpreted:
        return Tiling(rows=8, block=min(next_power_of_2(width), 32768), chunks=1, warps=1)
    # This kernel is all latency. Narrow rows leave many shares and wide rows few, so shape the tile to match.
    block = min(max(next_power_of_2(width) // 512, 8), 256)
    warps = 8 if width <= 2048 else 4
    return Tiling(rows=512 * warps // block, block=block, chunks=1, warps=warps)


def _alignment(width: int, element_bytes: int) -> int:
    """Rows of an odd number of 16-bit elements would be moved two bytes at a time, and never prefetched."""
    return 8 if element_bytes == 2 and width % 2 and width > 256 else 1


def _for_interpreter(tiling: Tiling, hardware: Hardware) -> Tiling:
    """The interpreter pays for each program and hardly for each element, so give it tall tiles."""
    if not hardware.interpreted:
        return tiling
    rows = 32768 // next_power_of_2(tiling.block * tiling.chunks)
    return replace(tiling, rows=min(rows, 32), programs_per_processor=1)
