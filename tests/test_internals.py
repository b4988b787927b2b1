"""The private names that normlab relies on, and the CPU's stand-in for a GPU."""

import pkgutil

import pytest
import torch
import triton
import triton.language as tl

from normlab.hooks import analysis
from normlab.worker import memory

pytestmark = pytest.mark.any_device
PRIVATE_NAMES = [
    "torch._dynamo:maybe_mark_dynamic",
    "torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply",
    "torch.cuda:_sleep",
    "torch.fx.passes.graph_transform_observer:GraphTransformObserver._check_disable_pass",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:tree_flatten_with_path",
    "torch._C:_dynamo.guards._empty_strided_cpu",
    "torch._C:_dynamo.guards._empty_strided_cuda",
    "torch._C:_DisableTorchDispatch",
    "torch._dynamo.device_interface:CpuInterface",
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "torch._higher_order_ops.triton_kernel_wrap:KernelSideTable.reset_table",
    "torch._dynamo.output_graph:SubgraphTracer.create_proxy",
    "torch._dynamo.symbolic_convert:InstructionTranslatorBase.call_function",
    "torch._dynamo.symbolic_convert:_import_module.cache_clear",
    "torch._dynamo.utils:counters",
    "torch._dynamo.variables:TensorVariable.method_attr_is_cuda",
    "torch._functorch.config:enable_autograd_cache",
    "torch._higher_order_ops.triton_kernel_wrap:generate_ttir",
    "torch._higher_order_ops.triton_kernel_wrap:get_mutated_tensors",
    "torch._higher_order_ops.triton_kernel_wrap:ttir_to_functions",
    "torch._inductor.scheduler:Scheduler.dead_node_elimination",
    "torch.fx.experimental.proxy_tensor:dispatch_trace",
    f"torch._higher_order_ops.triton_kernel_wrap:{analysis.ANALYSIS}",
    "torch._inductor.async_compile:AsyncCompile.triton",
    "torch._inductor.codecache:PyCodeCache.load",
    "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_user_defined_triton_kernel",
    "torch._inductor.config:cpp.vec_isa_ok",
    "torch._inductor.config:fx_graph_cache",
    "torch._inductor.graph:GraphLowering.save_output_code",
    "torch._inductor.cpp_builder:CppBuilder.build",
    "torch._inductor.cpp_builder:get_compiler_version_info",
    "torch._inductor.ir:BaseView",
    "torch._inductor.ir:MutableBox",
    "torch._inductor.ir:TensorBox",
    "torch._functorch.config:donated_buffer",
    "torch._guards:TracingContext.get",
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner.run",
    "torch._inductor.runtime.triton_heuristics:user_autotune",
    "torch.cuda:_lazy_init",
    "torch._library.custom_ops:OPDEFS",
    "torch.library:_defs",
    "torch.library:_scoped_library",
    "torch.utils._triton:has_triton",
    "triton.compiler.code_generator:ast_to_ttir",
    "triton.compiler.compiler:CompiledKernel._init_handles",
    "triton.compiler.compiler:ASTSource.make_ir",
    "triton.knobs:runtime.launch_enter_hook",
    "triton.language.standard:_elementwise_max",
    "triton.language.standard:_sum_combine",
    "triton.runtime.autotuner:Autotuner._bench",
    "triton.runtime.interpreter:InterpreterBuilder.cast_impl",
    "triton.runtime.interpreter:ReduceOps.apply_impl",
    "triton.runtime.interpreter:ScanOps.apply_impl",
    "triton.runtime.interpreter:_get_np_dtype",
    "triton.runtime.interpreter:_implicit_cvt",
    "triton.runtime.interpreter:_patch_lang",
    "triton.runtime.jit:mangle_type",
]


def test_no_private_name_has_moved():
    def has_moved(name):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return True
        return False

    assert not list(filter(has_moved, PRIVATE_NAMES)), (
        "update normlab/hooks and normlab/emulation for this release"
    )


def test_the_installed_fallback_is_told_from_its_behaviour():
    assert analysis.installed_fallback() == ("new" if torch.__version__ >= (2, 11) else "old")


@triton.jit
def _convert(X, Y, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + offsets, tl.load(X + offsets).to(Y.dtype.element_ty))


@triton.jit
def _multiply(X, Y, Z, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    x, y = tl.load(X + offsets), tl.load(Y + offsets)
    tl.store(Z + offsets, tl.where(x < y, x * y, x - y))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_equals_torchs(device, dtype):
    # Every bf16 value, with what lies just below, on and just above the tie after it.
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    x = (upper + torch.tensor([0, 0x7FFF, 0x8000, 0x8001], dtype=torch.int32)).view(torch.float32).to(device)
    y = torch.empty_like(x, dtype=dtype)
    _convert[(x.numel() // 4096,)](x, y, 4096)
    torch.testing.assert_close(y, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_bf16_arithmetic_equals_torchs(device):
    x, y = torch.randn(2, 1024, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)
    z = torch.empty_like(x)
    _multiply[(1,)](x, y, z, 1024)
    assert torch.equal(z, torch.where(x < y, x * y, x - y))


@triton.jit
def _count(COUNTS, BLOCK: tl.constexpr):
    tl.atomic_add(COUNTS + tl.arange(0, BLOCK) % 2, tl.full((BLOCK,), 1, tl.bfloat16))


def test_bf16_atomics_round_at_each_step(device):
    counts = torch.tensor([0, 250], device=device, dtype=torch.bfloat16)
    _count[(2,)](counts, 16)
    assert counts.tolist() == [16, 256]  # 256 + 1 rounds back to 256


def test_a_launch_leaves_the_language_as_it_was(device):
    before = [dict(vars(owner)) for owner in (tl, tl.core, tl.tensor)]
    x = torch.ones(16, device=device)
    _convert[(1,)](x, x, 16)
    assert all(
        vars(owner)[name] is value
        for owner, was in zip((tl, tl.core, tl.tensor), before, strict=True)
        for name, value in was.items()
    )


def test_every_way_to_allocate_gets_the_poison(device):
    like = torch.ones(3, 5, device=device)
    with memory.holding("nan", device):
        fresh = [
            torch.empty(7, device=device),
            torch.empty_like(like.t()),
            like.new_empty(2),
            torch.empty_strided((2, 2), (1, 2), device=device),
        ]
        zeros = torch.zeros(4, device=device)
    assert all(tensor.isnan().all() for tensor in fresh) and not zeros.any()
    assert fresh[1].stride() == like.t().stride()
