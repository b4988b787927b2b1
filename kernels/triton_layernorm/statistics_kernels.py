"""A row's statistics, which turn x into xhat. They are all that tells the two norms apart.

    LayerNorm, which is CENTRED:  (pivot, rstd, shift),  xhat = (x - pivot) * rstd + shift
    RMSNorm:                      (rstd,),               xhat = x * rstd

The pivot is a first estimate of the row's mean. When the mean is large beside the spread, even its rounding
error would swamp the result, so the deviations from it are summed too, and `shift` takes out what is left.
The statistics are saved as fp32 `[3, rows]` or `[1, rows]`.
"""

# Tuples here grow in loops that Triton unrolls, and it allows no annotation that would tell mypy so.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from triton_layernorm.tile_kernels import sum_both


@triton.jit
def reciprocal_root(variance, eps):
    # `/` and `tl.rsqrt` are approximate, and their error would be shared by the whole row.
    return tl.div_rn(1.0, tl.sqrt_rn(variance + tl.cast(eps, tl.float32)))


@triton.jit
def centred_statistics(pivot, deviations, squares, eps, WIDTH: tl.constexpr):
    """From each lane's sum of deviations from the pivot, and sum of their squares."""
    total, squares = sum_both(deviations, squares)
    residue = total * (1.0 / WIDTH)
    variance = tl.div_rn(tl.fma(-residue, total, squares), WIDTH * 1.0)
    rstd = reciprocal_root(tl.where(variance < 0.0, 0.0, variance), eps)
    return pivot, rstd, -residue * rstd


@triton.jit
def uncentred_statistics(squares, eps, WIDTH: tl.constexpr):
    """From each lane's sum of squares."""
    return (reciprocal_root(tl.div_rn(tl.sum(squares, 1)[:, None], WIDTH * 1.0), eps),)


@triton.jit
def standardise(deviation, statistics):
    """xhat, from a chunk of x that has already lost its pivot, if there is one."""
    if len(statistics) == 3:
        xhat = tl.fma(deviation, statistics[1], statistics[2])
    else:
        xhat = deviation * statistics[0]
    return xhat


@triton.jit
def normalise(x, statistics):
    if len(statistics) == 3:
        x = x - statistics[0]
    return standardise(x, statistics)


@triton.jit
def store_statistics(Statistics, row, rows, statistics):
    if Statistics is not None:
        for i in tl.static_range(len(statistics)):
            tl.store(Statistics + row, statistics[i], mask=row < rows)
            Statistics += rows


@triton.jit
def load_statistics(Statistics, row, rows, CENTRED: tl.constexpr):
    statistics = ()
    for _ in tl.static_range(3 if CENTRED else 1):
        statistics = statistics + (tl.load(Statistics + row, mask=row < rows, other=0.0),)
        Statistics += rows
    return statistics
