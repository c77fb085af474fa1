"""Other libraries' models give under `sdpa.patch()` what they give without it."""

import pytest
import torch

from te_attn.integrations import sdpa

pytestmark = pytest.mark.filterwarnings("error:te_attn left")


@pytest.fixture
def check(problems):
    """Compares an output, and in training the gradients of all the parameters."""

    def step(model, forward):
        with torch.set_grad_enabled(model.training):
            torch.manual_seed(0)
            out = forward()
        if not model.training:
            return [out]
        weights = list(model.parameters())
        gradients = torch.autograd.grad(out, weights, torch.randn_like(out), materialize_grads=True)
        return [out, torch.cat([gradient.flatten() for gradient in gradients])]

    def compare(model, forward, calls):
        expected = step(model, forward)
        assert not problems
        with sdpa.patch():
            actual = step(model, forward)
        assert len(problems) == calls
        for ours, theirs in zip(actual, expected, strict=True):
            assert (ours - theirs).norm() <= 1e-4 * theirs.norm()

    return compare


@pytest.fixture(params=[True, False], ids=["train", "eval"])
def training(request):
    return request.param


@pytest.fixture
def diffusers():
    return pytest.importorskip("diffusers")


@pytest.mark.hub
def test_a_pretrained_vit(training, check):
    load = pytest.importorskip("transformers").AutoModel.from_pretrained
    model = load("facebook/dinov2-small", attn_implementation="sdpa").train(training)
    image = torch.randn(1, 3, 112, 112)
    check(model, lambda: model(image).last_hidden_state, calls=12)


@pytest.mark.parametrize(
    "name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"], ids=["vit", "swin"]
)
def test_timm(name, training, check):
    timm = pytest.importorskip("timm")
    timm.layers.set_fused_attn(True, experimental=True)  # Swin calls SDPA only then
    model, image = timm.create_model(name).train(training), torch.randn(1, 3, 224, 224)
    check(model, lambda: model(image), calls=12)


def test_a_unet_with_masked_cross_attention(diffusers, training, check):
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=24,
        attention_head_dim=2,
    ).train(training)
    latents, text = torch.randn(2, 4, 8, 8), torch.randn(2, 7, 24)
    real = torch.arange(7) < torch.tensor([[7], [4]])
    check(model, lambda: model(latents, 10, text, encoder_attention_mask=real).sample, calls=8)


def test_a_vae(diffusers, training, check):
    model, image = diffusers.AutoencoderKL().train(training), torch.randn(2, 3, 8, 8)
    check(model, lambda: model(image).sample, calls=2)


@pytest.mark.parametrize("mode", ["train", "eval", "compiled"])
def test_a_dit(diffusers, mode, check):
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=24,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    ).train(mode == "train")
    if mode == "compiled":
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")
    inputs = {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 7, 24),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.rand(7, 3),
    }
    check(model, lambda: model(**inputs).sample, calls=2)
