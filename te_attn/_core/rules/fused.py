"""What the fused backend refuses, and why. cuDNN has the last word when a plan is built."""

from __future__ import annotations

from te_attn._core.capabilities import Capabilities, not_built
from te_attn._core.device import Device
from te_attn._core.problem import Problem
from te_attn._core.rules import fused_geometry as geometry
from te_attn._core.rules.fused_errata import ERRATA

OLDEST_CUDNN = 91002
MOST_SCRATCH_BYTES = 8 * 2**30
_LARGEST_SCALAR = 1e30  # leaves room in float32 for the scores that it multiplies or divides


def _version_name(version: int) -> str:
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _needs_cudnn(device: Device, version: int, feature: str) -> str | None:
    if 0 < device.cudnn_version < version:
        found = _version_name(device.cudnn_version)
        return f"{feature} needs cuDNN {_version_name(version)} or later, and torch has {found}"
    return None


def usable_device(problem: Problem, device: Device) -> str | None:
    if device.kind != "cuda":
        place = "the CPU" if device.kind == "cpu" else device
        return f"cuDNN needs a CUDA device, and the tensors are on {place}"
    if device.arch < 80:
        return f"cuDNN attention needs sm80 or later, and this GPU is sm{device.arch}"
    if reason := not_built("fused", device):
        return reason
    if not device.cudnn_version:
        return "torch has no cuDNN; install a CUDA build of torch"
    oldest = 91801 if device.arch >= 120 else OLDEST_CUDNN
    return _needs_cudnn(device, oldest, f"attention on sm{device.arch}")


def half_precision(problem: Problem, device: Device) -> str | None:
    if problem.dtype not in ("float16", "bfloat16"):
        return f"cuDNN takes float16 or bfloat16, not {problem.dtype}"
    return None


def head_size(problem: Problem, device: Device) -> str | None:
    for size in (problem.head_qk, problem.head_v):
        if size % 8 or size > 256:
            return f"cuDNN takes head sizes that are multiples of 8 up to 256, not {size}"
    return None


def backward_head_size(problem: Problem, device: Device) -> str | None:
    sizes = (problem.head_qk, problem.head_v)
    if not problem.needs_grad or max(sizes) <= 128 or device.arch // 10 == 9 or device.arch < 80:
        return None
    if device.arch // 10 == 10 and sizes == (192, 128):
        return _needs_cudnn(device, 91100, "training with head sizes 192 and 128")
    return f"on sm{device.arch} cuDNN trains with head sizes up to 128, not {max(sizes)}"


def positive_scale(problem: Problem, device: Device) -> str | None:
    if problem.scale <= 0:
        return f"cuDNN needs a positive softmax_scale, not {problem.scale}"
    return None


def float32_scalars(problem: Problem, device: Device) -> str | None:
    for name, value in (("softmax_scale", problem.scale), ("softcap", problem.softcap)):
        if value > 0 and not 1 / _LARGEST_SCALAR <= value <= _LARGEST_SCALAR:
            limits = f"{1 / _LARGEST_SCALAR:.0e} to {_LARGEST_SCALAR:.0e}"
            return f"cuDNN's float32 takes a {name} from {limits}, not {value}"
    return None


def launch_grid(problem: Problem, device: Device) -> str | None:
    for name, count in (("sequences", problem.batch), ("heads", problem.heads)):
        if count > geometry.LONGEST_GRID_AXIS:
            return f"cuDNN takes at most {geometry.LONGEST_GRID_AXIS} {name}, not {count}"
    return None


def packed_sequences(problem: Problem, device: Device) -> str | None:
    if not geometry.is_packed(problem):
        return None
    if device.arch >= 80 and not geometry.has_ragged_kernels(device.arch):
        return f"cuDNN's thd kernels serve sm90 to sm119, and this GPU is sm{device.arch}"
    if geometry.has_bias_operand(problem):
        return "thd is not supported together with a bias or mask tensor"
    return None


def unpaged_keys(problem: Problem, device: Device) -> str | None:
    return "a paged cache is not supported" if problem.kv_format == "paged" else None


def whole_sequences(problem: Problem, device: Device) -> str | None:
    if problem.has_offsets and (problem.window != (-1, -1) or problem.bias_type == "alibi"):
        return "cuDNN cannot shift a diagonal for a shard of a sequence"
    return None


def no_lse_gradient(problem: Problem, device: Device) -> str | None:
    if problem.returns_lse and problem.needs_grad:
        return "cuDNN has no gradient for the log-sum-exp"
    return None


def more_than_one_score(problem: Problem, device: Device) -> str | None:
    if problem.needs_grad and problem.seq_q == problem.seq_kv == 1:
        return "cuDNN has no backward for one query and one key"
    return None


def sink(problem: Problem, device: Device) -> str | None:
    if not problem.has_sink:
        return None
    if problem.seq_q == 1:
        return "cuDNN has no softmax sink for a single query"
    if problem.returns_max_logit:
        return "cuDNN would count the softmax sink in the max logit"
    if geometry.has_bias_operand(problem):
        return "cuDNN has no softmax sink together with a bias or mask tensor"
    return _needs_cudnn(device, 91800, "a softmax sink")


def alibi(problem: Problem, device: Device) -> str | None:
    if problem.slopes_per_sequence:
        return "cuDNN misreads ALiBi slopes that differ between sequences"
    if problem.bias_type == "alibi" and geometry.aligns_bottom_right(problem):
        return "cuDNN measures ALiBi's distances from the top left only"
    return None


def softcap_with_bias_gradient(problem: Problem, device: Device) -> str | None:
    if problem.softcap and problem.needs_bias_grad:
        return "cuDNN's bias gradient is wrong under softcap"
    return None


def bounded_memory(problem: Problem, device: Device) -> str | None:
    if not problem.needs_grad:
        return None
    plan = geometry.geometry_of(problem, device.arch, True)
    scratch: dict[str, int] = {}  # bytes for each head of each sequence
    if problem.needs_bias_grad or problem.deterministic:
        scratch["a value per score"] = 2 * plan.seq_q * plan.seq_kv
    if geometry.pads_packed_gradients(problem):
        grouped_keys = plan.seq_kv if plan.heads != plan.kv_heads else 0
        floats = plan.seq_q * plan.head_qk + grouped_keys * (plan.head_qk + plan.head_v)
        scratch["padded gradients, as a head size is no multiple of 16"] = 4 * floats
    total = plan.batch * plan.heads * sum(scratch.values())
    if total > MOST_SCRATCH_BYTES:
        return f"cuDNN's backward would need {total / 2**30:.0f} GiB for {' and '.join(scratch)}"
    return None


def determinism(problem: Problem, device: Device) -> str | None:
    if not (problem.deterministic and problem.needs_grad) or device.arch < 80:
        return None
    if problem.needs_bias_grad:
        return "cuDNN's bias gradient is not deterministic"
    if device.arch // 10 == 9:
        return None
    if device.arch // 10 != 10:
        return f"cuDNN has no deterministic backward on sm{device.arch}"
    if problem.dropout or geometry.has_bias_operand(problem) or problem.bias_type == "alibi":
        return f"on sm{device.arch} cuDNN's deterministic backward takes no dropout, bias or mask"
    return _needs_cudnn(device, 91801, f"a deterministic backward on sm{device.arch}")


def dropout_with_bias(problem: Problem, device: Device) -> str | None:
    both = problem.dropout and geometry.has_bias_operand(problem)
    if both and problem.needs_grad and device.arch >= 100:
        return f"on sm{device.arch} cuDNN cannot train with both dropout and a bias or mask tensor"
    return None


def custom_scores(problem: Problem, device: Device) -> str | None:
    if not geometry.needs_custom_scores(problem):
        return None
    feature = "ALiBi, softcap, or a bottom-right diagonal with a bias or dropout"
    return _needs_cudnn(device, 91600, feature)


class FusedCapabilities(Capabilities):
    name = "fused"
    rules = (
        usable_device,
        half_precision,
        head_size,
        backward_head_size,
        positive_scale,
        float32_scalars,
        launch_grid,
        packed_sequences,
        unpaged_keys,
        whole_sequences,
        no_lse_gradient,
        more_than_one_score,
        sink,
        alibi,
        softcap_with_bias_gradient,
        bounded_memory,
        determinism,
        dropout_with_bias,
        custom_scores,
        *ERRATA,
    )
