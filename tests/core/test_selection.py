"""The selector: its properties on made-up devices, its overrides, its log and its fallbacks."""

import logging
import runpy
import warnings
from dataclasses import fields, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint

import te_attn
from te_attn import NoBackendError, backends, use_backend
from te_attn._core.device import made_up_device
from te_attn._core.options import BIAS_TYPES, FORMATS, MASK_TYPES
from te_attn._core.problem import Problem
from te_attn._core.rules import BACKENDS
from te_attn._core.selection.selector import select
from te_attn._core.selection.settings import SWITCHES, Settings
from te_attn._torch import devices
from te_attn._torch.backends.unfused import UnfusedBackend
from te_attn._torch.selection import choices
from te_attn._torch.selection.choices import choose

ARCHITECTURES = [70, 72, 75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121]
made_up_devices = st.builds(
    made_up_device,
    st.sampled_from(["cpu", *(f"sm{arch}" for arch in ARCHITECTURES)]),
    st.sampled_from([0, 90100, 91000, 91900, 92500]),
)
switches = st.frozensets(st.sampled_from(sorted(SWITCHES)))


@st.composite
def problems(draw):
    def one(*values):
        return draw(st.sampled_from(values))

    tensor_format, bias_type = one(*FORMATS), one(*BIAS_TYPES)
    is_packed, has_bias = tensor_format == "thd", bias_type.endswith("scale_bias")
    mask_type = one(*(kind for kind in MASK_TYPES if "padding" in kind or not is_packed))
    dtype, head_qk = one("bfloat16", "float16", "float32"), one(8, 20, 64, 72, 128, 192, 256, 512)
    seq_q, seq_kv, needs_grad = one(1, 100, 4096), one(1, 100, 4096), one(True, False)
    padding = one("cu_seqlens", "cu_seqlens" if is_packed else "mask")
    return Problem(
        dtype=dtype,
        batch=2,
        heads=8,
        kv_heads=one(8, 2, 1),
        head_qk=head_qk,
        head_v=one(head_qk, 128),
        seq_q=seq_q,
        seq_kv=seq_kv,
        tokens_q=2 * seq_q * is_packed,
        tokens_kv=2 * seq_kv * is_packed,
        q_format=tensor_format,
        kv_format=tensor_format,
        layout="_".join([tensor_format] * 3),
        mask_type=mask_type,
        padding=padding if "padding" in mask_type else "none",
        window=one((-1, 0), (31, 0)) if "causal" in mask_type else one((-1, -1), (31, 31)),
        bottom_right="bottom_right" in mask_type,
        softcap=one(0.0, 30.0),
        bias_type=bias_type,
        bias_shape=(one(1, 2), one(1, 8), seq_q, seq_kv) if has_bias else (),
        bias_dtype=dtype if has_bias else "",
        has_sink=one(False, True),
        dropout=one(0.0, 0.1) * needs_grad,
        needs_grad=needs_grad,
        needs_bias_grad=needs_grad and has_bias,
        deterministic=one(False, True),
    )


def refusals_of(problem, device, chosen=Settings()):  # noqa: B008
    try:
        return select(problem, device, chosen).refusals
    except NoBackendError as error:
        return error.refusals


@given(problems(), made_up_devices)
def test_a_full_build_runs_everything_and_accounts_for_every_backend(problem, device):
    selection = select(problem, device, Settings())
    assert selection == select(replace(problem), replace(device), Settings())
    assert selection.refusals.keys() == BACKENDS.keys() and selection.reason
    assert set(selection.eligible) == {name for name, why in selection.refusals.items() if not why}
    assert selection.backend == selection.eligible[0] and "unfused" in selection.eligible
    assert all(reason in str(selection) for why in selection.refusals.values() for reason in why)


@given(problems(), made_up_devices)
def test_architecture_decides_whether_there_is_a_fast_path(problem, device):
    eligible = select(problem, device, Settings()).eligible
    fits = problem.dtype != "float64" and problem.head_qk <= 576 and problem.head_v <= 512
    if device.kind == "cuda" and device.arch < 80:
        assert eligible == ("unfused",)
    elif device.kind == "cuda":
        assert ("flash" in eligible) == fits


@settings(max_examples=60)
@given(problems(), made_up_devices, switches)
def test_a_switch_removes_its_backend_and_no_other(problem, device, disabled):
    plain = refusals_of(problem, device)
    for name, reasons in refusals_of(problem, device, Settings(disabled=disabled)).items():
        assert reasons == [f"{SWITCHES[name]}=0"] * (name in disabled) + plain[name]


@settings(max_examples=60)
@given(problems(), made_up_devices, switches, st.sampled_from(sorted(BACKENDS)))
def test_a_forced_backend_runs_or_raises(problem, device, disabled, name):
    forced = Settings(forced=name, disabled=disabled)
    if reasons := refusals_of(problem, device)[name]:
        with pytest.raises(NoBackendError) as raised:
            select(problem, device, forced)
        assert all(reason in str(raised.value) for reason in reasons)
    else:
        assert select(problem, device, forced).backend == name


@settings(max_examples=60)
@given(problems(), made_up_devices)
def test_a_backend_that_trains_also_infers(problem, device):
    training = refusals_of(replace(problem, needs_grad=True), device)
    inference = refusals_of(replace(problem, needs_grad=False, needs_bias_grad=False), device)
    assert all(training[name] for name in BACKENDS if inference[name])


PLAIN = Problem(
    dtype="bfloat16", batch=2, heads=4, kv_heads=4, head_qk=64, head_v=64, seq_q=64, seq_kv=64
)


def test_a_backend_that_is_not_built_says_how_to_get_it():
    bare = replace(made_up_device("sm86"), built=frozenset())
    for reasons in refusals_of(PLAIN, bare).values():
        assert any("TORCH_CUDA_ARCH_LIST=8.6" in reason for reason in reasons)


@pytest.fixture(autouse=True)
def _fresh_selector(monkeypatch):
    for variable in (*SWITCHES.values(), "NVTE_DEBUG", "NVTE_DEBUG_LEVEL"):
        monkeypatch.delenv(variable, raising=False)
    choices.reset()
    yield
    choices.reset()


class StandIn(UnfusedBackend):
    """Right, but with a dropout pattern of its own, and fails where it is told to."""

    name = "stand_in"

    def __init__(self):
        self.calls, self.errors = [], {}

    def _enter(self, direction, inputs):
        self.calls.append(direction)
        if direction in self.errors:
            raise self.errors[direction]
        return inputs if inputs.seed is None else inputs._replace(seed=inputs.seed + 1)

    def forward(self, problem, inputs, outputs):
        super().forward(problem, self._enter("forward", inputs), outputs)

    def backward(self, problem, inputs, *rest):
        super().backward(problem, self._enter("backward", inputs), *rest)


@pytest.fixture
def stand_in():
    backends.register(backend := StandIn())
    yield backend
    backends.unregister(backend.name)


@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(16, 2, 4, 8, requires_grad=True)


def chosen(module, x):
    module(x, x, x)
    return module.last_selection.backend


def test_overrides_nest_and_act_at_the_next_call(stand_in, x, monkeypatch):
    free = te_attn.DotProductAttention(4, 8)
    pinned = te_attn.DotProductAttention(4, 8, backend="unfused")
    assert free.last_selection is None and chosen(free, x) == "stand_in"
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    assert chosen(free, x) and free.last_selection.refusals["unfused"] == ["NVTE_UNFUSED_ATTN=0"]
    assert chosen(pinned, x) == "unfused"
    with use_backend("stand_in"):
        with use_backend("Unfused"):
            assert chosen(free, x) == "unfused"
        assert chosen(pinned, x) == "stand_in"
    assert chosen(pinned, x) == "unfused"


def test_with_every_backend_off_the_error_gives_each_reason(x, monkeypatch):
    for variable in SWITCHES.values():
        monkeypatch.setenv(variable, "0")
    with pytest.raises(
        ValueError, match=r"^No dot product attention backend is available"
    ) as raised:
        te_attn.attention(x, x, x)
    assert all(f"{variable}=0" in str(raised.value) for variable in SWITCHES.values())


def test_bad_override_is_named(x, monkeypatch):
    with pytest.raises(ValueError, match=r"'cudnn'.*'unfused'"), use_backend("cudnn"):
        pass
    monkeypatch.setenv("NVTE_FLASH_ATTN", "off")
    with pytest.raises(ValueError, match="NVTE_FLASH_ATTN is 'off'"):
        te_attn.attention(x, x, x)


def test_either_switch_asks_for_determinism(x, monkeypatch):
    module = te_attn.DotProductAttention(4, 8)
    seen = []
    for variable, flag in (("1", False), ("0", False), ("1", True)):
        monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", variable)
        torch.use_deterministic_algorithms(flag)
        try:
            module(x, x, x)
        finally:
            torch.use_deterministic_algorithms(False)
        seen.append(module.last_selection.problem.deterministic)
    assert seen == [False, True, True]


@pytest.mark.parametrize(("debug", "level"), [(0, 2), (1, 0), (1, 1), (1, 2)])
def test_log_has_transformer_engines_lines_once(x, monkeypatch, capsys, debug, level):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setenv("NVTE_DEBUG", str(debug))
    monkeypatch.setenv("NVTE_DEBUG_LEVEL", str(level))
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    te_attn.attention(x, x, x)
    te_attn.attention(x, x, x)
    log = capsys.readouterr().err
    info = "[INFO     | DotProductAttention]: Running with UnfusedDotProductAttention backend\n"
    assert log.count(info) == (debug * level > 0)
    for line in (
        "Running with config={'te_attn_version'",
        "Disabling FlashAttention due to NVTE_FLASH_ATTN=0\n",
        "Available backends = {FlashAttention=False, FusedAttention=False, "
        "UnfusedDotProductAttention=True}\n",
        "Selected backend = UnfusedDotProductAttention.\n",
    ):
        assert log.count(f"[DEBUG    | DotProductAttention]: {line}") == (debug * level > 1)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_falling_to_unfused_on_a_gpu_warns_once_with_the_reasons(monkeypatch, dtype):
    monkeypatch.setattr(devices, "describe", lambda device: made_up_device("sm86"))
    gpu, wide = torch.device("cuda", 0), replace(PLAIN, dtype=dtype, head_qk=1024, head_v=1024)
    with pytest.warns(UserWarning, match="unfused") as caught:
        selections = [choose(replace(wide, seq_q=n), gpu, Settings()) for n in (64, 65)]
    assert len(caught) == 1 and str(selections[0]) in str(caught[0].message)
    choices.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        choose(replace(PLAIN, dtype="float32", head_qk=512, needs_grad=True), gpu, Settings())
        choose(wide, gpu, Settings(forced="unfused"))
        choose(wide, gpu, Settings(disabled=frozenset({"flash", "fused"})))


@pytest.mark.parametrize("changes", [{"dtype": "float32"}, {"head_v": 264, "needs_grad": True}])
def test_flash_without_nvrtc_refuses_only_what_it_would_compile(changes):
    gpu = made_up_device("sm86")
    gpu = replace(gpu, built=gpu.built - {"flash_nvrtc"})
    assert "NVRTC" in refusals_of(replace(PLAIN, **changes), gpu)["flash"][0]
    assert not refusals_of(replace(PLAIN, head_qk=576, head_v=512), gpu)["flash"]


def gradient(function, x):
    torch.manual_seed(1)
    return torch.autograd.grad(function(x, x, x).square().sum(), x)[0]


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_failed_plan_moves_to_the_next_backend_once(stand_in, x, direction):
    module = te_attn.DotProductAttention(4, 8)
    expected = gradient(module, x)
    stand_in.calls, stand_in.errors = [], {direction: backends.PlanError("no engine")}
    with pytest.warns(UserWarning, match="in place of stand_in.*no engine") as caught:
        for _ in range(3):
            torch.testing.assert_close(gradient(module, x), expected, atol=1e-4, rtol=1e-4)
    assert len(caught) == stand_in.calls.count(direction) == 1
    assert "no engine" in module.last_selection.refusals["stand_in"][0]
    with use_backend("stand_in"), pytest.raises(NoBackendError, match="no engine"):
        gradient(module, x)


def test_failed_backward_plan_is_an_error_where_another_backend_would_drop_otherwise(stand_in, x):
    stand_in.errors = {"backward": backends.PlanError("no engine")}
    with pytest.raises(NoBackendError, match="no engine"):
        gradient(te_attn.DotProductAttention(4, 8, attention_dropout=0.5), x)


def test_other_exceptions_pass_through_and_change_nothing(stand_in, x):
    module = te_attn.DotProductAttention(4, 8)
    stand_in.errors = {"forward": torch.OutOfMemoryError("full")}
    with pytest.raises(torch.OutOfMemoryError):
        module(x, x, x)
    stand_in.errors = {}
    assert chosen(module, x) == "stand_in"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_reruns_dropout_on_the_backend_that_first_ran_it(stand_in, x, reentrant, device):
    module = te_attn.DotProductAttention(4, 8, attention_dropout=0.5)

    def two_layers(wrap):
        torch.manual_seed(1)
        leaf = x.detach().to(device).requires_grad_()
        with use_backend("unfused"):
            hidden = wrap(module, leaf, leaf, leaf).view(x.shape)
        wrap(module, hidden, hidden, hidden).square().sum().backward()
        return leaf.grad

    torch.testing.assert_close(
        two_layers(lambda *arguments: checkpoint(*arguments, use_reentrant=reentrant)),
        two_layers(lambda function, *arguments: function(*arguments)),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_checkpoint_may_rerun_on_another_backend(stand_in, x, device):
    x, mask = x.to(device).bfloat16(), torch.eye(16, dtype=torch.bool, device=device)
    attend = partial(te_attn.attention, attention_mask=mask, attn_mask_type="arbitrary")
    with use_backend("flash"):
        expected = gradient(attend, x)
        out = checkpoint(attend, x, x, x, use_reentrant=False)
    got = torch.autograd.grad(out.square().sum(), x)[0]
    assert (got - expected).norm() < 0.02 * expected.norm()
    assert stand_in.calls == ["forward"]


def test_use_backend_reaches_a_checkpoints_rerun_on_the_cpu(stand_in, x):
    with use_backend("unfused"):
        checkpoint(te_attn.attention, x, x, x, use_reentrant=True).sum().backward()
    assert not stand_in.calls


def test_registry_guards_its_names(stand_in):
    with pytest.raises(ValueError, match="taken"):
        backends.register(StandIn())
    with pytest.raises(TypeError, match="instance"):
        backends.register(StandIn)
    with pytest.raises(ValueError, match="registered backends"):
        backends.unregister("flash")


def test_the_documented_backend_is_right(x):
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/custom_backend.py"))
    module = te_attn.DotProductAttention(4, 8, attn_mask_type="no_mask")
    expected = gradient(module, x)
    backends.register(example["EinsumBackend"]())
    try:
        torch.testing.assert_close(gradient(module, x), expected, atol=1e-4, rtol=1e-4)
        assert module.last_selection.backend == "einsum"
        module(x, x, x, attn_mask_type="causal")
        assert module.last_selection.refusals["einsum"] == [
            "it does not declare the feature 'window'"
        ]
    finally:
        backends.unregister("einsum")


def test_feature_that_a_backend_does_not_declare_is_refused(stand_in, x):
    module = te_attn.DotProductAttention(4, 8, softcap=5.0)
    assert chosen(module, x) == "stand_in"
    stand_in.features = {"window", "gradient"}
    choices.revise()
    assert chosen(module, x) == "flash"
    refusals = module.last_selection.refusals["stand_in"]
    assert refusals == ["it does not declare the feature 'softcap'"]


def test_backend_that_declares_nothing_is_refused_a_newer_feature(stand_in):
    stand_in.refusals = lambda *_: []
    problem = replace(PLAIN, other_operands=(("gate", "float32"),))
    refusals = refusals_of(problem, made_up_device("sm90"))
    assert all("it does not declare the feature 'gate'" in reasons for reasons in refusals.values())


def test_every_field_of_a_problem_is_a_size_or_makes_a_feature():
    """A field that is neither would be ignored, with no error, by a backend older than it is."""
    details = {"dtype", "batch", "heads", "head_qk", "seq_q", "seq_kv", "tokens_q", "tokens_kv"}
    details |= {"layout", "has_gaps", "scale", "bias_shape", "bias_dtype", "slopes_per_sequence"}
    details |= {"head_offset", "batch_offset", "higher_order", "captured_gradients", "fp8"}
    texts = {"q_format": "thd", "kv_format": "paged", "mask_type": "arbitrary", "padding": "mask"}
    others = {"window": (3, 0), "bias_type": "alibi", "other_operands": (("gate", "float32"),)}
    assert not PLAIN.features
    for name in (field.name for field in fields(Problem) if field.name not in details):
        assert replace(PLAIN, **{name: (texts | others).get(name, 1)}).features, name
