"""A GPU that other jobs have filled is the machine's fault, whichever library notices."""

import subprocess
import sys

import pytest
import torch

import normlab
from normlab import UsageError

QUICK = {"shape": "8,64", "modes": "eager", "dtypes": "fp32,bf16"}

# A library takes its own memory at its first call, so this needs a new process.
FIRST_CALLS_ON_A_FULL_GPU = """
import torch
from normlab.core.errors import HostError
from normlab.subjects.errors import raise_if_host

x = torch.randn(64, 64, device="cuda")
image, filters = x.view(1, 4, 32, 32), torch.randn(4, 4, 3, 3, device="cuda")
block = lambda size: torch.empty(size, dtype=torch.uint8, device="cuda")
room_for_results = [block(2**26), *(block(2**19) for _ in range(16))]
held, size = [], 2**36
while size >= 2**19:
    try:
        held.append(block(size))
    except torch.OutOfMemoryError:
        size //= 2
del room_for_results
for call in (lambda: x @ x, lambda: torch.conv2d(image, filters), lambda: torch.fft.fft(x)):
    try:
        call()
    except RuntimeError as error:
        try:
            raise_if_host(error)
            print("target", repr(error))
        except HostError:
            print("machine")
"""


def raising_in_bf16(message):
    def kernel(x, weight, bias, eps):
        if x.dtype == torch.bfloat16:
            raise RuntimeError(message)
        return torch.layer_norm(x, weight.shape, weight, bias, eps)

    return kernel


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUDA driver error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "Triton Error [HIP]:  Code: 2, Messsage: out of memory",
        "cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
    ],
)
def test_a_full_gpu_is_not_blamed_on_the_target(message):
    with pytest.raises(UsageError, match="this machine broke the run"):
        normlab.check(raising_in_bf16(message), **QUICK)


@pytest.mark.parametrize(
    "message",
    [
        "out of resource: shared memory, Required: 262144, Hardware limit: 232448",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
    ],
)
def test_with_memory_to_spare_the_target_is_blamed(message):
    results = normlab.check(raising_in_bf16(message), **QUICK)
    assert results.one(dtype="bf16").having("raised")


@pytest.mark.whole_gpu
@pytest.mark.gpu
def test_cublas_cudnn_and_cufft_on_a_full_gpu(request):
    if hasattr(request.config, "workerinput"):
        pytest.skip("fills the GPU, so it cannot run beside other tests")
    output = subprocess.check_output([sys.executable, "-c", FIRST_CALLS_ON_A_FULL_GPU], text=True)
    assert set(output.splitlines()) == {"machine"}
