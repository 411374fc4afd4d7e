"""GPT-2 continues a padded batch of prompts. Needs transformers, and downloads 550 MB once."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyattn

anyattn.hosts.transformers.register()

name, device = "openai-community/gpt2", "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="anyattn").to(device)
tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")
prompts = tokenizer(
    ["One, two, three,", "The days of the week are Monday, Tuesday,"], padding=True, return_tensors="pt"
)

with anyattn.audit() as audit:
    tokens = model.generate(**prompts.to(device), max_new_tokens=4, pad_token_id=tokenizer.pad_token_id)

print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), audit, sep="\n")
