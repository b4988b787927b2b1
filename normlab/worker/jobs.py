"""What the worker can be asked to do. Each method takes and gives plain data."""

import os
import platform
import shutil
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import triton

from normlab.compare.tally import spacing
from normlab.core.cases import Case
from normlab.core.errors import UsageError
from normlab.core.evidence import CallSource
from normlab.core.measurement import Measurement
from normlab.ops.norm.binding import adapt
from normlab.ops.norm.comparing import pieces, rows_of
from normlab.ops.norm.formula import reference
from normlab.ops.norm.input_files import read_layers
from normlab.ops.norm.inputs import Inputs, torch_dtype
from normlab.worker import benchmark, measuring, training
from normlab.worker.calling import failure
from normlab.worker.internals import analysis, compiler, emulation
from normlab.worker.loading import load

KEPT_ELEMENTS = 2**23  # over all the cases whose tensors are kept for a closer look


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{next(names, platform.machine())}, {len(os.sched_getaffinity(0))} cores"


class Jobs:
    def __init__(self) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if self.device == "cpu":
            emulation.enable()
        compiler.configure()
        self.liger_folders: dict[str, str | None] = {}
        self._kept: OrderedDict[Case, tuple[Inputs, dict[str, torch.Tensor]]] = OrderedDict()

    def is_spoiled(self) -> bool:
        """After an illegal access, every later CUDA call in this process fails."""
        try:
            if self.device == "cuda":
                torch.cuda.synchronize()
        except RuntimeError:
            return True
        return False

    def environment(self) -> dict[str, Any]:
        on_gpu = self.device == "cuda"
        host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return {
            "device": torch.cuda.get_device_name() if on_gpu else "cpu",
            "processor": _processor(),
            "memory_bytes": torch.cuda.mem_get_info()[1] if on_gpu else host_memory,
            "kernels": "native" if on_gpu else "interpreted",
            "torch": str(torch.__version__),
            "triton": triton.__version__,
            "cuda": torch.version.cuda,
            "python": platform.python_version(),
            "fallback": analysis.installed_fallback(),
            "can_compile": on_gpu or shutil.which(os.environ.get("CXX", "g++")) is not None,
        }

    def _target(self, case: Case) -> Any:
        return load(case.target, case.op, self.liger_folders.get(case.target), case.fresh)

    def _run(self, case: Case) -> tuple[Measurement, Inputs, dict[str, torch.Tensor]]:
        measurement, inputs, outputs = measuring.measure(self._target(case), case, self.device)
        self._kept[case] = inputs, outputs
        while sum(kept.elements for kept in self._kept) > KEPT_ELEMENTS:
            self._kept.popitem(last=False)
        return measurement, inputs, outputs

    def _tensors(self, case: Case) -> tuple[Inputs, dict[str, torch.Tensor]]:
        return self._kept.get(case) or self._run(case)[1:]

    def measure(self, case: Case) -> Measurement:
        try:
            return self._run(case)[0]
        except UsageError:
            raise
        except Exception as error:
            return Measurement(case, {"y": failure(error)})

    def arrays(self, case: Case) -> dict[str, np.ndarray]:
        """Inputs, outputs and reference. numpy has no bf16, and float64 holds every value exactly."""
        inputs, outputs = self._tensors(case)
        expected = reference(rows_of(inputs, slice(None), torch.float64), case)
        true = {f"{name}_reference": expected[name].value for name in outputs}
        true = {name: value.view(case.shape) if value.ndim == 2 else value for name, value in true.items()}
        return {
            name: tensor.double().cpu().numpy() for name, tensor in (vars(inputs) | outputs | true).items()
        }

    def difference(self, first: Case, second: Case) -> dict[str, float]:
        """Between the y of each."""
        results = [self._tensors(case)[1]["y"] for case in (first, second)]
        largest, at, total, count = -1.0, torch.zeros(()), 0.0, 0
        for a, b in zip(*map(pieces, results), strict=True):
            difference = (a.double() - b.double()).abs().nan_to_num(torch.inf, torch.inf)
            total, count = total + difference.sum().item(), count + int(difference.count_nonzero())
            if difference.max() > largest:
                largest, at = difference.max().item(), a.abs().minimum(b.abs())[difference.argmax()]
        return {
            "max_diff": largest,
            "mean_diff": total / first.elements,
            "differing": count / first.elements,
            "at_value": at.item(),
            "spacing": spacing(at.double(), torch_dtype(first.dtype)).item(),
        }

    def spelling(self, case: Case) -> CallSource:
        return adapt(self._target(case), case, torch.empty(0, device=self.device)).spelling

    def loss_curve(self, case: Case, steps: int) -> list[float]:
        return training.loss_curve(self._target(case), case, self.device, steps)

    def times(self, case: Case, host: bool, turn: int) -> tuple[Measurement, dict[str, float]]:
        """`turn` only tells repeats apart, since the caller remembers answers."""
        try:
            return benchmark.checked_times(self._target(case), case, host)
        except UsageError:
            raise
        except Exception as error:
            return Measurement(case, {"y": failure(error)}), {}

    def layers(self, file: str, layer: str | None) -> list[dict[str, Any]]:
        return [
            {
                "layer": name or None,
                "shape": tuple(tensors["x"].shape),
                "eps": tensors["eps"].item() if "eps" in tensors else None,
                "largest": tensors["x"].abs().max().item(),
            }
            for name, tensors in read_layers(file, layer).items()
        ]
