"""What each precision and tolerance gains and loses in a pretrained pipeline, as a table and as `compare.png`.

The model is small enough for a CPU, and its attention is too short to gain anything. Put your own in its place.
"""

import torch
from diffusers import DDIMPipeline

import anyattn

pipe = DDIMPipeline.from_pretrained("google/ddpm-cifar10-32").to("cuda" if torch.cuda.is_available() else "cpu")
pipe.set_progress_bar_config(disable=True)

comparison = anyattn.compare(lambda: pipe(num_inference_steps=8))
print(comparison)
comparison.plot("compare.png")
