"""One rank of a large model's GPU set-up, on gloo: bf16, compiled, and weights freed after each block."""

import torch

from ddpipe.model.config import ModelConfig
from ddpipe.model.transformer import first_weights
from ddpipe.ranks import parallel
from ddpipe.ranks.world import World, join
from ddpipe.recipe import Site
from ddpipe.train.fitting import fit, made_up_batch
from ddpipe.train.loader import Batch
from ddpipe.train.stepper import Stepper

LLAMA = {"norm": "rms", "qk_norm": False, "tied": True, "heads": 4, "kv_heads": 2, "head_size": 16}
CONFIG = ModelConfig.preset("tiny", 256, 64).model_copy(update=LLAMA)


def stepper_for(world, site, dtype):
    stepper = Stepper(CONFIG, site, world, dtype=dtype)
    parallel.fill(stepper.weights(), first_weights(stepper.model, 0, world.device), world)
    return stepper


def main(world):
    angles = set()
    for gathered in (True, False):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        parallel.stays_gathered = lambda *_, answer=gathered: answer
        site = Site(micro_batch=64, compile=True, recompute=not gathered)
        ours = stepper_for(world, site, torch.bfloat16)
        exact = stepper_for(World(world.device), Site(), torch.float32)
        ours.model.blocks[0].register_forward_pre_hook(lambda _, inputs: angles.add(inputs[1].dtype))
        fit(ours, site, {16: 1, 64: 1}, 128)
        # The comparison with eager kernels has used the very graphs that train.
        assert ours.compiled_error and torch._dynamo.utils.counters["stats"]["unique_graphs"] == 4
        for length in (16, 64, 32):
            whole = made_up_batch(256 // length, length, 256)
            rows = (part.chunk(2)[world.rank] for part in (whole.inputs, whole.targets))
            with torch.compiler.set_stance("fail_on_recompile"):
                result = ours.step(Batch(0, *rows, 256, length), 1e-3)
            torch.testing.assert_close(result, exact.step(whole, 1e-3), rtol=0.01, atol=0)
            with ours.scoring(), exact.scoring():
                losses = [each.model.token_losses(whole.inputs, whole.targets) for each in (ours, exact)]
            torch.testing.assert_close(*losses, rtol=0, atol=0.1)
    assert angles == {torch.float32}


if __name__ == "__main__":
    with join() as joined:
        main(joined)
