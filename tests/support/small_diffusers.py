"""Small models of diffusers with random weights. Each function gives a model, and a function that runs it."""

import diffusers
import torch


def _seeded(kind, **options):
    torch.manual_seed(0)
    return kind(**options).eval()


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 16, "freq_dim": 32, "ffn_dim": 32, "rope_max_seq_len": 32}
    model = _seeded(
        diffusers.WanTransformer3DModel, num_attention_heads=2, attention_head_dim=64, num_layers=2, **sizes
    )
    given = torch.randn(1, 4, 2, 8, 8), torch.tensor([500]), torch.randn(1, 8, 16)
    return model, lambda model: model(*given, return_dict=False)[0]


def flux():
    sizes = {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (16, 24, 24)}
    layers = {"num_layers": 1, "num_single_layers": 1}
    model = _seeded(diffusers.FluxTransformer2DModel, num_attention_heads=2, attention_head_dim=64, **layers, **sizes)
    given = [torch.randn(shape) for shape in ((1, 16, 4), (1, 8, 32), (1, 32), (1,), (16, 3), (8, 3))]
    return model, lambda model: model(*given, return_dict=False)[0]


def unet():
    """Its prompt is masked."""
    model = _seeded(
        diffusers.UNet2DConditionModel,
        block_out_channels=(32, 64),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
    )
    given, mask = (torch.randn(1, 4, 8, 8), 1, torch.randn(1, 8, 32)), (torch.arange(8) < 5)[None].float()
    return model, lambda model: model(*given, encoder_attention_mask=mask, return_dict=False)[0]


def vae():
    model, image = _seeded(diffusers.AutoencoderKL, block_out_channels=(32,)), torch.randn(1, 3, 8, 8)
    return model, lambda model: model.decode(model.encode(image).latent_dist.mode()).sample


def wan_vae():
    """Its attention has no processor."""
    sizes = {"base_dim": 8, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1, "temperal_downsample": [False]}
    model, latent = _seeded(diffusers.AutoencoderKLWan, **sizes), torch.randn(1, 4, 1, 4, 4)
    return model, lambda model: model.decode(latent).sample


CALLS = {wan: 4, flux: 2, unet: 8, vae: 2, wan_vae: 1}
"""How often each one attends."""
