"""Launch settings, chosen by rule from the width, the element size and the device.

The row count never changes the order of a row's sums. The thresholds come from sweeps on an H100.
Sizes are counted in vectors: the 16 bytes that a thread can move with one instruction.
"""

from dataclasses import dataclass, replace
from math import ceil

from triton import cdiv, next_power_of_2

VECTOR_BYTES = 16
WARP = 32


@dataclass(frozen=True)
class Hardware:
    processors: int
    shared_bytes: int  # the most that one program may use
    nvidia: bool = False
    interpreted: bool = False
    warp_size: int = WARP
    h100: bool = False  # or its like, with as many processors and memory at least as fast

    def warps_for(self, tiling: "Tiling") -> int:
        """A tiling counts warps of 32 threads, and most of AMD's have 64."""
        return max(1, tiling.warps * WARP // self.warp_size)


INTERPRETER = Hardware(processors=4, shared_bytes=2**30, interpreted=True)


@dataclass(frozen=True)
class Tiling:
    """A program of `warps` warps works on `rows` rows at a time, in `chunks` chunks of `block` columns."""

    rows: int
    block: int
    chunks: int
    warps: int
    align: int = 1  # see tile_kernels
    run: int = 0  # set only for the wide forward kernel
    held: int = 0  # the chunks that it keeps in registers
    packed: bool = False  # whether it keeps them two values to a register
    slices: int = 1  # programs that share a row in backward
    stages: int = 1  # backward loads `stages - 1` tiles ahead
    programs_per_processor: float = 1
    ahead: int = 0  # how far to prefetch into the L2 cache: rows in forward, and steps in backward
    late: bool = False  # half way through a step
    early: bool = False  # forward loads the parameters along with x
    tall: int = 0  # for few rows: the tile in which a strip of columns is added up
    narrow: int = 0
    parts: int = 1  # of that strip


# Two programs must fit in a processor's registers, so that one can load while the other stores.
WIDEST_HELD_FORWARD = 20480
# Backward keeps five values for each column, and a processor has 65536 registers.
WIDEST_HELD_BACKWARD = 12288
# Ragged rows, those that are not a multiple of this many elements, are read from an aligned start. Eight is
# slower: the weight stays misaligned and is read by elements, and those would be twice as far apart.
RAGGED_ALIGN = 4
# A thread takes as many columns of a ragged row as its registers allow, to spread the cost of the row's ends.
RAGGED_COLUMNS_FORWARD = 48
RAGGED_COLUMNS_BACKWARD = 40


def forward_tiling(
    width: int, x_bytes: int, widest_bytes: int, hardware: Hardware, adds: bool = False
) -> Tiling:
    """The sizes are of an element of x, and of the widest dtype among x, y and the parameters."""
    align = _alignment(width)
    span = width + align - 1
    if span > WIDEST_HELD_FORWARD:
        return _wide_tiling(width, x_bytes, widest_bytes, hardware, adds)

    if align > 1:
        threads, rows, warps = _ragged_threads(span, RAGGED_COLUMNS_FORWARD)
    else:
        threads, rows, warps = _forward_threads(cdiv(span * x_bytes, VECTOR_BYTES))
    # In each chunk a thread takes one vector of the widest dtype, so that the tensors' columns line up.
    block = min(threads * (align if align > 1 else VECTOR_BYTES // widest_bytes), next_power_of_2(span))
    return _for_interpreter(Tiling(rows, block, cdiv(span, block), warps, align), hardware)


def _forward_threads(vectors: int) -> tuple[int, int, int]:
    """Threads along a row, and the rows and warps of a program. Two to five vectors a thread is fastest."""
    padded = next_power_of_2(vectors)
    fill = vectors / padded
    if padded <= WARP and fill > 3 / 4:
        return padded, 8 * WARP // padded, 4
    if fill > 7 / 8:
        threads = padded // 2
    elif fill > 5 / 8 or padded < 1024:
        threads = padded // 4
    else:
        threads = padded // 8  # large programs of few vectors leave a processor with too few loads in flight
    if threads <= WARP:
        # No sum crosses warps. But a processor holds only 32 programs, too few if each is a single warp.
        return threads, 4 * WARP // threads, 4
    if threads == 2 * WARP and fill > 7 / 8:  # from the L2 cache, one row takes less time than its start
        return threads, 2, 2
    threads = min(threads, 16 * WARP)
    return threads, 1, threads // WARP


def _wide_tiling(width: int, x_bytes: int, widest_bytes: int, hardware: Hardware, adds: bool) -> Tiling:
    align = VECTOR_BYTES // x_bytes if width % RAGGED_ALIGN else 1
    block = 32 * WARP * VECTOR_BYTES // widest_bytes
    tiling = Tiling(1, block, cdiv(width, block), 32, align, run=512)
    # Up to 64 KB a row, two programs fit in a processor and their rows fit in the L2 cache. Beyond that the
    # cache is the limit: run one program, and hold in registers what then need not be read twice.
    if width * x_bytes <= 64 * 1024 and align == 1 and not adds:
        return tiling
    packed = x_bytes == 2
    if packed and not hardware.nvidia:  # packing takes NVIDIA's assembly
        return replace(tiling, held=3)
    if not packed and tiling.chunks > 16:  # a lane that adds more squares than this loses fp32 digits
        return replace(tiling, block=2 * block, chunks=cdiv(width, 2 * block), held=2)
    if width * x_bytes > 128 * 1024:  # half of a processor's registers
        return replace(tiling, held=8, packed=packed)
    ahead = hardware.processors if hardware.h100 and packed and not adds else 0
    return replace(tiling, held=tiling.chunks, packed=packed, ahead=ahead)


# Backward is fastest with 32 to 56 KB of loads in flight on each processor. With less it waits for memory,
# and with more it is up to a tenth slower. Each line gets near that for rows up to its size. Where the least
# that keeps a program busy is already too much, a fraction of a program leaves some processors idle.
_BACKWARD = (
    # vectors in a row, threads along it, rows, warps, stages, programs for each processor
    (1, 1, 64, 1, 3, 8),
    (2, 1, 32, 1, 3, 8),
    (4, 2, 16, 1, 3, 8),
    (8, 4, 8, 1, 3, 8),
    (16, 16, 8, 2, 3, 4),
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
    (576, 128, 1, 4, 4, 1),
    (640, 128, 1, 4, 4, 0.85),
    (768, 256, 1, 8, 3, 1),
    (896, 512, 1, 16, 3, 1),
    (1024, 512, 1, 16, 3, 0.87),
    (1280, 256, 1, 8, 3, 1),
    (2048, 512, 1, 16, 3, 1),
)


def backward_tiling(width: int, element_bytes: int, hardware: Hardware, tensors: int = 2) -> Tiling:
    """`tensors` counts those that are read by rows: x, dy and, after a fused add, the sum's gradient."""
    align = _alignment(width)
    span = width + align - 1
    per_vector = VECTOR_BYTES // element_bytes
    vectors = cdiv(span, per_vector)
    widest = WIDEST_HELD_BACKWARD if align == 1 else 8 * WARP * RAGGED_COLUMNS_BACKWARD
    if span > widest or vectors > _BACKWARD[-1][0]:
        tiling = _sliced_tiling(width, per_vector, hardware)
    elif align > 1:
        tiling = _for_interpreter(_ragged_backward_tiling(span, element_bytes), hardware)
    else:
        _, threads, rows, warps, stages, programs = next(line for line in _BACKWARD if vectors <= line[0])
        block = min(threads * per_vector, next_power_of_2(span))
        tiling = Tiling(rows, block, cdiv(span, block), warps, stages=stages, programs_per_processor=programs)
        tiling = _for_interpreter(tiling, hardware)

    # The tiles in flight wait in shared memory, of which smaller GPUs have less. Sums need a little too.
    tile_bytes = tensors * tiling.rows * tiling.block * _loads_per_tile(width, tiling) * element_bytes
    return replace(tiling, stages=min(tiling.stages, 1 + (hardware.shared_bytes - 4096) // tile_bytes))


def _loads_per_tile(width: int, tiling: Tiling) -> int:
    """Each chunk that may hold the end of a ragged row is loaded twice: by vectors, and by elements."""
    if tiling.align == 1:
        return tiling.chunks
    ends = (width + tiling.align - 1) // tiling.block - width // tiling.block + 1
    return tiling.chunks + min(ends, tiling.chunks)


def _ragged_backward_tiling(span: int, element_bytes: int) -> Tiling:
    threads, rows, warps = _ragged_threads(span, RAGGED_COLUMNS_BACKWARD)
    block = threads * RAGGED_ALIGN
    # Two tiles of x and of dy are in flight. At 255 registers a thread, a processor holds eight warps.
    programs = min(cdiv(40 * 1024, 4 * rows * span * element_bytes), 8 // warps)
    return Tiling(
        rows, block, cdiv(span, block), warps, RAGGED_ALIGN, stages=3, programs_per_processor=programs
    )


def _sliced_tiling(width: int, per_vector: int, hardware: Hardware) -> Tiling:
    # The widest slices that do not spill registers. Each step has a fixed cost, so wider is faster.
    align = _alignment(width)
    block, most_chunks = (2048, 4) if per_vector == 8 else (1024, 6)
    if per_vector == 8 and align > 1:
        # Groups come in multiples of `align`, so a larger one would leave more processors idle.
        align, block, most_chunks = 2, 512, 13
    if hardware.interpreted:
        block, most_chunks = 8192, 2
    span = width + align - 1
    slices = cdiv(span, block * most_chunks)
    return Tiling(1, block, cdiv(span, block * slices), 8, align, slices=slices, stages=3)


# With a prefetch, what counts is the bytes of x and dy on their way to each processor. A little too many are
# far slower, and programs that share a processor fall out of step sooner.
UNCENTRED = 0.94  # RMSNorm's steps are shorter, so fewer programs keep as much in flight
_PREFETCH = (
    # KB in a tile, steps ahead, KB in flight, whether it takes a whole number of programs, RMSNorm's share
    (2, 0, 0, False, 1),
    (5.5, 2, 36, True, UNCENTRED),
    (6, 3, 36, True, UNCENTRED),
    (9, 2, 36, True, UNCENTRED),
    (11, 2, 34, False, 1),
    (12, 3, 36, True, UNCENTRED),
    (18, 3, 37, False, 1),
    (21, 2, 42, True, UNCENTRED),
    (30, 2, 42, False, 1),
    (32, 2, 45, False, 0.92),
)


def with_prefetch(tiling: Tiling, width: int, centred: bool) -> Tiling:
    """For the backward of 16-bit rows on an H100."""
    if tiling.slices > 1:  # a slice waits for its neighbours' sums, and no loads are in flight meanwhile
        return replace(tiling, ahead=3, late=True) if tiling.slices == 2 else replace(tiling, ahead=2)
    tile = 4 * tiling.rows * width / 1024
    line = next((line for line in _PREFETCH if tile <= line[0]), _PREFETCH[0])
    _, ahead, in_flight, is_whole, share = line
    if not ahead or tiling.align > 1 or width < 128:
        return tiling
    programs = in_flight / (ahead * tile)
    programs = (int(programs) if is_whole else programs) * (1 if centred else share)
    return replace(tiling, stages=ahead + 1, ahead=ahead, programs_per_processor=programs)


def most_groups(tiling: Tiling, elements: int, hardware: Hardware) -> int:
    """A short walk is over before too many loads can do harm, and so leaves no processor idle."""
    programs = tiling.programs_per_processor
    resident = round(hardware.processors * (ceil(programs) if elements <= 2**23 else programs))
    return max(1, resident // (tiling.slices * tiling.align)) * tiling.align


def short_tiling(walk: Tiling, width: int, element_bytes: int, hardware: Hardware) -> Tiling:
    """For few rows. A row has the threads that it has in `walk`, which decide the order of its sums."""
    if hardware.interpreted:
        return replace(walk, tall=2, narrow=min(max(next_power_of_2(width), 2), 32768), parts=2)
    warps = max(walk.warps, 4)
    # A processor has room for only one of the largest programs, and all should start at once.
    strips = 64 if warps >= 16 or walk.slices > 1 else 128
    narrow = min(max(next_power_of_2(width) // strips, 16 if width <= 1024 else 32), 256)
    tall = warps * WARP * VECTOR_BYTES // (narrow * element_bytes)
    parts = min(warps // (4 if width <= 4096 else 2), narrow // 16)
    return replace(
        walk, rows=walk.rows * warps // walk.warps, warps=warps, tall=tall, narrow=narrow, parts=parts
    )


def most_short_rows(short: Tiling) -> int:
    """A second launch costs as much as a few steps down a strip. Each slice reads the whole row."""
    return 4 * short.tall if short.slices <= 4 else 0


def is_small(rows: int, width: int) -> bool:
    """Whether a pass is over before memory is busy, so that its chain of loads is what counts."""
    return rows * width <= 2**21


def finish_tiling(width: int, hardware: Hardware) -> Tiling:
    if hardware.interpreted:
        return Tiling(rows=8, block=min(next_power_of_2(width), 32768), chunks=1, warps=1)
    # This kernel is all latency. Narrow rows leave many shares and wide rows few, so shape the tile to match.
    block = min(max(next_power_of_2(width) // 512, 8 if width <= 1536 else 16), 256)
    return Tiling(rows=4096 // block, block=block, chunks=1, warps=4)


def _alignment(width: int) -> int:
    # A narrow row would be all ends.
    return RAGGED_ALIGN if width % RAGGED_ALIGN and width > 128 else 1


def _ragged_threads(span: int, columns_per_thread: int) -> tuple[int, int, int]:
    """Threads along a row, and the rows and warps of a program."""
    threads = max(8 if span <= 192 else 16, next_power_of_2(cdiv(span, columns_per_thread)))
    return threads, max(1, WARP // threads), max(1, threads // WARP)


def _for_interpreter(tiling: Tiling, hardware: Hardware) -> Tiling:
    """The interpreter pays for each operation and hardly for each element, so give it a few large chunks."""
    if not hardware.interpreted:
        return tiling
    merged = next_power_of_2(cdiv(tiling.chunks, 3))
    block, chunks = tiling.block * merged, cdiv(tiling.chunks, merged)
    rows = min(32, 32768 // next_power_of_2(block * chunks))
    return replace(tiling, rows=rows, block=block, chunks=chunks, programs_per_processor=1)
