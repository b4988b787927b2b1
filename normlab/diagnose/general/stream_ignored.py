"""Changes only the current stream, to one that lags behind the default stream."""

from normlab.core.cases import Case
from normlab.core.finding import Kind
from normlab.core.measurement import Measurement
from normlab.diagnose.detector import Detector, Explanation
from normlab.diagnose.general import unrepeatable
from normlab.diagnose.trials import Trials

KIND = Kind(
    "stream-ignored",
    cause="A launch goes to another stream than the current one, so it races with its neighbours, and a CUDA "
    "graph is captured without it.",
    remedy="Launch on the current stream: at::cuda::getCurrentCUDAStream() in C++, or "
    "torch.cuda.current_stream() in Python.",
)


def probes(trials: Trials) -> list[Case]:
    # The first call may wait for the GPU as it loads the kernel, so a second is judged too.
    return (
        [base.but(side_stream=True, repeat=True) for base in trials.bases] if trials.session.has_gpu else []
    )


def explain(failure: Measurement, trials: Trials) -> Explanation | None:
    if not failure.case.usage.side_stream or not failure.faulty:
        return None
    # A target that varies on the default stream too could pass one control by luck.
    varies = any(trials.run(case).faulty for case in unrepeatable.probes(trials))
    if varies or not trials.cures(failure, side_stream=False):
        return None
    return Explanation(
        "The same call is right on the default stream.", "a current stream other than the default"
    )


DETECTOR = Detector(KIND, explain, probes, shrinks=False)
