"""A custom node for a real ComfyUI, which knows nothing of anyattn.

It makes the stock loaders give small models with random weights, whatever their files hold, so that a saved workflow
runs as it is. The models and the VAEs are ComfyUI's own classes, but a text's encoding is just noise.
"""

import zlib
from unittest import mock

import comfy.ldm.wan.vae
import comfy.model_patcher
import comfy.sd
import comfy.supported_models
import nodes
import torch

CONTEXT = 16


def randomized(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        if parameter.dim() > 1 and parameter[0].numel() > 1:
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5)
        else:
            torch.nn.init.normal_(parameter, std=0.5)
    return module


def model_of(kind, **shape):
    config, cpu = kind({**kind.unet_config, **shape}), torch.device("cpu")
    config.set_inference_dtype(torch.float32, None)
    return comfy.model_patcher.ModelPatcher(randomized(config.get_model({})), cpu, cpu)


def unet():
    """It has one transformer block, at an eighth of the latent's width."""
    return model_of(
        comfy.supported_models.SD15,
        image_size=8,
        in_channels=4,
        out_channels=4,
        model_channels=32,
        channel_mult=[1] * 4,
        num_res_blocks=[1] * 4,
        transformer_depth=[0] * 4,
        transformer_depth_output=[0] * 8,
        transformer_depth_middle=1,
        context_dim=CONTEXT,
        use_spatial_transformer=True,
        legacy=False,
    )


def wan():
    return model_of(comfy.supported_models.WAN21_T2V, dim=128, num_heads=2, ffn_dim=64, num_layers=2, text_dim=CONTEXT)


def image_vae():
    shape = {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 0, "attn_resolutions": [], "resolution": 256}
    channels = {"in_channels": 3, "out_ch": 3, "z_channels": 4, "double_z": True}
    vae = comfy.sd.VAE({}, config={"params": {"embed_dim": 4, "ddconfig": shape | channels}})
    randomized(vae.first_stage_model)
    return vae


def video_vae():
    real = comfy.ldm.wan.vae.WanVAE
    with mock.patch.object(comfy.ldm.wan.vae, "WanVAE", lambda **config: real(**{**config, "dim": 8})):
        vae = comfy.sd.VAE({"decoder.middle.0.residual.0.gamma": torch.ones(32, 1, 1, 1)})
    randomized(vae.first_stage_model)
    return vae


class TextEncoder:
    def tokenize(self, text):
        return zlib.crc32(text.encode())

    def encode_from_tokens_scheduled(self, seed):
        return [[torch.randn(1, 7, CONTEXT, generator=torch.Generator().manual_seed(seed)), {}]]


nodes.CheckpointLoaderSimple.load_checkpoint = lambda self, **_: (unet(), TextEncoder(), image_vae())
nodes.UNETLoader.load_unet = lambda self, **_: (wan(),)
nodes.CLIPLoader.load_clip = lambda self, **_: (TextEncoder(),)
nodes.VAELoader.load_vae = lambda self, **_: (video_vae(),)


class TinyHunyuan3D:
    """Hunyuan3D 2.1, which does not pass its attention to the override, and inputs for it."""

    FUNCTION = "make"
    RETURN_TYPES = ("MODEL", "CONDITIONING", "LATENT")

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def make(self):
        shape = {"hidden_size": 64, "num_heads": 2, "depth": 1, "num_moe_layers": 0, "guidance_cond_proj_dim": None}
        model = model_of(comfy.supported_models.Hunyuan3Dv2_1, context_dim=CONTEXT, **shape)
        return model, TextEncoder().encode_from_tokens_scheduled(0), {"samples": torch.zeros(1, 64, 32)}


class TinyViT:
    """A ViT of timm's in fp32, which calls torch's attention directly."""

    FUNCTION = "classify"
    RETURN_TYPES = ("STRING",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"image": ("IMAGE",)}}

    def classify(self, image):
        import timm

        torch.manual_seed(0)
        model = timm.create_model("vit_tiny_patch16_224", pretrained=False, depth=2, img_size=image.shape[1:3]).eval()
        return (str(model(image.movedim(-1, 1)).argmax(-1).tolist()),)


NODE_CLASS_MAPPINGS = {"TinyHunyuan3D": TinyHunyuan3D, "TinyViT": TinyViT}
