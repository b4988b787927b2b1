"""Other cases of a norm: the small ones that probes start from, those of production, and smaller ones."""

from normlab.core.cases import AFTER_OTHER_SIZES, SECOND_SHAPE, Case, Recipe

PROBE_SHAPE = (8, 64)
LAYOUTS = (
    "x transposed",
    "x sliced",
    "x stepped",
    "x offset",
    "weight stepped",
    "weight offset",
    "bias stepped",
)
GRADIENT_LAYOUTS = ("dy transposed", "dy sliced", "dy expanded")  # the last is what y.sum() sends back
# Just past the sizes at which kernels change their block, their loop or their path.
WIDE = (8192 + 16, 16384 + 16, 65536 + 16)
# Real models' widths get tuned paths: one is a power of two, and one only a multiple of 1024.
MODEL_WIDTHS = (4096, 5120)
MANY_NARROW_ROWS = (2050, 2)
FEWER_ROWS = (1, 2, 3, 5, 9, 17, 33, 65, 129, 257, 513, 1025, 2**15, 2**16)
NARROWER = (3, 8, 33, 128, 1025)  # few, since each is another kernel to build on a GPU


def bases(case: Case) -> tuple[Case, ...]:
    """fp32 shows the smallest departures. But a target may insist on its own dtype, or its own width."""
    # A file may give an eps of 0, with which a constant row has no answer and an ignored eps cannot show.
    small = case.but(shape=PROBE_SHAPE, input=Recipe(), eps=case.eps or Case.eps)
    own_width = small.but(shape=(PROBE_SHAPE[0], case.width))
    dtypes = (case.dtype,) if case.usage.autocast else ("fp32", case.dtype)
    return tuple(each.but(dtype=dtype) for each in (small, own_width) for dtype in dtypes)


def variations(base: Case) -> tuple[Case, ...]:
    width = base.width
    ranks = [(width,), (3, 5, width), (2, 3, 2, width), (2, 1, 3, 2, width)]
    uneven = [(1, width), (7, width), (37, width), (3, 5003)]  # a grid or a mask may fall short of these
    shapes = [*ranks, *uneven, MANY_NARROW_ROWS, *((2, wide) for wide in MODEL_WIDTHS + WIDE)]
    operands = ("x", "dy") if base.backward else ("x",)
    layouts_of_rank_3 = [f"{name} {layout}" for name in operands for layout in ("permuted", "cropped")]
    tiny = 1e-3 if base.dtype == "fp16" else 1e-6  # fp16 could not hold the gradient of anything smaller
    return (
        *(base.but(shape=shape) for shape in shapes),
        *(base.but(shape=(3, 5, width), layout=layout) for layout in layouts_of_rank_3),
        base.but(shape=(base.rows, 1, width), layout="x odd-strided"),
        base.but(scale=tiny, eps=1e-12),
        base.but(nan_row=True),
    )


def ragged(base: Case) -> tuple[Case, ...]:
    return base.but(shape=(7, 96)), base.but(shape=(3, 1025))


def preceded(base: Case) -> tuple[Case, ...]:
    """No other probe has a batch of 5, or a global cache might already hold the right entry for it."""
    return base, base.but(shape=(5, 3, base.width))


def earlier_shapes(case: Case) -> list[tuple[int, ...]]:
    """Of the calls that come before the case's own."""
    sizes = list(case.shape[:-1])
    grown = [size + 3 for size in sizes]
    # A cache may be keyed by any one size, or by their product. Last comes the same batch of shorter
    # sequences, for a cache with room for one entry.
    halved = [[*sizes[:index], (size + 1) // 2, *sizes[index + 1 :]] for index, size in enumerate(sizes)]
    by_sequence = {SECOND_SHAPE: [grown], AFTER_OTHER_SIZES: [*halved, grown, sizes[::-1], *halved[-1:]]}
    return [(*leading, case.width) for leading in by_sequence.get(case.usage.sequence or "", [])]


def smaller(case: Case) -> tuple[Case, ...]:
    """Fewer rows first, then narrower ones. Each kind is in order from the smallest."""
    shapes: list[tuple[int, ...]] = [(rows, case.width) for rows in FEWER_ROWS if rows < case.rows]
    if len(case.shape) > 2:
        if case.rows > 4:  # the fault may need the rank
            shapes.insert(min(len(shapes), 5), (2, 2, case.width))
        shapes.append((case.rows, case.width))
    shapes += [(*case.shape[:-1], width) for width in NARROWER if width < case.width]
    return tuple(case.but(shape=shape) for shape in shapes)
