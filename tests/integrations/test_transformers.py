"""Small models with random weights give what they give under `eager`."""

import copy
import logging
from types import SimpleNamespace

import pytest
import torch
from small_models import SMALL

import te_attn

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.usefixtures("registered", "fresh_compiler"),
    # The tests spell things in the way that every supported release understands.
    pytest.mark.filterwarnings("ignore:`.*` is deprecated:FutureWarning"),
]

# Every token goes to all experts, so that rounding cannot change a route.
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "gemma2": {
        "head_dim": 32,
        "sliding_window": 9,
        "attn_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 20,
    },
    "gpt_oss": {
        "head_dim": 16,
        "sliding_window": 9,
        "num_local_experts": 8,  # with 2, the router bias's gradient is in effect a single number
        "num_experts_per_tok": 8,
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "v_head_dim": 32,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 32,
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
    },
}
each_family = pytest.mark.parametrize("family", FAMILIES)


class Rig:
    """One set of weights: exact (eager in float32), eager in the test's dtype, and ours."""

    def __init__(self, family, device="cpu", dtype=torch.float32, **changes):
        settings = {**SMALL, **FAMILIES.get(family, {}), **changes}
        config = transformers.AutoConfig.for_model(family, **settings)
        self.eager = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
        self.eager.to(device, dtype).eval()
        self.exact, self.ours = copy.deepcopy(self.eager).float(), copy.deepcopy(self.eager)
        self.ours.set_attn_implementation("te_attn")
        self.tokens = torch.randint(2, 96, (3, 24), device=device)

    def mask(self, side):
        lengths = torch.tensor([[24], [13], [5]], device=self.tokens.device)
        real = torch.arange(24, device=lengths.device) < lengths
        return real.flip(1) if side == "left" else real

    def check(self, compute):
        """Each result may be twice as far from exact as eager's is, plus a rounding floor."""
        results = (compute(model) for model in (self.exact, self.eager, self.ours))
        floor = 2e-5 if self.ours.dtype == torch.float32 else 1e-2
        for index, (exact, eager, ours) in enumerate(zip(*results, strict=True)):
            error, of_eager, size = (x.norm().item() for x in (ours - exact, eager - exact, exact))
            assert error <= 2 * of_eager + floor * size, f"result {index}, of {exact.shape}"


def training_step(model, tokens, real=None, **inputs):
    logits = model(tokens, use_cache=False, **inputs).logits.float()
    logits, targets = (logits, tokens) if real is None else (logits[real], tokens[real])
    model.zero_grad()
    torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten()).backward()
    return [logits, *(p.grad for p in model.parameters() if p.grad is not None)]


def training_steps(model, tokens, real=None, **inputs):
    """On a tensor of a few numbers, such as the sinks' gradient, one eager run can be lucky."""
    steps = [training_step(model, tokens.roll(shift), real, **inputs) for shift in range(0, 72, 18)]
    return [torch.stack(results) for results in zip(*steps, strict=True)]


@pytest.fixture
def never_dense(problems):
    yield
    assert problems
    assert not any(p.mask_type == "arbitrary" or p.has_bias_tensor for p in problems)


@pytest.mark.parametrize("side", ["left", "right"])
@each_family
def test_training_on_a_padded_batch(family, side, device, dtype, never_dense):
    rig = Rig(family, device, dtype)
    real = rig.mask(side)
    rig.check(lambda model: training_steps(model, rig.tokens, real, attention_mask=real))


def one_at_a_time(forward, lengths):
    def run(tokens, position_ids, **inputs):
        documents = (x.flatten().split(lengths) for x in (tokens, position_ids))
        logits = [
            forward(document[None], position_ids=positions[None], **inputs).logits[0]
            for document, positions in zip(*documents, strict=True)
        ]
        return SimpleNamespace(logits=torch.cat(logits).unflatten(0, tokens.shape))

    return run


@each_family
def test_training_on_packed_position_ids(family, device, dtype, never_dense):
    rig = Rig(family, device, dtype)
    rows = [[*range(10), *range(14)], [*range(24)], [*range(2, 5), 0, *range(20)]]
    positions = torch.tensor(rows, device=device)
    for model in (rig.exact, rig.eager):  # not every model's own mask follows the positions
        model.forward = one_at_a_time(model.forward, [10, 14, 24, 3, 1, 20])
    rig.check(lambda model: training_steps(model, rig.tokens, position_ids=positions))


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@each_family
def test_decoding_in_chunks(family, cache, side, device, dtype, never_dense):
    rig = Rig(family, device, dtype)
    real = rig.mask(side) if side else rig.tokens > 0

    @torch.no_grad()
    def decode(model):
        size = {"max_cache_len": 32} if cache == "StaticCache" else {}
        past = getattr(transformers, cache)(config=model.config, **size)
        logits = [
            model(rig.tokens[:, begin:end], real[:, :end], past_key_values=past).logits
            for begin, end in [(0, 4), (4, 7), (7, 8), (8, 22), (22, 23), (23, 24)]
        ]
        return [torch.cat(logits, 1)[real].float()]

    rig.check(decode)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@each_family
def test_greedy_generation(family, cache, device, dtype, never_dense):
    """In half precision near ties may go either way, so there a token must be nearly the best."""
    rig = Rig(family, device, dtype)
    real = rig.mask("left").long()
    settings = {"max_new_tokens": 8, "cache_implementation": cache, "disable_compile": True}
    tokens = rig.ours.generate(rig.tokens, attention_mask=real, **settings)
    if dtype == torch.float32:
        assert torch.equal(tokens, rig.eager.generate(rig.tokens, attention_mask=real, **settings))
    real = torch.nn.functional.pad(real, (0, 8), value=1)
    positions = (real.cumsum(1) - 1).clamp(min=0)
    logits = rig.exact(tokens, real, position_ids=positions).logits[:, 23:-1]
    regret = logits.amax(-1) - logits.gather(-1, tokens[:, 24:, None])[..., 0]
    assert regret.max() <= 0.1 * logits.std()


def test_steps_of_generation_share_plans_and_are_not_translated_again(monkeypatch):
    adapter = pytest.importorskip("te_attn.integrations.transformers")
    rig, checks, check = Rig("llama"), [], adapter.check_arguments
    monkeypatch.setattr(
        adapter, "check_arguments", lambda **given: checks.append(1) or check(**given)
    )
    assert torch.equal(*(x.generate(rig.tokens, max_new_tokens=12) for x in (rig.ours, rig.eager)))
    assert len(checks) == 3  # the prompt, and the key lengths below 32 and from there


def test_a_collators_lengths_separate_sequences(never_dense):
    rig = Rig("mistral")
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    pieces = rig.tokens[0].split([13, 11])
    batch = collator([{"input_ids": piece.tolist()} for piece in pieces])
    expected = torch.cat([rig.eager(piece[None]).logits for piece in pieces], 1)
    torch.testing.assert_close(rig.ours(**batch).logits, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_gradient_checkpointing(family, reentrant, never_dense):
    rig = Rig(family, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    rig.ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    real = rig.mask("left")
    rig.check(lambda model: training_step(model, rig.tokens, real, attention_mask=real))


@pytest.mark.parametrize("kind", [torch.bool, torch.float32])
def test_a_callers_own_mask(kind):
    rig = Rig("llama")
    visible = (torch.rand(3, 1, 24, 24) < 0.5) | torch.eye(24, dtype=torch.bool)
    additive = torch.where(visible, 0, torch.finfo(torch.float32).min)
    actual = rig.ours(rig.tokens, visible if kind == torch.bool else additive).logits
    torch.testing.assert_close(actual, rig.eager(rig.tokens, additive).logits)


def chunked(device="cpu", dtype=torch.float32, **changes):
    sizes = {"attention_chunk_size": 5, "head_dim": 16, "intermediate_size_mlp": 64}
    return Rig("llama4_text", device, dtype, moe_layers=[], **sizes, **changes)


@pytest.mark.parametrize("side", ["left", "right", "holes", None])
def test_chunked_attention_builds_no_mask(side, device, dtype, never_dense):
    rig = chunked(device, dtype)
    real = side and rig.mask(side)
    if side == "holes":
        real[:, 2:4] = False
    rig.check(lambda model: training_steps(model, rig.tokens, real, attention_mask=real))


def test_compiled_chunked_attention_builds_no_mask(device, dtype, never_dense):
    rig = chunked(device, dtype, num_hidden_layers=1)
    rig.ours.compile(fullgraph=True, backend="eager")
    real = rig.mask("left")
    rig.check(lambda model: training_step(model, rig.tokens, real, attention_mask=real))


@pytest.mark.parametrize("backend", ["flash", "unfused"])
def test_training_a_compiled_model_on_packed_positions(backend, device, dtype):
    """The graph has room for as many sequences as tokens, so most are empty."""
    rig = Rig("llama", device, dtype, num_hidden_layers=1)
    rig.ours.compile(fullgraph=True, backend="eager")
    positions = torch.tensor([[*range(10), 0, *range(13)]], device=device)
    with te_attn.use_backend(backend):
        rig.check(lambda model: training_step(model, rig.tokens, position_ids=positions))


def test_generation_across_chunks():
    rig = chunked()
    inputs = {"attention_mask": rig.mask("left").long(), "max_new_tokens": 8}
    assert torch.equal(*(model.generate(rig.tokens, **inputs) for model in (rig.ours, rig.eager)))


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])
def test_a_model_that_chooses_its_keys(family, problems):
    indexer = {"index_topk": 6, "index_n_heads": 16, "index_head_dim": 32}
    rig = Rig(family, **FAMILIES["deepseek_v3"], **indexer)
    real = rig.mask("left")
    rig.check(lambda model: training_step(model, rig.tokens, real, attention_mask=real))
    assert problems


def test_an_encoder_with_a_two_sided_window(never_dense):
    settings = {**SMALL, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
    model = transformers.AutoModel.from_config(transformers.ModernBertConfig(**settings)).eval()
    tokens, real = torch.randint(96, (2, 24)), torch.arange(24) < torch.tensor([[24], [15]])
    states = []
    for implementation in ("eager", "te_attn"):
        model.set_attn_implementation(implementation)
        states.append(model(tokens, real).last_hidden_state[real])
    torch.testing.assert_close(*states)


def test_bridgetowers_image_stream_is_not_causal():
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerBertCrossLayer

    config = transformers.BridgeTowerTextConfig(hidden_size=32, num_attention_heads=2)
    layer, (image, text) = BridgeTowerBertCrossLayer(config).eval(), torch.randn(2, 1, 9, 32)
    outputs = []
    for implementation in ("eager", "te_attn"):
        config._attn_implementation = implementation
        outputs.append(layer(image, text)[0])
    torch.testing.assert_close(*outputs)


def test_a_model_with_a_table_of_attention_classes_says_that_it_cannot_use_te_attn():
    config = transformers.SamVisionConfig(hidden_size=16, num_hidden_layers=1, image_size=32)
    with pytest.raises(ValueError, match="does not use transformers' attention interface"):
        transformers.AutoModel.from_config(config, attn_implementation="te_attn")


def test_a_model_with_attention_of_its_own_says_so_and_still_gets_its_mask(monkeypatch):
    warnings = []
    monkeypatch.setattr(logging.Logger, "warning_once", lambda _, text: warnings.append(text))
    models = []
    for implementation in ("eager", "te_attn"):
        torch.manual_seed(0)
        config = transformers.BloomConfig(vocab_size=96, hidden_size=32, n_layer=1, n_head=2)
        build = transformers.AutoModelForCausalLM.from_config
        models.append(build(config, attn_implementation=implementation))
    tokens, real = torch.randint(96, (2, 9)), torch.arange(9) >= torch.tensor([[0], [4]])
    assert torch.equal(*(model(tokens, attention_mask=real).logits for model in models))
    assert any("bloom" in text and "te_attn does not run" in text for text in warnings)


def attend(*tensors, **keywords):
    function = transformers.AttentionInterface()["te_attn"]
    return function(torch.nn.Identity(), *tensors, None, **keywords)[0].transpose(1, 2)


@pytest.mark.parametrize(("window", "left", "right"), [(3, 2, 2), ((4, 1), 4, 1), ((-1, 2), 9, 2)])
def test_a_window_without_a_mask_and_queries_that_the_batch_shares(window, left, right):
    q, k = torch.randn(1, 2, 9, 8), torch.randn(3, 2, 9, 8)
    visible = torch.ones(9, 9, dtype=torch.bool).tril(right).triu(-left)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, k, visible)
    torch.testing.assert_close(attend(q, k, k, sliding_window=window), expected)


def test_indices_choose_the_keys():
    q, indices = torch.randn(1, 2, 3, 8), torch.tensor([[[0, -1], [2, 0], [1, 3]]])
    visible = torch.tensor([[1, 0, 0], [1, 0, 1], [0, 1, 0]]).bool()
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, visible)
    torch.testing.assert_close(attend(q, q, q, indices=indices), expected)


@pytest.mark.parametrize("name", ["block_indices", "sinks", "block_table"])
def test_a_keyword_that_would_change_the_result_is_refused(name):
    q = torch.zeros(1, 2, 9, 8)
    with pytest.raises(NotImplementedError, match=f"passes `{name}`"):
        attend(q, q, q, **{name: q})


@pytest.mark.parametrize("padded", [True, False])
def test_compiles_whole(padded, problems, never_dense):
    rig = Rig("mistral", num_hidden_layers=1)
    rig.ours.compile(fullgraph=True, backend="aot_eager")
    real = rig.mask("left") if padded else None
    rig.check(lambda model: training_step(model, rig.tokens, real, attention_mask=real))
    assert problems[0].window == (8, 0)


def test_compiled_generation_with_a_static_cache(never_dense):
    rig = Rig("llama", num_hidden_layers=1)
    rig.ours.forward = torch.compile(rig.ours.forward, fullgraph=True, backend="aot_eager")
    inputs = {"attention_mask": rig.mask("left").long(), "cache_implementation": "static"}
    tokens = (m.generate(rig.tokens, **inputs, max_new_tokens=12) for m in (rig.ours, rig.eager))
    assert torch.equal(*tokens)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_continuous_batching_runs_or_is_refused(family, problems, monkeypatch):
    rig = Rig(family, **({"sliding_window": 8} if family == "gemma2" else {}))
    prompts = [rig.tokens[0, :21].tolist(), rig.tokens[1, :4].tolist(), rig.tokens[2, :11].tolist()]
    settings = {
        "generation_config": transformers.GenerationConfig(max_new_tokens=6, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            num_blocks=64, block_size=8, max_batch_tokens=16
        ),
        "progress_bar": False,
    }
    if "paged|sdpa" not in transformers.AttentionInterface():  # it then accepts only its own
        with pytest.raises(ValueError, match="not supported for continuous batching"):
            rig.ours.generate_batch(prompts, **settings)
        return
    memory = transformers.generation.continuous_batching.cache.PagedAttentionMemoryHandler
    monkeypatch.setattr(memory, "get_available_memory", lambda _: 2**30)  # it would need psutil
    results = rig.ours.generate_batch(prompts, **settings).values()
    assert len(results) == 3
    assert problems
    for result in results:
        expected = rig.eager.generate(torch.tensor([result.prompt_ids]), max_new_tokens=6)
        assert result.generated_tokens == expected[0, -6:].tolist()
