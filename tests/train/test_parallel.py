import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ddpipe.errors import UserError
from ddpipe.model.config import ModelConfig
from ddpipe.ranks.parallel import build_model, local
from ddpipe.ranks.world import World
from ddpipe.recipe import Site
from ddpipe.train.stepper import Stepper

LARGEST = ModelConfig.preset("7b", 50_277, 8192)


def test_a_rank_of_the_7b_model_holds_only_its_share():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=3, world_size=256)
    try:
        world = World(torch.device("cpu"), 3, 256)
        model = build_model(LARGEST, world, torch.bfloat16, recompute=True)
        held = sum(local(weight).untyped_storage().nbytes() for weight in model.parameters())
    finally:
        dist.destroy_process_group()
    assert held == 4 * 6_889_672_704 / 256


def test_a_model_too_large_for_the_machine_is_refused_before_it_is_built():
    with pytest.raises(UserError, match="Use more GPUs or a smaller model"):
        Stepper(LARGEST.model_copy(update={"layers": 32_000}), Site(), World(torch.device("cpu")))


@pytest.mark.slow
def test_sharded_compiled_bf16_steps_follow_one_process_in_fp32(tmp_path):
    env = os.environ | {"WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"DDPIPE_RENDEZVOUS": f"file://{tmp_path}/ranks"}
    command = [sys.executable, Path(__file__).with_name("sharded_steps.py")]
    ranks = [subprocess.Popen(command, env=env | {"RANK": str(rank)}) for rank in range(2)]
    try:
        assert [rank.wait(1200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
