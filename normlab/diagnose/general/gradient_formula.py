"""For a gradient that is wrong on plain input: sends a gradient back through one output at a time."""

from normlab.core.finding import Kind, listed
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.trials import Trials

KIND = Kind(
    "gradient-formula",
    cause="The backward is not the derivative of the forward.",
    remedy="Derive that gradient again, term by term, and check that forward leaves intact what it saves. If "
    "an output is meant to pass no gradient back, detach it in the reference too.",
)


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    spoiled = failure.having("wrong")
    if not spoiled or set(failure.faulty) - set(failure.gradients):
        return None
    plain = trials.run(
        failure.case.but(input=trials.base.input, shape=trials.base.shape, usage=trials.base.usage)
    )
    if set(plain.faulty) - set(plain.gradients) or not set(spoiled) & set(plain.having("wrong")):
        return None
    outputs = trials.profile.differentiable_outputs
    if len(outputs) > 1:
        outputs = tuple(name for name in outputs if trials.vary(plain, through=name).faulty)
    through = f"through {listed(outputs)}" if outputs else "only when several outputs receive one"
    return Explanation(f"Every output is right. The gradient in {listed(plain.faulty)} goes wrong {through}.")


DETECTOR = Detector(KIND, explain)
