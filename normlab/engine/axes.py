"""The ways in which a case can differ from the base. Each condition is one row of AXES."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from normlab.core import cases
from normlab.core.cases import SEQUENCES, SIXTEEN_BITS, Case, Recipe, Usage
from normlab.core.finding import listed
from normlab.engine.lab import Lab

# A loss that is a mean over many tokens gives tiny gradients, and a loss scaler gives large ones.
GRADIENT_EXPONENTS = (-30, 16)
_DEFAULTS = vars(Recipe()) | vars(Usage())


@dataclass(frozen=True)
class Axis:
    name: str
    group: str  # as in --vary, but "inputs" for sizes and values, and "" for what is always varied
    put_back: Callable[[Lab, Case], Case | None]
    describe: Callable[[Lab, Case], str]
    choices: Callable[[Lab, Case], Iterable[Case]] = (
        lambda lab, base: ()
    )  # the subject gives those of its inputs
    simpler: Callable[[Lab, Case], Iterable[Case]] = lambda lab, case: ()
    is_worth_a_compile: bool = True


def _default(*names: str) -> Callable[[Lab, Case], Case | None]:
    return lambda lab, case: case.but(**{name: _DEFAULTS[name] for name in names})


def _inference(lab: Lab, base: Case) -> Case:
    return base.but(no_grad=lab.given.backward)


def _eval_mode(lab: Lab, base: Case) -> list[Case]:
    return [each.but(eval_mode=True) for each in (_inference(lab, base), base) if lab.profile.has_eval_mode]


def _omissions(lab: Lab, base: Case) -> list[Case]:
    """In another convention, such as 1 + weight, None may stand for anything."""
    optional = () if base.formula else lab.profile.optional
    return [base.but(omitted=names) for names in [*((name,) for name in optional), optional] if names]


def _freezings(lab: Lab, base: Case) -> list[Case]:
    frozen = [*((name,) for name in lab.profile.trainable), lab.profile.trainable_parameters]
    return [base.but(frozen=names) for names in frozen if names and base.backward]


def _trains(lab: Lab, base: Case) -> bool:
    return base.backward and bool(lab.profile.trainable)


def _gradient_sizes(lab: Lab, base: Case) -> list[Case]:
    exponents = () if lab.profile_of(base).holds_fp16 else GRADIENT_EXPONENTS
    changed = [*(base.but(gradient_exponent=each) for each in exponents), base.but(infinite_gradient=True)]
    return changed if _trains(lab, base) else []


def _gradient_words(lab: Lab, case: Case) -> str:
    exponent = case.usage.gradient_exponent
    scaled = f"{'small' if exponent < 0 else 'large'} upstream gradients (times 2^{exponent})"
    return scaled if exponent else "infinite upstream gradients"


def _one_output_at_a_time(lab: Lab, base: Case) -> list[Case]:
    outputs = lab.profile.differentiable_outputs
    return [base.but(through=name) for name in outputs if len(outputs) > 1 and _trains(lab, base)]


def _master_weights(lab: Lab, base: Case) -> Case:
    return base.but(parameter_dtype="fp32") if base.dtype in SIXTEEN_BITS and lab.profile.parameters else base


def _sequences(lab: Lab, base: Case) -> Iterator[Case]:
    profile, plain = lab.profile, lab.one(lab.base)
    training = [base.but(sequence=each) for each in (cases.OVERLAPPING, cases.UPDATED)]
    training += [case.but(sequence=cases.AFTER_OTHER_SIZES) for case in lab.preceded(base)]
    yield from training
    yield from (_inference(lab, case) for case in training)  # caches are often for inference only
    yield from (_inference(lab, case).but(eval_mode=True) for case in training if profile.has_eval_mode)
    # A target that writes over its inputs has a finding for that, and cannot be expected to do these.
    overwritten = set(plain.evidence.overwritten)
    if base.backward:
        yield base.but(sequence=cases.AFTER_INFERENCE)
    if base.backward and not overwritten & set(profile.parameters):
        yield base.but(sequence=cases.IN_A_MODEL)
    if set(plain.gradients) & set(plain.having("ok")) and not overwritten & set(profile.trainable):
        yield base.but(sequence=cases.SECOND_BACKWARD)


def _side_stream(lab: Lab, base: Case) -> list[Case]:
    """The first call may wait for the GPU as it loads the kernel, so a second is judged too."""
    return [base.but(side_stream=True, repeat=True)] * lab.session.has_gpu


def repeats(lab: Lab, base: Case) -> list[Case]:
    """Other values at a known shape find a stale cache. A new shape makes an autotuner tune again."""
    chosen = [base, base.but(seed=base.seed + 1), *lab.ragged(base)[:1]] if base == lab.base else []
    return [case.but(repeat=True, autotune=True) for case in chosen]


def each_config(lab: Lab, base: Case) -> list[Case]:
    count = max((count for _, count, _ in lab.one(base).evidence.configs), default=0)
    return [base.but(config=index) for index in range(count if count > 1 else 0)]


def config_words(lab: Lab, case: Case) -> str:
    taken = listed(
        f"{kernel} with {config}" for kernel, count, config in lab.one(case).evidence.configs if count > 1
    )
    return taken or "autotuning"


def _plain_values(lab: Lab, case: Case) -> Case | None:
    kept = {name: getattr(case.input, name) for name in ("layout", "item", "sizes", "number", "nan_row")}
    return lab.variant(case.but(input=Recipe(**kept)))


def _value_words(lab: Lab, case: Case) -> str:
    own = case.but(layout=None, item=None, sizes=(), number=None, nan_row=False).input
    return str(own) if own.change else f"the input's values ({own})"


def _first_example(lab: Lab, case: Case) -> Case:
    base = lab.base
    is_other = case.input.item != base.input.item
    return case.but(input=base.input, shape=base.shape, dtype=base.dtype) if is_other else case


def _usual_rank(lab: Lab, case: Case) -> Case:
    return case if case.reference else case.but(shape=(case.rows, case.width))


def _usual_sizes(lab: Lab, case: Case) -> Case | None:
    return lab.variant(case, lab.sizes(lab.base)) if lab.sizes(case) else case


def _size_words(lab: Lab, case: Case) -> str:
    usual = lab.sizes(lab.base)
    return listed(lab.size_words(name, size) for name, size in lab.sizes(case).items() if size != usual[name])


def _words(text: str) -> Callable[[Lab, Case], str]:
    return lambda lab, case: text.format(case=case, usage=case.usage, recipe=case.input)


# In the order in which the shrinker puts them back: the costly ones first.
AXES = (
    Axis(
        "mode",
        "",
        lambda lab, case: case.in_eager() if case.mode != "eager" else case,
        _words("compiling"),
        simpler=lambda lab, case: each_config(lab, case.in_eager()),  # Inductor picks a config for itself
    ),
    Axis(
        "through",
        "calls",
        _default("through"),
        _words("a gradient for {usage.through} alone"),
        _one_output_at_a_time,
    ),
    Axis(
        "frozen",
        "calls",
        _default("frozen"),
        lambda lab, case: f"{listed(case.usage.frozen)} frozen (requires_grad=False)",
        _freezings,
        lambda lab, case: [case.but(frozen=(name,)) for name in case.usage.frozen],
    ),
    Axis(
        "omitted",
        "calls",
        _default("omitted"),
        lambda lab, case: f"None for {listed(case.usage.omitted)}",
        _omissions,
        lambda lab, case: [case.but(omitted=(name,)) for name in case.usage.omitted],
    ),
    Axis(
        "gradients",
        "calls",
        _default("gradient_exponent", "infinite_gradient"),
        _gradient_words,
        _gradient_sizes,
    ),
    Axis(
        "inference_mode",
        "calls",
        _default("inference_mode"),
        _words("torch.inference_mode"),
        lambda lab, base: [_inference(lab, base).but(inference_mode=True)],
    ),
    Axis("eval", "calls", _default("eval_mode"), _words("eval mode"), _eval_mode),
    Axis(
        "no_grad",
        "calls",
        lambda lab, case: case if case.usage.inference_mode else case.but(no_grad=False),
        _words("inference, under no_grad"),
        lambda lab, base: [_inference(lab, base)],
    ),
    Axis(
        "sequence",
        "calls",
        _default("sequence"),
        lambda lab, case: SEQUENCES[case.usage.sequence or ""],
        _sequences,
    ),
    Axis(
        "stream",
        "calls",
        _default("side_stream"),
        _words("a current stream other than the default"),
        _side_stream,
    ),
    Axis(
        "autocast",
        "calls",
        _default("autocast"),
        _words("autocast to {case.autocast_dtype}"),
        lambda lab, base: [_master_weights(lab, base).but(autocast=True)] * (base.dtype in cases.DTYPES),
    ),
    Axis(
        "parameter_dtype",
        "calls",
        _default("parameter_dtype"),
        _words("{usage.parameter_dtype} parameters (weights) with {case.dtype} input"),
        lambda lab, base: [_master_weights(lab, base)],
    ),
    Axis(
        "layout",
        "layouts",
        _default("layout"),
        _words("a strided input ({recipe.layout})"),
        lambda lab, base: [base.but(layout=layout) for layout in lab.profile.layouts],
    ),
    Axis(
        "repeat",
        "",
        lambda lab, case: case.but(repeat=False),
        _words("a second call"),
        repeats,
        is_worth_a_compile=False,
    ),
    Axis(
        "config",
        "configs",
        lambda lab, case: case.but(config=None, autotune=False),
        config_words,
        lambda lab, base: each_config(lab, base) if base == lab.base else [],
        lambda lab, case: each_config(lab, case.but(autotune=False)) if case.autotune else [],
        is_worth_a_compile=False,
    ),
    Axis("example", "inputs", _first_example, _words("example {recipe.item} of the list")),
    Axis("nan", "inputs", _default("nan_row"), _words("a NaN in another row")),
    Axis("eps", "inputs", lambda lab, case: case.but(eps=lab.base.eps), _words("eps {case.eps:g}")),
    Axis(
        "number",
        "inputs",
        lambda lab, case: lab.variant(case, number=None),
        _words("{recipe.number[0]} = {recipe.number[1]:g}"),
    ),
    Axis("offset", "inputs", _default("gradient_offset"), _words("upstream gradients with an offset")),
    Axis("values", "inputs", _plain_values, _value_words),
    Axis(
        "rank",
        "inputs",
        _usual_rank,
        lambda lab, case: f"an input of rank {len(case.shape)}",
        is_worth_a_compile=False,
    ),
    Axis("sizes", "inputs", _usual_sizes, _size_words),
    Axis(
        "dtype",
        "inputs",
        lambda lab, case: case.but(dtype=lab.base.dtype),
        _words("{case.dtype} input"),
        is_worth_a_compile=False,
    ),
)
BY_NAME = {axis.name: axis for axis in AXES}
