"""Loads and stores that leave their tensor, and unusual ones that do not."""

from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from helpers import with_block_pointers
from normlab.core.tracing import What
from normlab.emulation.checking import Trace, rehearsing, tracing

pytestmark = pytest.mark.any_device
on_cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="it is about the CPU emulation")


@contextmanager
def _on_copies(**options):
    found = Trace()
    with rehearsing(found, **options):
        yield found


@pytest.fixture(params=[lambda: tracing(Trace()), _on_copies], ids=["in place", "on copies"])
def checking(request):
    """The second is what `tracing` does on a GPU."""
    return request.param


@triton.jit
def _read(X, offsets, mask):
    return tl.load(X + offsets, mask)


@triton.jit
def _shifted_copy(X, Y, read_at, write_at, count):
    lanes = tl.arange(0, 128)
    values = _read(X, read_at + lanes, lanes < count)
    tl.store(Y + write_at + lanes, values, lanes < count)


@pytest.mark.parametrize("shift", [1, -1, 2**44, -(2**50)])
@pytest.mark.parametrize("access", ["load", "store"])
def test_a_stray_is_reported_once_at_its_line_and_the_call_goes_on(device, checking, access, shift):
    x, y = torch.ones(96, device=device), torch.zeros(96, device=device)
    shifts = (shift, 0) if access == "load" else (0, shift)
    with checking() as found:
        _shifted_copy[(3,)](x, y, *shifts, 96)
    (stray,) = found.noted(What.STRAY)
    assert (stray.kernel, stray.fact("access"), found.unchecked) == ("_shifted_copy", access, [])
    file, line = stray.place.location.split(":")
    assert file.endswith("test_bounds.py") and f"tl.{access}(" in stray.place.code
    assert Path(__file__).read_text().splitlines()[int(line) - 1].strip() == stray.place.code
    assert y[1:-1].eq(abs(shift) == 1).all()


def test_a_stray_into_another_argument_is_caught_and_does_no_harm(device, checking):
    x, y = torch.ones(96, device=device), torch.zeros(96, device=device)
    x[0] = 5
    with checking() as found:
        _shifted_copy[(1,)](x, y, 0, (x.data_ptr() - y.data_ptr()) // 4 + 1, 8)
    assert [stray.fact("access") for stray in found.noted(What.STRAY)] == ["store"] and x[1] == 1


@triton.jit
def _overreach(X):
    lanes = tl.arange(0, 16)
    tl.atomic_add(X + lanes, 1)
    tl.atomic_cas(X + 12, 0, 1)
    block = tl.make_block_ptr(X, (12,), (1,), (0,), (16,), (0,))
    tl.store(block, tl.load(block, boundary_check=(0,)))
    tl.store(X + lanes, tl.load(block), lanes < 12)


@with_block_pointers
def test_atomics_and_block_pointers_are_checked(device, checking):
    x = torch.zeros(12, dtype=torch.int32, device=device)
    with checking() as found:
        _overreach[(1,)](x)
    assert [stray.fact("access") for stray in found.noted(What.STRAY)] == ["store", "store", "store", "load"]
    assert x.eq(1).all()


@triton.jit
def _interleave(pair, descriptor):
    lanes = tl.arange(0, 16)
    descriptor.store([0], tl.load(tl.where(lanes % 2 == 0, pair.even, pair.odd) + lanes - 4))


def test_tuples_descriptors_selected_pointers_and_views_are_no_strays(device, checking):
    even, odd = torch.zeros(16, device=device), torch.ones(16, device=device)
    out = torch.full((12,), 7.0, device=device)
    with checking() as found:
        _interleave[(1,)](
            namedtuple("Pair", "even odd")(even[4:], odd[4:]), TensorDescriptor.from_tensor(out, [16])
        )
    assert not found.events and not found.unchecked and out.tolist() == [0, 1] * 6


@triton.jit
def _fill_each(TABLE):
    tl.store(tl.load(TABLE + tl.program_id(0)).to(tl.pointer_type(tl.float32)) + tl.arange(0, 4), 3.0)


def test_a_pointer_table_runs_and_is_said_to_be_unchecked(device, checking):
    tensors = [torch.zeros(4, device=device) for _ in range(2)]
    with checking() as found:
        _fill_each[(2,)](torch.tensor([tensor.data_ptr() for tensor in tensors], device=device))
    assert (
        not found.noted(What.STRAY) and "_fill_each" in found.unchecked[0] and torch.cat(tensors).eq(3).all()
    )


@triton.jit
def _clear_own_element(X):
    tl.store(X + tl.program_id(0), 0.0)


def test_a_long_launch_is_sampled_from_both_ends(device):
    x = torch.zeros(10**6, device=device)
    with _on_copies(seconds=0.5) as found:
        _clear_own_element[(10**6 + 1,)](x)
    assert found.noted(What.STRAY) and "only some of its programs" in found.unchecked[0]


@pytest.mark.gpu
def test_a_launch_that_skips_triton_is_said_to_be_unchecked():
    x = torch.zeros(96, device="cuda")
    built = _clear_own_element[(1,)](x)
    with tracing(Trace()) as found:
        built[(1, 1, 1)](x)
    assert "_clear_own_element" in found.unchecked[0]


@on_cpu_only
def test_unwatched_a_near_load_reads_nan_and_other_strays_are_illegal():
    x, y = torch.ones(96), torch.zeros(96)
    _shifted_copy[(1,)](x, y, 2, 0, 96)
    assert y[:94].eq(1).all() and y[94:].isnan().all()
    with pytest.raises(MemoryError, match=r"illegal memory access.*tl\.load"):
        _shifted_copy[(1,)](x, y, 2**40, 0, 96)
    with pytest.raises(MemoryError, match=r"illegal memory access.*tl\.store"):
        _shifted_copy[(1,)](x, y, 0, 2, 96)


@triton.jit
def _total(X, Out, Lock, HOW: tl.constexpr):
    row = tl.load(X + tl.program_id(0))
    if HOW == "atomic":
        tl.atomic_add(Out, row)
    elif HOW == "same value":
        tl.store(Out, tl.load(X))
    elif HOW == "last wins":
        tl.store(Out, row)
    elif HOW == "unused":
        tl.store(X + tl.program_id(0), tl.where(row > 0, 2 * row, tl.load(X)))
    elif HOW == "lock":
        while tl.atomic_cas(Lock, 0, 1) == 1:
            pass
        tl.store(Out, tl.load(Out) + row)
        tl.atomic_xchg(Lock, 0)
    else:
        tl.store(Out, tl.load(Out) + row)


@pytest.mark.parametrize("how", ["atomic", "same value", "unused", "lock", "last wins", "plain sum"])
def test_a_race_is_one_whose_order_changes_the_result(device, checking, how):
    x, out = torch.arange(1.0, 5.0, device=device), torch.zeros(1, device=device)
    with checking() as found:
        _total[(4,)](x, out, torch.zeros(1, dtype=torch.int32, device=device), how)
    races = found.noted(What.RACE)
    assert ["Out" in each.place.code for each in races] == [True] * (how in ("last wins", "plain sum"))


@triton.jit
def _total_by_atomics(X, Out, Copy, HOW: tl.constexpr):
    program, last = tl.program_id(0), tl.num_programs(0) - 1
    row = tl.load(X + program)
    if HOW == "first clears" and program == 0:
        tl.store(Out, 0.0)  # races
    if HOW == "own element":
        tl.store(Out + 1 + program, row)
        tl.atomic_add(Out + 1 + program, row)
    if HOW == "adds zero":
        tl.atomic_add(Out + 1 + tl.arange(0, 4), tl.where(tl.arange(0, 4) == program, row, 0.0))
        tl.store(Out + 1 + program, 2 * tl.load(Out + 1 + program))
    tl.atomic_add(Out, row)
    if HOW == "last scales" and program == last:
        tl.store(Out, 0.25 * row)  # races
    if HOW == "last reads" and program == last:
        tl.store(Copy, tl.load(Out))  # races
    if HOW == "unused":
        tl.store(Copy + program, tl.where(row == row, row, tl.load(Out)))
    if HOW == "beside it":
        tl.store(Out + 1, row)  # races
    if HOW == "same value":
        tl.store(Out + 1, tl.load(X))


RACING = ["first clears", "last scales", "last reads", "beside it"]


@pytest.mark.parametrize("how", [*RACING, "alone", "own element", "adds zero", "unused", "same value"])
def test_an_atomic_excuses_no_plain_access_to_its_tensor(device, checking, how):
    x = torch.tensor([1e8, -1e8, 1.0, 0.3], device=device)  # its sum depends on the order
    with checking() as found:
        _total_by_atomics[(4,)](x, torch.zeros(5, device=device), torch.zeros(4, device=device), how)
    lines = [each.place.location.rpartition(":")[2] for each in found.noted(What.RACE)]
    source = Path(__file__).read_text().splitlines()
    assert [source[int(line) - 1].endswith("# races") for line in lines] == [True] * (how in RACING)


@triton.jit
def _cleared_by_the_first(X, Out, Flag, ATOMIC: tl.constexpr, WAITS: tl.constexpr):
    program = tl.program_id(0)
    value = tl.load(X + program)
    if program == 0:
        tl.store(Out, 0)
        tl.debug_barrier()
        tl.atomic_xchg(Flag, 1)
    if WAITS == "on an atomic":
        while tl.atomic_add(Flag, 0) == 0:
            pass
    elif WAITS == "on a named result":
        seen = tl.atomic_max(Flag, 0)
        while seen == 0:
            seen = tl.atomic_max(Flag, 0)
    elif WAITS == "on a volatile load":
        while tl.load(Flag, volatile=True) == 0:
            pass
    elif WAITS == "on a load":
        while tl.load(Flag, cache_modifier=".cv") == 0:
            tl.debug_barrier()
    if ATOMIC == "max":
        tl.atomic_max(Out, value)
    else:
        tl.atomic_add(Out, value)


WAITS = ["on an atomic", "on a named result", "on a volatile load", "on a load"]


@on_cpu_only
@pytest.mark.parametrize("waits", ["never", *WAITS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
@pytest.mark.parametrize("atomic", ["add", "max"])
def test_only_a_wait_orders_a_store_before_the_atomics_of_others(device, checking, atomic, dtype, waits):
    x, flag = torch.arange(1, 5, device=device).to(dtype), torch.zeros(1, dtype=torch.int32, device=device)
    with checking() as found:
        _cleared_by_the_first[(4,)](x, x.new_zeros(1), flag, atomic, waits)
    assert [each.place.code for each in found.noted(What.RACE)] == ["tl.store(Out, 0)"] * (waits == "never")
