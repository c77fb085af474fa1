"""Flash beside other work: another stream's kernel, another thread, a green context."""

import statistics
import threading
import time

import pytest
import torch

import te_attn
from harness import Call, Case, make_data, run, targets

MASKS = {
    "full": {},
    "causal": {"mask_type": "causal"},
    "window": {"mask_type": "causal", "window": (2047, 0)},
    "padding": {"mask_type": "padding", "lengths_q": (8000,), "lengths_kv": (8000,)},
    "arbitrary": {"mask_type": "arbitrary", "mask_pattern": "blocks", "mask_axes": "11qk"},
}
# As a collective does: blocks too large to share a multiprocessor with one of flash's.
RESIDENT_KERNEL = """
extern "C" __global__ void stay(const volatile int* stop) {
  const long long start = clock64();
  while (!*stop && clock64() - start < 4000000000ll) __nanosleep(20000);
}
"""


def device_milliseconds(call):
    begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    time.sleep(0.02)  # so that each starts from the same temperature
    torch.cuda._sleep(10_000_000)  # the host gets ahead
    begin.record()
    call()
    end.record()
    end.synchronize()
    return begin.elapsed_time(end)


@pytest.mark.timing
@pytest.mark.parametrize("mask", MASKS)
@targets.on([targets.SM90])
def test_a_resident_kernel_costs_only_its_share(target, mask):
    target.require()
    case = Case(8192, 8192, 1, 32, 8, 128, 128, **MASKS[mask])
    stay = torch.cuda._compile_kernel(RESIDENT_KERNEL, "stay")
    stop = torch.zeros(1, dtype=torch.int32, device="cuda")
    with target.active():
        call = Call(case, make_data(case, "cuda"))

        def median_time():
            return statistics.median(device_milliseconds(call.raw) for _ in range(5))

        stop.fill_(0), call.raw()  # loading a kernel would wait for the resident one
        alone = median_time()
        with torch.cuda.stream(torch.cuda.Stream()):
            stay(grid=(8, 1, 1), block=(544, 1, 1), args=[stop], shared_mem=40 << 10)
        beside = median_time()
        stop.fill_(1)
    print(f"{mask}: {beside / alone:.3f} times as long beside 8 resident blocks")
    assert beside <= 1.1 * alone


@pytest.mark.timing
@targets.on([targets.SM90])
def test_other_threads_run_while_a_launch_waits(target):
    target.require()
    q = torch.randn(1, 256, 2, 64, dtype=torch.bfloat16, device="cuda")
    beats, done = [], threading.Event()

    def beat():
        while not done.wait(0.001):
            beats.append(time.perf_counter())

    thread = threading.Thread(target=beat)
    with target.active(), torch.no_grad():
        te_attn.attention(q, q, q)
        thread.start()
        torch.cuda._sleep(1_500_000_000)
        for _ in range(3000):  # more than the device's queue holds
            te_attn.attention(q, q, q)
    done.set()
    thread.join()
    assert torch.tensor(beats, dtype=torch.float64).diff().max() < 0.2


@targets.on(targets.FLASH_FAMILIES)
def test_a_green_context_stays_current(target):
    target.require()
    case = Case(1024, 1024, heads=16, kv_heads=16, train=False)
    data = make_data(case, "cuda")
    expected = run(case, target, data)["out"]
    torch.cuda.synchronize()
    context = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    out = run(case, target, data)["out"]
    torch.cuda.synchronize()
    context.pop_context()
    assert torch.equal(out, expected)
