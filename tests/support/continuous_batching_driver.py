"""Runs transformers' `generate_batch` on the flash_attn stand-in, and prints what happened as JSON.

    python continuous_batching_driver.py DEVICE ATTN_IMPLEMENTATION [MODEL [async | sync]]

It needs a process of its own, since transformers looks for flash_attn only once. Without MODEL, it makes a tiny Llama.
The last argument chooses the kind of batching, and delays the stream that fills the inputs, as a busy GPU does.
"""

import contextlib
import dataclasses
import json
import sys
from unittest import mock

import torch

import anyattn

NEW_TOKENS, PAGE_SIZE, DELAY_CYCLES = 24, 16, 40_000_000
# Five requests, which a decoding step pads to eight.
PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a small town by the sea, there was an old man who kept a light burning all night. One day",
    "1, 2, 3, 4, 5,",
    "Water is made of",
    "To make bread, first mix the flour with water and salt. Then",
]


class Watch:
    """Wraps the stand-in's paged step. It counts on the device, so that a graph's replays count too."""

    def __init__(self, decode, device):
        self.decode, self.host_steps = decode, 0
        self.counts = {
            name: torch.zeros((), dtype=torch.long, device=device)
            for name in ("steps", "padding_rows", "written", "written_elsewhere")
        }

    def __call__(self, query, key, value, cache, rotary, paging, options):
        pools, lengths = (cache.keys, cache.values), cache.lengths.long()
        memories = [pool.new_empty(0).set_(pool.untyped_storage()).view(torch.int16) for pool in pools]
        before = [memory.clone() for memory in memories]
        result = self.decode(query, key, value, cache, rotary, paging, options)

        pages = paging.table.long().gather(1, (lengths.clamp(min=0) // PAGE_SIZE)[:, None])[:, 0]
        is_real = ((lengths >= 0) & (pages >= 0)).int()[:, None, None].expand(-1, *key.shape[2:])
        for memory, old in zip(memories, before, strict=True):
            own = torch.zeros_like(memory, dtype=torch.int32)
            for pool in pools:
                if pool.untyped_storage().data_ptr() == memory.data_ptr():
                    # A token's elements are contiguous. Padding rows mark nothing, wherever they point.
                    elements = torch.arange(key[0].numel(), device=own.device).view(key.shape[2:])
                    first = pool.storage_offset() + pages.clamp(min=0) * pool.stride(0)
                    first = first + lengths % PAGE_SIZE * pool.stride(1)
                    own.index_add_(0, (first[:, None, None] + elements).flatten(), is_real.flatten())
            self.counts["written"] += (memory != old).sum()
            self.counts["written_elsewhere"] += ((memory != old) & (own == 0)).sum()
        self.counts["steps"] += 1
        self.counts["padding_rows"] += (lengths == -1).sum()
        self.host_steps += 1
        return result


@contextlib.contextmanager
def as_on_a_gpu():
    """Without a GPU, transformers refuses flash attention and its block table, and pads no batch."""
    from transformers import PreTrainedModel
    from transformers.generation.continuous_batching import initialization, model_runner
    from transformers.utils import import_utils

    start = model_runner.ModelRunner.__init__

    def start_with_padding(runner, *arguments, **keywords):
        start(runner, *arguments, **keywords)
        runner.pad_inputs = True

    (check,) = (name for name in vars(initialization) if name.startswith("ensure_"))
    import_utils.is_flash_attn_2_available.cache_clear()
    import_utils.is_flash_attn_3_available.cache_clear()
    with (
        mock.patch.object(import_utils, "is_torch_cuda_available", return_value=True),
        mock.patch.object(PreTrainedModel, "_flash_attn_can_dispatch", return_value=True),
        mock.patch.object(initialization, check),
        mock.patch.object(model_runner.ModelRunner, "__init__", start_with_padding),
    ):
        yield


@contextlib.contextmanager
def with_late_inputs():
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs as Inputs

    reset, prepare = Inputs._reset_static_tensors, Inputs.prepare_batch_tensors

    def reset_late(self, *arguments, **keywords):
        if self.input_ids.is_cuda:
            torch.cuda._sleep(DELAY_CYCLES)
        reset(self, *arguments, **keywords)

    def prepare_late(self, *arguments, **keywords):
        prepare(self, *arguments, **keywords)
        if self.input_ids.is_cuda:
            tokens = self.input_ids.clone()
            self.input_ids.zero_()
            torch.cuda._sleep(DELAY_CYCLES)
            self.input_ids.copy_(tokens)

    with mock.patch.multiple(Inputs, _reset_static_tensors=reset_late, prepare_batch_tensors=prepare_late):
        yield


def model_and_prompts(name):
    import transformers

    if name is not None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="sdpa")
        return model, tokenizer(PROMPTS).input_ids
    torch.manual_seed(0)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
    return transformers.LlamaForCausalLM(config), [list(prompt.encode())[::3] for prompt in PROMPTS]


def generate_batch(model, prompts, on_gpu, batching):
    import transformers

    kind = transformers.ContinuousBatchingConfig
    size = "page_size" if "page_size" in {field.name for field in dataclasses.fields(kind)} else "block_size"
    limits = {"num_blocks": 48, "max_batch_tokens": 256, "max_requests_per_batch": 8, "max_blocks_per_request": 8}
    is_async = batching and batching == "async"
    config = kind(**{size: PAGE_SIZE}, **limits, use_cuda_graph=on_gpu, use_async_batching=is_async)
    greedy = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    results = model.generate_batch(prompts, greedy, continuous_batching_config=config, progress_bar=False)
    by_prompt = {tuple(result.prompt_ids): result.generated_tokens for result in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


def main(device, implementation, name=None, batching=None):
    anyattn.stand_in("flash_attn")
    anyattn.settings(strict=True)
    from anyattn.hosts.stand_ins import flash_pages

    model, prompts = model_and_prompts(name)
    model = model.to(device, torch.float16).eval()
    model.generation_config.eos_token_id = None
    rows = [torch.tensor([prompt], device=device) for prompt in prompts]
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    wanted = [
        model.generate(row, attention_mask=torch.ones_like(row), **greedy)[0, -NEW_TOKENS:].tolist() for row in rows
    ]

    watch = Watch(flash_pages.decode, device)
    with (
        as_on_a_gpu() if device == "cpu" else contextlib.nullcontext(),
        with_late_inputs() if batching else contextlib.nullcontext(),
        mock.patch.object(flash_pages, "decode", watch),
    ):
        model.set_attn_implementation(implementation)
        found = generate_batch(model, prompts, device != "cpu", batching)

    # How far each token's logit lies below the best, given the tokens before it.
    model.set_attn_implementation("sdpa")
    gaps = []
    for prompt, tokens in zip(prompts, found, strict=True):
        with torch.no_grad():
            logits = model.float()(torch.tensor([prompt + tokens], device=device)).logits[0, len(prompt) - 1 : -1]
        gaps += (logits.amax(1) - logits[range(len(tokens)), tokens]).tolist()
    counts = {name: int(count) for name, count in watch.counts.items()}
    print(json.dumps({"found": found, "wanted": wanted, "gaps": gaps, "host_steps": watch.host_steps, **counts}))


if __name__ == "__main__":
    main(*sys.argv[1:])
