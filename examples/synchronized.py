"""Training with statistics over all ranks, on CPUs or GPUs.

torchrun --standalone --nproc-per-node 2 examples/synchronized.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import bn_ext

on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
if on_gpus:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if on_gpus else "gloo")
rank = dist.get_rank()
torch.manual_seed(rank)

model = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1))
bn_ext.convert(model.to(device), sync=True, fuse_activation=True)
# The running statistics agree already, so there is nothing to broadcast.
parallel = DistributedDataParallel(model, broadcast_buffers=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(100):
    # Each rank has a batch size and a distribution of its own.
    input = torch.randn(4 + 8 * rank, 8, device=device) + rank
    loss = nn.functional.mse_loss(parallel(input), input.mean(1, keepdim=True))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

variances = model.get_buffer("1.running_var")[:2].tolist()
print(f"rank {rank}: loss {loss.item():.3f}, running_var starts with {variances}\n", end="")
dist.destroy_process_group()
