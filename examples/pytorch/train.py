"""Fits a small network with DistributedDataParallel. It writes a checkpoint on SIGTERM, and resumes from it."""

import hashlib
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT = Path(os.environ["CHECKPOINT"])
STEPS, PAUSE = int(os.environ["STEPS"]), float(os.environ["PAUSE"])

stopping = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: stopping.set())
dist.init_process_group("gloo")
rank = dist.get_rank()


def save(step):
    if rank == 0:
        draft = CHECKPOINT.with_suffix(".draft")
        torch.save({"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}, draft)
        draft.replace(CHECKPOINT)
    dist.barrier()


torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
first = 0
if CHECKPOINT.exists():
    saved = torch.load(CHECKPOINT)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["step"]
parallel = torch.nn.parallel.DistributedDataParallel(model)
print(f"rank {rank} begins at step {first}", flush=True)

for step in range(first, STEPS):
    # The ranks get the signal at different moments, and must stop at the same step.
    stop = torch.tensor(int(stopping.is_set()))
    dist.all_reduce(stop)
    if stop or step % 100 == 0:  # A node can also fail without a warning.
        save(step)
    if stop:
        print(f"rank {rank} stops at step {step}", flush=True)
        sys.exit(128 + signal.SIGTERM)
    # Each batch follows from its step and rank, so a run that was broken off sees the same data.
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(step * 1000 + rank))
    loss = torch.nn.functional.mse_loss(parallel(inputs), inputs.sum(1, keepdim=True).sin())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(PAUSE)

weights = hashlib.sha256(repr([each.tolist() for each in model.parameters()]).encode()).hexdigest()
print(f"weights after {STEPS} steps: {weights[:16]}")
dist.destroy_process_group()
