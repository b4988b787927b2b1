"""Backward settings that prefetch into the L2 cache, as timed for 16-bit rows on an H100.

Each is for one width, because too many bytes in flight cost more than prefetching gains, and the limit
depends on how long a step takes. Every other width keeps the rule in `tuning.py`.
"""

from dataclasses import replace
from typing import Any

from triton_layernorm.tuning import Tiling

LATE = {"late": True}
IN_TURNS = {"in_turns": True}

# By width: stages, programs for each processor, steps that are prefetched ahead, and how.
Settings = dict[int, tuple[int, float, int, dict[str, Any]]]

_LAYER_NORM: Settings = {
    128: (3, 4, 2, LATE | IN_TURNS),
    256: (3, 6.9, 2, {}),
    512: (3, 3.75, 2, {}),
    768: (4, 2, 3, {}),
    1024: (4, 1.5, 3, IN_TURNS),
    1280: (3, 3, 2, {}),
    2048: (4, 0.87, 3, IN_TURNS),
    2560: (3, 1.75, 2, {}),
    3072: (4, 1, 3, IN_TURNS),
    3584: (4, 0.87, 3, {}),
    4096: (4, 0.87, 3, IN_TURNS),
    4608: (3, 1, 2, {}),
    5120: (3, 1, 2, {}),
    6144: (3, 0.87, 2, {}),
    8192: (3, 0.87, 2, LATE | IN_TURNS),
    10240: (1, 1, 1, {}),
    16384: (3, 1, 3, LATE),
}
_RMS_NORM: Settings = {
    128: (3, 4, 2, LATE | IN_TURNS),
    256: (3, 6.5, 2, IN_TURNS),
    512: (3, 3.75, 2, IN_TURNS),
    768: (4, 2, 3, IN_TURNS),
    1024: (3, 2, 2, IN_TURNS),
    1280: (3, 3, 2, IN_TURNS),
    1536: (3, 1.5, 2, IN_TURNS),
    2048: (3, 1, 2, {}),
    2560: (3, 1.5, 2, IN_TURNS),
    3072: (4, 1, 3, IN_TURNS),
    3584: (4, 0.87, 3, IN_TURNS),
    4096: (3, 1, 2, IN_TURNS),
    4608: (3, 1, 2, IN_TURNS),
    5120: (3, 0.87, 2, IN_TURNS),
    7168: (1, 1, 1, {}),
    8192: (3, 0.82, 2, LATE | IN_TURNS),
    10240: (2, 1, 1, {}),
    12288: (2, 0.87, 1, {}),
}
_ADD_RMS_NORM: Settings = {
    1024: (3, 2, 2, {}),
    5120: (3, 1, 2, {}),
    8192: (2, 1, 1, {}),
}
# By whether the norm is centred, and whether it adds.
SETTINGS = {(True, False): _LAYER_NORM, (False, False): _RMS_NORM, (False, True): _ADD_RMS_NORM}


def refined(tiling: Tiling, width: int, centred: bool, adds: bool) -> Tiling:
    if setting := SETTINGS.get((centred, adds), {}).get(width):
        stages, programs, ahead, how = setting
        return replace(tiling, stages=stages, programs_per_processor=programs, ahead=ahead, **how)
    # A slice waits for its neighbours' sums, and without a prefetch no loads are in flight meanwhile.
    return replace(tiling, ahead=2) if tiling.slices > 1 else tiling
