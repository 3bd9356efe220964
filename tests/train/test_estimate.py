"""The choice of a parallelism plan, and its memory and time against the real trainer and published runs."""

import itertools
import json
import os
import resource
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from benchmarks import memory
from ddpipe.errors import UserError
from ddpipe.jobs.pipeline import choose_run, plan_or_outlook, plan_recipe
from ddpipe.model.config import ModelConfig
from ddpipe.ranks.world import ALONE
from ddpipe.recipe import Site, override
from ddpipe.recipe.schedule import PAPER_MIXTURES
from ddpipe.report.cost import CostEstimate, Rental
from ddpipe.runs.branches import warnings_on
from ddpipe.schedule.plan import Outlook
from ddpipe.train.estimate import choose, no_room
from ddpipe.train.gpus import GPUS, gpu_named
from ddpipe.train.setup import Work, check_ranks
from ddpipe.train.train_step import TrainStep, this_machine
from tests.conftest import ROOT
from tests.helpers import ddpipe, ddpipe_json
from tests.train.runs import small_recipe, train

H100, ANY = GPUS["h100"], Site()


def decomposed(preset, longest, tokens=2**19):
    lengths = [1 << bit for bit in range(8, longest.bit_length())]
    return Work(ModelConfig.preset(preset, 50_277, longest), tokens, dict.fromkeys(lengths, 1))


def test_every_rank_has_as_many_tokens_in_micro_batches_of_one_size_whatever_the_length():
    for preset, longest, (ranks, tokens) in itertools.product(
        ["160m", "7b"], [2**11, 2**17], [(1, 2**19), (6, 3 * 2**17), (24, 3 * 2**19), (48, 3 * 2**18), (512, 2**22)]
    ):
        work = decomposed(preset, longest, tokens)
        setup = choose(work, H100, ranks, ANY).setup
        for length in work.steps:
            groups, rest = divmod(ranks, setup.ranks_at(length))
            assert rest == 0 == (tokens // length) % groups
            passes, size = setup.accumulation(length, tokens)
            assert passes * size * ranks == tokens and (setup.tile(length) or size) == setup.micro_batch


def test_only_steps_with_fewer_rows_than_ranks_use_context_parallelism_where_memory_allows():
    setup = choose(decomposed("1b", 2**15), H100, 64, ANY).setup
    assert [setup.ranks_at(1 << bit) for bit in range(12, 16)] == [1, 1, 2, 4] and not setup.recompute


@pytest.mark.parametrize(
    ("site", "cp_size"),
    [({}, 1), ({"ranks_per_row": 4}, 4), ({"micro_batch": 4096}, 2), ({"micro_batch": 3000, "ranks_per_row": 2}, 4)],
)
def test_ranks_per_row_is_raised_until_a_share_fits_the_micro_batch(site, cp_size):
    setup = choose(decomposed("160m", 8192), H100, 8, Site(**site)).setup
    assert (setup.ranks_at(8192), setup.ranks_at(256)) == (cp_size, 1)


def test_only_long_steps_checkpoint_activations_and_no_more_than_they_must():
    chosen = choose(decomposed("1b", 2**17), H100, 1, ANY)
    recompute = chosen.setup.recompute
    assert chosen.fits and list(recompute) == [2**15, 2**16, 2**17] and recompute[2**15] < 24 < recompute[2**17]
    for length, blocks in recompute.items():
        assert not replace(chosen, setup=replace(chosen.setup, recompute=recompute | {length: blocks - 1})).fits
    assert choose(chosen.work, H100, 1, Site(recompute=True)).setup.recompute[256] == 48


def test_activations_are_offloaded_only_where_recomputing_is_not_enough_and_never_from_a_cpu():
    work = replace(memory.adapting("8B", 2**17, extends=True), steps={2**15: 1, 2**17: 1})
    chosen = choose(work, H100, 1, ANY)
    assert chosen.fits and [bool(chosen.setup.offloaded(length, 36)) for length in work.steps] == [False, True]
    assert "offloaded to host memory" in " ".join(chosen.setup.describe(work))
    assert not replace(chosen, setup=replace(chosen.setup, recompute={2**15: 72, 2**17: 72})).fits
    assert choose(work, H100, 2, ANY).host_memory == 0 == choose(work, H100._replace(cuda=False), 1, ANY).host_memory


def test_offloading_more_than_the_host_has_is_refused_before_the_model_is_built(monkeypatch):
    monkeypatch.setattr("ddpipe.train.train_step.this_machine", lambda *_: H100)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=8e9))
    with pytest.raises(UserError, match=r"host memory, which has 8\.0 GB"):
        TrainStep(memory.adapting("8B", 2**17, extends=True), Site(compile=True), ALONE, dtype=torch.bfloat16)


@pytest.mark.parametrize(("size", "gpu"), [("8B", "h100"), ("1.7B", "rtx-4090")])
def test_lora_fits_32k_on_one_gpu_and_is_suggested_since_full_training_does_not(size, gpu):
    work = memory.adapting(size, 2**15, extends=True)
    chosen, full = (choose(one, GPUS[gpu], 1, ANY) for one in (work, replace(work, lora_rank=None, pretrained=True)))
    assert chosen.fits and not chosen.host_memory and not full.fits
    assert "would fit: `train.weights: lora`" in no_room(full, ANY)


def test_weights_are_sharded_within_a_node_unless_they_need_more():
    assert choose(decomposed("1b", 8192, 2**22), H100, 512, ANY).setup.shard_group <= 16
    small = choose(decomposed("7b", 2048, 2**22), GPUS["rtx-4090"], 64, ANY)
    assert small.fits and small.setup.shard_group > 8


def test_what_is_said_to_fit_does_and_nothing_less():
    work, short = decomposed("3b", 2**19), [decomposed("3b", 2**17), decomposed("3b", 2**18)]
    told = no_room(choose(work, H100, 1, ANY), ANY)
    assert told.endswith("Any of these would fit: 2 such GPUs; 1 x H200; a layout.max_length of 131072.")
    assert choose(work, H100, 2, ANY).fits and choose(work, GPUS["h200"], 1, ANY).fits
    assert [choose(shorter, H100, 1, ANY).fits for shorter in short] == [True, False]
    replicated = Site(shard_group=1)
    assert "would fit without --shard-group." in no_room(
        choose(decomposed("7b", 8192), H100, 8, replicated), replicated
    )


@pytest.mark.parametrize(("ranks", "nearest"), [(6, 516_096), (24, 516_096), (7, 516_096), (100, 614_400)])
def test_a_refusal_names_the_nearest_step_that_the_ranks_can_share(ranks, nearest):
    with pytest.raises(UserError, match=f"that can be is {nearest}\\."):
        check_ranks(2**19, 8192, ranks, ANY)
    check_ranks(nearest, 8192, ranks, ANY)
    assert min(range(8192, 2**21, 8192), key=lambda tokens: (tokens % ranks > 0, abs(tokens - 2**19))) == nearest


@pytest.mark.parametrize(
    ("site", "told"), [({"shard_group": 4}, "--shard-group 4 .* 1, 2, 3, 6,"), ({"ranks_per_row": 3}, "Use 1, 2,")]
)
def test_groups_that_do_not_divide_are_refused(site, told):
    with pytest.raises(UserError, match=told):
        check_ranks(3 * 8192, 8192, 6, Site(**site))


def test_gpus_are_known_by_what_drivers_and_people_call_them():
    names = {"H100": "H100", "NVIDIA A100-SXM4-40GB": "A100 40GB", "rtx4090": "RTX 4090", "4090": "RTX 4090"}
    assert {name: gpu_named(name).name for name in names} == names
    with pytest.raises(UserError, match=r"a100, .*h100, .*h200, .*b200, .*l40s, rtx-4090"):
        gpu_named("h1000")


def test_links_are_those_of_the_cards_data_sheets():
    pcie, nvl = gpu_named("NVIDIA A100 80GB PCIe"), [gpu_named(f"NVIDIA {name} NVL") for name in ("H100", "H200")]
    assert (pcie.link_among(2), pcie.memory, gpu_named("NVIDIA A100-PCIE-40GB").link) == (24e9, 78 * 2**30, 24e9)
    # Three quarters of half the two-way rate.
    assert [gpu.link_among(2) for gpu in nvl] == pytest.approx([0.375 * 600e9, 0.375 * 900e9], rel=0.01)
    assert [gpu.link_among(4) for gpu in nvl] == [48e9, 48e9]
    work, unbridged = decomposed("1b", 8192), nvl[0]._replace(bridge=None)
    assert choose(work, nvl[0], 2, ANY).seconds < choose(work, unbridged, 2, ANY).seconds


@pytest.mark.parametrize("name", ["NVIDIA L4", "NVIDIA A10G", "NVIDIA GeForce RTX 5090", "NVIDIA GH200 480GB"])
def test_an_unknown_gpu_is_taken_to_be_on_pcie_and_the_log_says_so(name, caplog):
    world = SimpleNamespace(device=torch.device("cuda"), device_name=name, memory=1, node_ranks=[0])
    world.all_gather = lambda value: [value]
    with caplog.at_level("INFO", "ddpipe"):
        assert this_machine(world, torch.bfloat16).link_among(2) == 24e9
    assert name in caplog.text and "PCIe" in caplog.text


@pytest.mark.parametrize("preset", ["160m", "1b"])
def test_the_manuals_estimates_are_the_estimators(preset):
    steps = {length: float(share) for length, share in PAPER_MIXTURES["paper-natural"].items()}
    seconds = choose(Work(ModelConfig.preset(preset, 50_277, 8192), 65_536, steps), H100, 1, ANY).seconds
    row = next(line for line in (ROOT / "docs/gpu.md").read_text().splitlines() if line.startswith(f"| `{preset}`"))
    assert int(row.split("|")[3].replace(",", "")) == pytest.approx(65_536 * sum(steps.values()) / seconds, rel=0.005)


def test_a_recipe_in_fp32_is_priced_in_fp32(corpus, site):
    recipes = [small_recipe(corpus, model__preset="1b", train__precision=name) for name in ("fp32", "auto")]
    exact, fast = (
        CostEstimate.of(one, plan_recipe(one, site), site, Rental(1, H100)).summary()["estimate"] for one in recipes
    )
    assert exact["hours"] > 4 * fast["hours"]


def shaped(width, layers, heads, hidden, vocabulary, kv_heads=None):
    sizes = {"width": width, "layers": layers, "heads": heads, "kv_heads": kv_heads or heads, "hidden": hidden}
    return ModelConfig(vocab_size=vocabulary, head_size=width // heads, max_length=2**16, qk_norm=False, **sizes)


# An MPT's two matrices of 4d are as much work as three of 8d/3.
MPT_1B, MPT_7B = shaped(2048, 24, 16, 5461, 50_368), shaped(4096, 32, 32, 10_923, 50_368)
LLAMA_8B, OLMO_1B = shaped(4096, 32, 32, 14_336, 128_256, 8), shaped(2048, 16, 16, 8192, 100_352)
PUBLISHED = [
    # torchtitan, benchmarks/llama3_h100_202412_torchtitan.md
    ("h100", LLAMA_8B, 8, 8192, 6667, {}),
    ("h100", LLAMA_8B, 128, 8192, 6514, {}),
    # llm-foundry, scripts/train/benchmarking/README.md
    ("h100", MPT_1B, 8, 2048, 45_455, {}),
    ("h100", MPT_1B, 8, 4096, 38_535, {}),
    ("h100", MPT_1B, 8, 8192, 29_157, {}),
    ("h100", MPT_1B, 8, 32_768, 12_025, {}),
    ("h100", MPT_1B, 8, 65_536, 5506, {"recompute": True}),
    ("h100", MPT_7B, 8, 2048, 10_643, {}),
    ("a100", MPT_1B, 8, 2048, 20_513, {}),
    ("a100", MPT_1B, 8, 32_768, 6275, {}),
    ("a100", MPT_7B, 8, 2048, 4641, {}),
    # OLMo-core's README at v1.9.0, which does not say on how many GPUs
    ("h100", OLMO_1B, 8, 4096, 55_000, {}),
    ("h100", OLMO_1B, 8, 4096, 65_000, {"fp8": True}),
]


@pytest.mark.parametrize(("gpu", "model", "ranks", "length", "published", "options"), PUBLISHED)
def test_times_are_within_a_quarter_of_published_runs(gpu, model, ranks, length, published, options):
    tokens = max(2 * length, 2**14)
    work = Work(model, tokens * ranks, {length: 1}, fp8=options.get("fp8", False))
    chosen = choose(work, GPUS[gpu], ranks, Site(recompute=options.get("recompute", False)))
    assert chosen.fits and 0.8 < tokens / chosen.seconds / published < 1.25


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "length", "ranks"), [("1b", 2**13, 512), ("1b", 2**17, 8), ("7b", 2**17, 64)])
def test_the_memory_is_that_of_the_traced_trainer(preset, length, ranks):
    estimate, peak = memory.traced(memory.pretraining(preset, length), ranks)
    assert estimate.memory == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "length", "extends", "gpu"), [("8B", 2**15, True, "h100"), ("8B", 2**14, False, "rtx-4090")]
)
def test_the_traced_trainer_fits_with_lora_and_with_offloading(size, length, extends, gpu):
    estimate, peak = memory.traced(memory.adapting(size, length, extends), 1, gpu)
    assert estimate.memory == pytest.approx(peak, rel=0.15) and peak < GPUS[gpu].room


@pytest.mark.slow
@pytest.mark.parametrize("name", memory.ON_THE_CPU)
def test_the_memory_is_that_measured_on_the_cpu(name):
    estimate, peak = memory.measured(name)
    assert estimate == pytest.approx(peak, rel=0.15)


@pytest.mark.slow
def test_a_job_that_fits_only_with_activation_checkpointing_trains_unasked(corpus, site):
    shape = {"model__layers": 96, "layout__max_length": 2048, "layout__min_length": 512, "data__holdout": 0}
    run = choose_run(small_recipe(corpus, schedule__tokens_per_step=2048, schedule__steps=3, **shape), site)
    done = subprocess.run(
        [sys.executable, "-m", "ddpipe.train", run.name],
        env=os.environ | {"DDPIPE_WORKSPACE": str(site.workspace), "CUDA_VISIBLE_DEVICES": ""},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (1800 * 2**20,) * 2),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "at length 2048." in done.stderr and "at length 512" not in done.stderr
    assert json.loads((run.folder(site) / "trainer.json").read_text())["recompute"]


def test_plan_prices_a_job_beyond_its_corpus_from_the_mixture_and_says_so(recipe_file, site):
    job = ["model.preset=7b", "layout.max_length=131072", "schedule.tokens_per_step=4194304", "schedule.steps=400"]
    flags = [recipe_file, "--workspace", site.workspace, *(f"--set={setting}" for setting in job)]
    flags += ["--set=schedule.mixture={1024: 3, 131072: 1}"]
    found = ddpipe_json("plan", *flags, "--gpus", 64, "--gpu", "H100")
    estimate, baselines = found["estimate"], found["estimate"]["baselines"]
    assert found["plan"] is None and "mixture alone" in found["warnings"][0]
    assert found["buckets"] == {"1024": {"steps": 300}, "131072": {"steps": 100}}
    assert estimate["fits"] and 16 * found["parameters"] / 64 < estimate["memory"] < 80e9
    assert estimate["hours"] * 3600 * estimate["tokens_per_s"] == pytest.approx(400 * 2**22)
    assert estimate["gpu_hours"] == pytest.approx(64 * estimate["hours"])
    assert [method["shared_steps"] for method in (estimate, *baselines.values())] == [0.25, 1, 1]
    assert baselines["concat-masked"]["hours"] < estimate["hours"] < baselines["concat"]["hours"] / 2

    small = ddpipe("plan", *flags, "--gpu", "rtx-4090")
    assert small.returncode == 0 and "would fit" in small.stderr and "estimates" in small.stdout
    assert ddpipe("plan", *flags).returncode == 2


def test_steps_timed_on_the_same_kind_of_gpu_take_the_place_of_the_rates(corpus, site):
    recipe = small_recipe(corpus, schedule__mixture={32: 3, 128: 1}, train__precision="auto")
    cost = CostEstimate.of(recipe, plan_recipe(recipe, site), site, Rental(2, H100))
    here = choose(cost.works["plan"], H100, 2, site)
    estimated = {"seconds": {length: here.seconds_at(length) for length in (32, 128)}, "masked": 1}
    measured = {"ranks": 2, "seconds": {32: 100, 128: 900}, "masked": 1, "estimated": estimated}
    same, other = (replace(cost, measured=measured | {"device": name}) for name in ("NVIDIA H100 80GB HBM3", "cpu"))
    assert same.summary()["estimate"]["hours"] == pytest.approx(1)  # nine steps of 100 seconds and three of 900
    assert other.summary()["estimate"] == cost.summary()["estimate"] and "stay estimates" in [*other.warnings()][-1]


@pytest.mark.parametrize("flags", [["--nproc", 3], ["--gpus", 3], ["--gpus", 4, "--shard-group", 3], ["--gpu", "tpu"]])
def test_plan_refuses_what_train_would_before_it_reads_the_corpus(flags, recipe_file, site):
    done = ddpipe("plan", recipe_file, "--workspace", site.workspace, *flags)
    assert done.returncode == 2 and "Traceback" not in done.stderr and not (site.workspace / "shards").exists()


@pytest.mark.parametrize(
    "layout", [{}, {"layout__kind": "skyladder"}, {"layout__kind": "skyladder", "layout__mask": False}]
)
def test_a_budget_beyond_the_corpus_is_priced_as_one_within_it(layout, corpus, site):
    recipes = [small_recipe(corpus, schedule__steps=600, schedule__max_repeats=n, **layout) for n in (0, 20)]
    beyond, within = (plan_or_outlook(recipe, site) for recipe in recipes)
    assert isinstance(beyond, Outlook) and beyond.bucket_steps == within.bucket_steps
    contexts = [
        CostEstimate.of(recipes[0], plan, site).summary()["cost"]["plan"]["context"] for plan in (beyond, within)
    ]
    assert contexts[0] == pytest.approx(contexts[1], rel=0.1)


def test_a_branch_is_priced_beyond_what_its_parent_left_and_warned_of_longer_rows(corpus, site):
    settings = {"train__lr_schedule": "wsd", "train__cooldown": 0, "schedule__max_repeats": 0}
    recipe = small_recipe(corpus, schedule__mixture="natural", **settings)
    whole = plan_recipe(override(recipe, {"schedule.steps": None}), site).steps
    branch = override(recipe, {"train.branch": {"run": train(recipe, site).run_dir.name}})
    assert plan_or_outlook(override(branch, {"schedule.steps": whole}), site).filled == whole - 12
    longer = override(branch, {"layout.max_length": 512})
    assert any("outgrow the 128 positions" in text for text in warnings_on(longer, plan_recipe(longer, site), site))
