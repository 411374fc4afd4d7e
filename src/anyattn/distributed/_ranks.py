"""A process group as this rank sees it. Every transfer goes through here."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

PendingRecv = Callable[[], Tensor]
"""Waits for an asynchronous transfer, and returns the received tensor."""


class Ranks:
    def __init__(self, group: Any, query: Any) -> None:
        """`query` is unchecked, since even a rank with wrong arguments must be able to tell the others."""
        if not dist.is_available() or not dist.is_initialized():
            raise ValueError("there is no process group; call torch.distributed.init_process_group first")
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group is {group!r}; it must be a ProcessGroup that holds this rank, or None")
        # None is not resolved to the default group. An autograd graph that held that group would keep gloo's threads
        # alive past `destroy_process_group`, and they can abort the process at its exit.
        self._group: dist.ProcessGroup | None = group
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        self._backends = dict(entry.split(":") for entry in dist.get_backend_config(self._group).split(","))
        # Lengths and flags are gathered on the CPU if the group has a backend for it, which avoids a GPU sync.
        self._metadata_device = torch.device("cpu" if "cpu" in self._backends else next(iter(self._backends)))
        if isinstance(query, Tensor) and query.device.type == self._metadata_device.type:
            self._metadata_device = query.device

    def check_can_send(self, device: torch.device) -> None:
        if device.type == "meta" or self._transport_device(device).type not in self._backends:
            raise ValueError(f"query is on {device}; it must be where the group can send it: {self._backends}")

    def gather(self, numbers: Sequence[int]) -> list[list[int]]:
        """All-gathers a list of integers, which must be equally long on every rank."""
        if self.count == 1:
            return [list(numbers)]
        gathered = torch.empty(self.count, len(numbers), dtype=torch.int64, device=self._metadata_device)
        dist.all_gather(list(gathered), gathered.new_tensor(numbers), self._group)
        return gathered.tolist()

    def gather_text(self, text: str) -> list[str]:
        encoded = text.encode(errors="replace")
        longest = max(length for (length,) in self.gather([len(encoded)]))
        return [bytes(row).rstrip(b"\0").decode() for row in self.gather(list(encoded.ljust(longest + 1, b"\0")))]

    def all_to_all(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> PendingRecv:
        """Starts an all-to-all. `sent` and `received` count the elements to each rank and from each."""
        if self.count == 1:
            return lambda: flat
        outgoing, incoming = self._buffers(flat, sum(received))
        bytes_in, bytes_out = ([count * flat.itemsize for count in counts] for counts in (received, sent))
        work = dist.all_to_all_single(incoming, outgoing, bytes_in, bytes_out, self._group, async_op=True)
        return _pending_recv([work], outgoing, incoming, flat)

    def send_recv(self, flat: Tensor, received: int, tag: int) -> PendingRecv:
        """Sends to the next rank and receives `received` elements from the previous one. Neither may be empty."""
        outgoing, incoming = self._buffers(flat, received)
        operations = [
            dist.P2POp(dist.isend, outgoing, group=self._group, tag=tag, group_peer=(self.rank + 1) % self.count),
            dist.P2POp(dist.irecv, incoming, group=self._group, tag=tag, group_peer=(self.rank - 1) % self.count),
        ]
        return _pending_recv(dist.batch_isend_irecv(operations), outgoing, incoming, flat)

    def _transport_device(self, device: torch.device) -> torch.device:
        """The device of the transfer buffers: gloo sends from CPU memory only."""
        return torch.device("cpu") if self._backends.get(device.type, "gloo") == "gloo" else device

    def _buffers(self, flat: Tensor, received: int) -> tuple[Tensor, Tensor]:
        """The send and receive buffers, viewed as bytes, since not every backend supports every dtype."""
        outgoing = flat.to(self._transport_device(flat.device))
        return outgoing.view(torch.uint8), outgoing.new_empty(received).view(torch.uint8)


def _pending_recv(works: list[Any], outgoing: Tensor, incoming: Tensor, like: Tensor) -> PendingRecv:
    in_flight, dtype, device = [outgoing, incoming], like.dtype, like.device

    def wait() -> Tensor:
        while works:
            works.pop().wait()
        # Release the send buffer now, however long the caller keeps this closure.
        received = in_flight.pop()
        in_flight.clear()
        return received.view(dtype).to(device)

    return wait
