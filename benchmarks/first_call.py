"""Times a process's first call. `targets.py` starts this with a cache folder of its choosing.

It imports torch and starts CUDA, waits for a line, and then prints the seconds from importing anyattn to the first
result. The wait lets the parent start it early and have it measure when the machine is quiet.
"""

import sys
import time

import torch


def main(device_name: str, route: str, precision: str, tokens: str) -> None:
    device = torch.device(device_name)
    query = torch.randn(1, 8, int(tokens), 128, device=device, dtype=torch.bfloat16)
    query[0, 0, 0, 0].item()
    if not sys.stdin.readline():
        return

    start = time.perf_counter()
    import anyattn

    with anyattn.settings(route=route, strict=True):
        anyattn.attention(query, query, query, precision=precision)
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
