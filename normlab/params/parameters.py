"""Converts and checks the parameters that notebooks and commands take."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from normlab.core.cases import DTYPES, MEMORIES, NORMS, REPORT_SHAPE, Case, Recipe, Usage, shape_text
from normlab.core.errors import UsageError, unknown
from normlab.core.finding import FAULT_KINDS, NOTE_KINDS
from normlab.core.modes import MODES
from normlab.core.privacy import scrub
from normlab.core.targets import locate
from normlab.params import notebook, parameter_cell, values

MAX_CASES = 2000
PARSERS: dict[str, Callable[[Any], Any]] = {
    "target": values.optional(values.target),
    "targets": values.several(values.target, spaces=False),
    "liger_version": values.exact_version,
    "fixed_version": values.exact_version,
    "op": values.one_of("op", NORMS),
    "dtype": values.dtype,
    "dtypes": values.dtypes,
    "parameter_dtype": values.optional(values.dtype),
    "autocast": values.flag,
    "reference": values.optional(values.code("reference")),
    "example": values.optional(values.code("example")),
    "model": values.optional(values.code("model")),
    "model_file": values.optional(values.code("model")),
    "baseline_file": values.optional(values.code("reference")),
    "liger": values.version,
    "allow": values.several(values.one_of("kind", FAULT_KINDS + NOTE_KINDS), may_be_empty=True),
    "modes": values.several(values.one_of("mode", MODES)),
    "mode": values.one_of("mode", MODES),
    "memory": values.one_of("memory", MEMORIES),
    "shape": values.shape,
    "widths": values.several(values.whole(1, values.MAX_WIDTH)),
    "elements": values.whole(1, 2**30),
    "seed": values.whole(0, 2**32 - 1),
    "steps": values.whole(1, 10_000),
    "eps": values.positive,
    "liger_eps": values.positive,
    "timeout": values.positive,
    "backward": values.flag,
    "tuned": values.flag,
    "fused_add": values.flag,
    "real_shapes": values.flag,
    "huge": values.flag,
    "vary": values.axes,
    "sizes": values.named_sizes,
    "effort": values.whole(1, 100),
    "strict": values.flag,
    "peers": values.several(
        values.one_of("peer", ("torch", "inductor", "liger", "cudnn", "two-launch")), may_be_empty=True
    ),
    "liger_versions": values.several(values.liger_version),
    "torch_versions": values.several(values.torch_version, may_be_empty=True),
    "layer_norm_torch_versions": values.several(values.torch_version, may_be_empty=True),
    "ops": values.several(lambda op: str(op).strip().lower().replace("-", "_").removeprefix("liger_")),
    "specimens": values.specimens,
    "input_file": values.optional(values.input_file),
    "layer": values.optional(str),
}


def parse(name: str, value: Any) -> Any:
    """A name without a parser is one that a user added to a notebook, and is left as it is."""
    try:
        return PARSERS[name](value) if name in PARSERS else value
    except UsageError as error:
        raise UsageError(f"{name}: {error}") from None


class Parameters(SimpleNamespace):
    def __repr__(self) -> str:
        def shown(name: str, value: Any) -> str:
            if name == "shape":
                return ", ".join(map(shape_text, values.shapes(value)))
            return ", ".join(map(str, value)) or "None" if isinstance(value, tuple) else str(value)

        return scrub("\n".join(f"{name} = {shown(name, value)}" for name, value in vars(self).items()))


class CellParameters:
    """The parameter cell's values, converted. Each is read when it is used, so none is ever out of date."""

    __slots__ = ("_own",)

    def __init__(self, own: tuple[str, ...]) -> None:
        self._own = own

    def __dir__(self) -> list[str]:
        return parameter_cell.checked_names([*PARSERS, *self._own])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in dir(self):
            raise UsageError(f"the parameter cell does not set {name}; it sets {', '.join(dir(self))}")
        return parse(name, notebook.namespace()[name])

    def converted(self) -> Parameters:
        return Parameters(**{name: getattr(self, name) for name in self.__dir__()})

    def __repr__(self) -> str:
        return repr(self.converted()) if parameter_cell.names() else ""


def parameters(*own: str) -> Any:
    """Converts and checks the parameter cell's values, and refuses any other that papermill passed in.

    `own` names any there that normlab does not know.
    """
    from_cell = CellParameters(own)
    if parameter_cell.names():
        from_cell.converted()  # so that a bad value is refused before any work
    return from_cell


def refuse_unknown(names: Iterable[str], known: Mapping[str, Any] | list[str]) -> None:
    for name in names:
        if name not in known:
            raise unknown("parameter", name, known)


def cases(
    targets: Any,
    modes: Any = "eager",
    dtypes: Any = "bf16",
    shape: Any = REPORT_SHAPE,
    inputs: Iterable[Recipe] = (Recipe(),),
    **settings: Any,
) -> list[Case]:
    """Every combination. `settings` are the other fields of Case, such as op, eps, seed and backward."""
    refuse_unknown(
        settings, ["op", "eps", "seed", "backward", "memory", "repeat", "parameter_dtype", "autocast"]
    )
    settings = {name: parse(name, value) for name, value in settings.items()}
    autocast = settings.pop("autocast", False)
    # Under autocast, a model keeps its parameters in fp32.
    usage = Usage(
        parameter_dtype=settings.pop("parameter_dtype", None) or ("fp32" if autocast else None),
        autocast=autocast,
    )
    dtypes = parse("dtypes", dtypes)
    axes = (
        parse("targets", targets),
        parse("modes", modes),
        DTYPES if dtypes == values.AUTO else dtypes,
        values.shapes(parse("shape", shape)),
    )
    combinations = list(itertools.islice(itertools.product(*axes, inputs), MAX_CASES + 1))
    if len(combinations) > MAX_CASES:
        raise UsageError(f"more than {MAX_CASES} cases were asked for at once")
    for target in axes[0]:
        locate(target, settings.get("op", "layer_norm"))
    return [Case(*combination, **settings).but(usage=usage) for combination in combinations]
