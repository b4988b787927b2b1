"""The words for each kind of fault that the engine names, and for each clue that it goes by."""

from collections.abc import Callable

from normlab.core import cases
from normlab.core.cures import cure_named
from normlab.core.finding import Kind, listed
from normlab.core.measurement import Reason
from normlab.engine.kinds import Clue
from normlab.engine.shrinking import Shrunk

KEEP_OUT = "Keep the call out of the compiler, with torch.compiler.disable or torch.library.custom_op."
_KINDS = (
    Kind(
        "target-error",
        "The target's own code fails, and not because it refuses this input.",
        "Fix the line that is named. If the case is not meant to be supported, raise an error that says so.",
    ),
    Kind(
        "out-of-bounds",
        "A load or store leaves its tensor's storage. What happens then depends on what lies beside it: "
        "nothing, a wrong result elsewhere, or an illegal access.",
        "Give that access a mask that covers the end of the row and the last row.",
    ),
    Kind(
        "stream-ignored",
        "A launch goes to another stream than the current one, so it races with its neighbours, and a CUDA "
        "graph is captured without it.",
        "Launch on the current stream: at::cuda::getCurrentCUDAStream() in C++, or "
        "torch.cuda.current_stream() in Python.",
    ),
    Kind(
        "unrepeatable",
        "A race, residue from autotuning, or a cache that outlives its input.",
        "Zero accumulators before every launch (reset_to_zero under autotune), give each output one writer "
        "or use an atomic, and cache nothing that depends on a tensor's values.",
    ),
    Kind(
        "shared-state",
        "Calls disturb each other, through a reused buffer, tensors saved outside ctx, or a cached copy of "
        "an input.",
        "Allocate outputs in each call, keep what backward needs in ctx.save_for_backward, leave it as it "
        "is, and read the parameters afresh every time.",
    ),
    Kind(
        "strides-ignored",
        "A tensor is taken for dense when it is not.",
        "Pass that operand's strides to the kernel, or call .contiguous() on it first. A dimension of size "
        "1 may have any stride even then, and a view may start anywhere in its storage.",
    ),
    Kind(
        "input-overwritten",
        "The kernel uses one of its inputs as room for a result.",
        "Write to a new tensor. A residual connection or a second backward still needs the old values. If "
        "it is meant, allow this kind.",
    ),
    Kind(
        "special-case",
        "Other calls are right, and the target is wrong under this condition.",
        "Find what the condition changes: a branch, a block size, a cast, or terms that cancel. Fix that, or "
        "make it raise.",
    ),
    Kind(
        "degenerate-input",
        "An edge case takes a path that the general formula does not cover.",
        "Never divide by a weight or by a bare variance, and return zeros for dw and db when there are no "
        "rows.",
    ),
    Kind(
        "index-overflow",
        "An offset is too narrow for the tensor, or the grid is larger than the GPU allows.",
        "Cast the row index to tl.int64 before multiplying, and put the rows on the grid's first axis.",
    ),
    Kind(
        "unwritten-memory",
        "Part of an output, or of a buffer of partial sums, is never written.",
        "Make the grid and the masks cover every element (round up with triton.cdiv), and zero any buffer "
        "that some programs may leave alone.",
    ),
    Kind(
        "padding-in-variance",
        "Lanes past the end of the row are counted in a sum or a maximum, such as a norm's statistics.",
        "Give those lanes a neutral value with tl.where just before the reduction, and divide by the width, "
        "not by the block size.",
    ),
    Kind(
        "cancellation",
        "The variance is taken from the raw sum of squares, so a large mean cancels its digits.",
        "Take off the mean first and then square, or use Welford's update.",
    ),
    Kind(
        "narrow-intermediate",
        "Statistics, squares or sums are held in 16 bits.",
        "Widen to fp32 on loading, keep statistics and partial sums in fp32, and round once, at the end.",
    ),
    Kind(
        "gradient-missing",
        "The backward returns None for an input that the result depends on, so that input silently never "
        "trains.",
        "Return that gradient. If an example's input is a constant, set requires_grad on only the tensors "
        "that train.",
    ),
    Kind(
        "gradient-reduction",
        "Rows are lost, or counted twice, when dw and db are summed.",
        "Check the last, partial block of rows, the number of partial sums that are added up, and that "
        "every leading dimension is flattened.",
    ),
    Kind(
        "gradient-formula",
        "The backward is not the derivative of the forward.",
        "Derive that gradient again, term by term, and check that forward leaves intact what it saves. If "
        "an output is meant to pass no gradient back, detach it in the reference too.",
    ),
    Kind(
        "other-convention",
        "The target computes a different formula, and computes it well.",
        "If that is meant, allow this kind, and convert the parameters and eps when you swap it in. If not, "
        "use the biased variance, add the given eps inside the root, and scale by the weight as it is.",
    ),
    Kind(
        "miscompiled",
        "The compiler changed what the program computes, though every launch is still there.",
        "Report it to PyTorch with the reproducer script, unless the target itself branches on being "
        "compiled.",
    ),
    Kind(
        "differs",
        "On the same inputs, a module gives something else than the reference's, by more than rounding.",
        "Compare its settings and its weights with the reference's. normlab.check(finding) tries it with "
        "other sizes and values.",
    ),
    Kind(
        "unexplained",
        "The result is wrong, and no way of calling, size or value is to blame.",
        "Start from the lines or the case above, and compare its tensors with normlab.tensors(finding.case).",
    ),
)
KINDS = {kind.name: kind for kind in _KINDS}
_SEQUENCES = {
    cases.OVERLAPPING: "Three forwards run on different values, as in a model of three layers, and then "
    "their backwards. The middle call is wrong, though it is right alone.",
    cases.UPDATED: "A call is made, its tensors are updated in place, as by an optimiser, and it is made "
    "again. The second call is wrong, though it is right on new tensors. Fused optimisers do not change a "
    "parameter's _version.",
    cases.AFTER_INFERENCE: "A call under no_grad comes first, as in validation or reentrant checkpointing. "
    "The training call that follows with the same parameters is wrong, though it is right alone.",
    cases.AFTER_OTHER_SIZES: "Calls with other sizes come first, as with sequences of varying length. The "
    "last call is wrong, though it is right alone, so something that depends on a size was kept.",
    cases.IN_A_MODEL: "It lies between two other layers, and takes two steps with the same parameters. The "
    "second is wrong, though one call alone is right.",
    cases.SECOND_BACKWARD: "Backward runs twice with retain_graph=True, as for two losses. The second is "
    "wrong, so the first changed something that forward had saved.",
    cases.OTHER_NUMBERS: "Calls with other float arguments come first, and one of their values was kept.",
}


def _convention(clue: Clue, shrunk: Shrunk) -> str:
    variant = clue.facts["variant"]
    other_op = (
        "RMSNorm in place of LayerNorm" if shrunk.case.op == "layer_norm" else "LayerNorm in place of RMSNorm"
    )
    departures = [
        (variant.swap_centring, other_op),
        (variant.unbiased, "a variance over n - 1"),
        (variant.eps == 0, "eps ignored"),
        (variant.eps, f"eps fixed at {variant.eps or 0:g}"),
        (variant.eps_outside, "eps outside the root"),
        (variant.eps_as_floor, "eps as a floor for the variance"),
        (variant.gain_offset, "a gain of 1 + weight"),
        (variant.ignore_weight, "the weight ignored"),
        (variant.ignore_bias, "the bias ignored"),
    ]
    return f"y fits {listed(words for applies, words in departures if applies)}, to rounding."


def _stray(clue: Clue, shrunk: Shrunk) -> str:
    first, *others = clue.facts["strays"]
    text = f"In {first.kernel}, the {first.fact('access')} at `{first.place.code}` leaves its tensor."
    return text + "".join(
        f" So does the {each.fact('access')} at {each.place.location}." for each in others[:3]
    )


def _missing(clue: Clue, shrunk: Shrunk) -> str:
    missing = shrunk.failure.because(Reason.MISSING)
    others = listed(name for name in shrunk.failure.gradients if name not in missing)
    though = f"it does for {others}" if others else "the output requires gradients"
    return f"nothing comes back for {listed(missing)}, though {though}."


def _formula(clue: Clue, shrunk: Shrunk) -> str:
    outputs = clue.facts["outputs"]
    through = f"through {listed(outputs)}" if outputs else "only when several outputs receive one"
    return f"Every output is right. The gradient in {listed(shrunk.failure.faulty)} goes wrong {through}."


def compiled_words(stage: str, cure: str | None) -> str:
    cured = (
        f"It is right with {cure_named(cure).words}."
        if cure
        else "None of the changes that were tried cures it."
    )
    stage += ", which is AOTAutograd and its partitioner" * (stage == "aot_eager")
    return (
        f"It is right in eager, and no launch is missing. The first stage that goes wrong is {stage}. {cured}"
    )


def _counted(clue: Clue, shrunk: Shrunk) -> str:
    counts = [f"{each:g}" for each in clue.facts["counts"]]
    return f"y is right. A sum over {len(counts)} rows counts them {', '.join(counts)} times."


_CLUES: dict[str, str | Callable[[Clue, Shrunk], str]] = {
    "wraps": "The example reaches over more than 2,147,483,648 elements, and an offset is computed in 32 "
    "bits.",
    "stray": _stray,
    "race": "In {race.kernel}, programs race on the same elements: in another order they give another "
    "result.",
    "overwrite": lambda clue, shrunk: f"The call changed {listed(clue.facts['names'])}.",
    "compiled": lambda clue, shrunk: compiled_words(**clue.facts),
    "compiled-condition": "It is right in eager, and no launch is missing. The first stage that goes wrong "
    "is {stage}.",
    "varies": "The same call, made again, differs by more than rounding.",
    "stale": "A freshly imported target gets plain input right, and one that has been called before does "
    "not.",
    "stream": "The same call is right on the default stream.",
    "sequence": lambda clue, shrunk: _SEQUENCES[clue.facts.get("sequence", shrunk.case.usage.sequence or "")],
    "layout": lambda clue, shrunk: (
        f"A dense copy of {str(shrunk.case.input.layout).rpartition(' ')[0]} cures it."
    ),
    "missing": _missing,
    "unwritten": "The result changes with what fresh memory holds.",
    "narrow": "The same values pass in fp32.",
    "formula": _formula,
    "filler": "It is right once the masked-off lanes are taken out of a reduction.",
    "narrow-line": "It is right once a line that rounds to 16 bits is run in fp32.",
    "convention": _convention,
    "small-weights": "It is gone with a weight of 1 and a bias of 0, and a weight of 0 spoils the "
    "gradients, as when backward rebuilds x from y.",
    "boundary": "It is right at {rows:,} rows, just short of {limit:,} {unit}.",
    "padding": "It is gone at a width where nothing is padded.",
    "cancellation": "It is gone at mean 0. In fp32 the error ratio grows from {ratios[0]:.3g} at mean "
    "{means[0]:g} to {ratios[1]:.3g} at mean {means[1]:g}.",
    "fits-16-bits": "Given fp32, every element of {tensor} still fits in 16 bits.",
    "rounded-statistics": "It matches a reference whose {parts} is rounded to {dtype}, even given fp32.",
    "counted": _counted,
    "other-rows": "y is right, and so are the sums at another row count.",
    "edge": "It is gone without {edge}.",
}


def clue_words(clue: Clue, shrunk: Shrunk) -> str:
    words = _CLUES.get(clue.name, "")
    return words.format(**clue.facts) if isinstance(words, str) else words(clue, shrunk)
