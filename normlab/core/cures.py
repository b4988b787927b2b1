"""The changes that are tried on a miscompiled case, the most specific first."""

from dataclasses import dataclass, field
from typing import Any

from normlab.core.errors import unknown

STAGES = ("dynamo", "aot_eager", "inductor")
NO_CACHES = "no-caches"


@dataclass(frozen=True)
class Cure:
    words: str
    advice: str
    stages: tuple[str, ...] = ("inductor",)  # whose faults it can cure
    dense_slices: bool = False
    static: bool = False
    opaque_functions: bool = False
    inductor: dict[str, Any] = field(default_factory=dict)  # settings of torch._inductor.config
    skipped_pass: str | None = None
    donates: bool = True
    put_back: str | None = None  # a setting, with its module


def _option(name: str, value: Any) -> dict[str, Cure]:
    advice = f"Set torch._inductor.config.{name} = {value!r}."
    return {name: Cure(f"Inductor's {name} set to {value!r}", advice, inductor={name: value})}


def _without_pass(name: str, advice: str) -> dict[str, Cure]:
    return {name: Cure(f"Inductor's pass {name} turned off", advice, skipped_pass=name)}


CURES = {
    NO_CACHES: Cure("the compile caches off", "Set torch._functorch.config.enable_autograd_cache = False."),
    "static": Cure("static shapes", "Compile with dynamic=False.", STAGES, static=True),
    **_without_pass(
        "remove_noop_ops",
        "That pass removes copies. Don't write in place to a tensor that the same graph has copied: "
        "write to a new tensor instead.",
    ),
    "dense-slices": Cure(
        "a dense copy of each slice",
        "Call .contiguous() on a view before a kernel writes to it.",
        STAGES,
        dense_slices=True,
    ),
    "opaque-functions": Cure(
        "autograd.Functions left out of the graph",
        "Call the autograd.Function under torch.compiler.disable, or make it a custom op. If its "
        "forward changes a result in place, or calls a .to() or .contiguous() on it that makes no "
        "copy, return a clone of it instead.",
        STAGES,
        opaque_functions=True,
    ),
    **_without_pass(
        "reinplace_inplaceable_ops",
        "That pass lets kernels write in place. Have the kernel write to a new tensor instead.",
    ),
    "no-donation": Cure(
        "no donated buffers", "Set torch._functorch.config.donated_buffer = False.", donates=False
    ),
    **_option("pattern_matcher", False),
    **_option("allow_buffer_reuse", False),
    **_option("inplace_buffers", False),
    **_option("comprehensive_padding", False),
    **_option("layout_optimization", False),
    **_option("emulate_precision_casts", True),
    **_option("max_fusion_size", 1),
}


def putting_back(module: str, name: str, default: Any) -> str:
    """The name of the cure that returns one of the user's own settings to its default."""
    return f"{module}.{name} = {default!r}"


def cure_named(name: str) -> Cure:
    setting, is_setting, _ = name.partition(" = ")
    if is_setting:
        return Cure(name, f"Put {setting} back to its default.", STAGES, put_back=setting)
    if name not in CURES:
        raise unknown("cure", name, CURES)
    return CURES[name]
