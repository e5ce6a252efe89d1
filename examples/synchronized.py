"""Training with statistics over all ranks, on CPUs or GPUs.

torchrun --standalone --nproc-per-node 2 examples/synchronized.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bn_ext


def train(device: torch.device) -> None:
    model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
    bn_ext.convert(model.to(device), sync=True, fuse_activation=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    parallel, rank = DistributedDataParallel(model), dist.get_rank()
    for _ in range(100):
        # Each rank has a batch size and a distribution of its own.
        input = torch.randn(4 + 8 * rank, 8, device=device) + rank
        loss = nn.functional.mse_loss(parallel(input), input.mean(1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    variances = model.get_buffer("1.running_var")[:2].tolist()
    print(f"rank {rank}: loss {loss.item():.3f}, running_var starts with {variances}\n", end="")


if __name__ == "__main__":
    local_rank = int(os.environ["LOCAL_RANK"])
    torch.manual_seed(local_rank)
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(local_rank)
        train(torch.device("cuda", local_rank))
    else:
        train(torch.device("cpu"))
    # Once nothing refers to the group, this stops its threads before Python starts to exit.
    dist.destroy_process_group()
