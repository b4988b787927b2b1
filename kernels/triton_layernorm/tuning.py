"""Launch settings, chosen by rule from the width, the element size and the device."""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2


@dataclass(frozen=True)
class Hardware:
    processors: int
    shared_bytes: int  # the most that one program may use
    nvidia: bool = False
    interpreted: bool = False


INTERPRETER = Hardware(processors=4, shared_bytes=2**30, interpreted=True)


@dataclass(frozen=True)
class Tiling:
    """A program holds `rows` rows of `chunks` chunks of `block` columns; `slices` programs span a row."""

    rows: int
    block: int
    chunks: int
    warps: int
    slices: int = 1
    stages: int = 1
    programs_per_processor: int = 1
    registers: int | None = None


def _cover(width: int, widest: int) -> Tiling:
    slices = cdiv(width, widest)
    span = cdiv(width, slices)
    block = min(next_power_of_2(span), max(256, next_power_of_2(span) // 4))
    chunks = cdiv(span, block)
    rows = max(1, 1024 // block)
    return Tiling(rows, block, chunks, max(4, min(16, block // 256)), cdiv(width, block * chunks))


def _adapt(tiling: Tiling, hardware: Hardware) -> Tiling:
    if not hardware.interpreted or tiling.slices > 1:
        return tiling
    return replace(tiling, rows=max(1, 32768 // next_power_of_2(tiling.block * tiling.chunks)))


def forward_tiling(width: int, element_bytes: int, hardware: Hardware) -> Tiling:
    return _adapt(_cover(width, 32768 if width <= 32768 else 16384), hardware)


def backward_tiling(width: int, element_bytes: int, hardware: Hardware) -> Tiling:
    return _adapt(replace(_cover(width, 8192), stages=2), hardware)


def finish_tiling(width: int, hardware: Hardware) -> Tiling:
    if hardware.interpreted:
        return Tiling(rows=hardware.processors, block=min(next_power_of_2(width), 32768), chunks=1, warps=1)
    block = min(max(next_power_of_2(width) // 256, 8), 64)
    return Tiling(rows=4096 // block, block=block, chunks=1, warps=8)
