"""Checks what the CUDA stand-ins promise, on two ranks under torchrun."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl", device_id=rank)
# Rank 0's stream is then held up by rank 1's, so values must follow the streams' order and not the hosts'.
torch.cuda._sleep(rank * 50_000_000)


def on_gpu(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype).cuda(non_blocking=True)


def collectives_carry_small_values():
    total, most = on_gpu([rank + 1.5], torch.float32), torch.full([2], rank + 3, device="cuda")
    dist.all_reduce(total)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    gathered, scattered, swapped, sent = on_gpu([0, 0]), on_gpu([0]), on_gpu([0, 0]), on_gpu([rank + 7])
    dist.all_gather_into_tensor(gathered, on_gpu([rank + 10]))
    dist.reduce_scatter_tensor(scattered, on_gpu([1 + rank, 10 + rank]))
    dist.all_to_all_single(swapped, on_gpu([rank, 10 + rank]))
    dist.recv(sent, 1) if rank == 0 else dist.send(sent, 0)
    found = [tensor.tolist() for tensor in (total, most, gathered, scattered, swapped, sent)]
    assert found == [[4], [4, 4], [10, 11], [[3], [21]][rank], [[0, 1], [10, 11]][rank], [8]], found


def objects_cross_between_ranks():
    words, gathered = ["short", "a good deal longer"], [None, None]
    dist.all_gather_object(gathered, words[rank])
    shared = [words[rank], {"rank": rank}]
    dist.broadcast_object_list(shared, 1)
    assert (gathered, shared) == (words, [words[1], {"rank": 1}]), (gathered, shared)


def flags_and_counts_have_their_values():
    counts, loss = on_gpu([3, 0, 4]), on_gpu([1.5], torch.float32)
    found = [
        counts.sum(),
        (counts == 4).any(),
        (counts > 0).all(),
        counts.float().max(),
        loss.isnan(),
        loss.isinf(),
    ]
    assert [value.item() for value in found] == [7, True, False, 4, False, False], found


def a_collective_waits_in_its_stream_and_not_on_the_host():
    launched, gradients = Path("launched"), torch.empty(25_000_000, device="cuda")
    while rank == 1 and not launched.exists():
        time.sleep(0.01)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    dist.all_reduce(gradients)
    end.record()
    if rank == 0:
        assert not end.query()
        launched.touch()
    end.synchronize()
    # 100 MB at 100 GB/s.
    assert start.elapsed_time(end) >= 1


def a_graph_meets_the_other_rank_at_each_replay():
    graph, value = torch.cuda.CUDAGraph(), on_gpu([1])
    with torch.cuda.graph(graph):
        dist.all_reduce(value)
    for _ in range(5):
        graph.replay()
    assert value.item() == 32, value


def running_out_of_memory_is_pytorchs_own_error():
    try:
        torch.empty(1 << 40, device="cuda")
    except torch.OutOfMemoryError:
        return
    raise AssertionError("it fitted")


collectives_carry_small_values()
objects_cross_between_ranks()
flags_and_counts_have_their_values()
a_collective_waits_in_its_stream_and_not_on_the_host()
a_graph_meets_the_other_rank_at_each_replay()
running_out_of_memory_is_pytorchs_own_error()
dist.destroy_process_group()
