"""Several named modules under one budget."""

import random

import pytest
import torch
from core_support import make_stack, size_of

from spillway.offload_core import (
    BudgetTooSmallError,
    has_automatic_residency,
    is_resident,
    offload,
    preload,
    read_in_place,
    weights_may_move,
)


@pytest.fixture
def stacks(device):
    made = {name: make_stack(device, depth, seed=depth) for name, depth in (("text", 4), ("unet", 8), ("vae", 2))}
    return (
        {name: each[0] for name, each in made.items()},
        {name: each[1] for name, each in made.items()},
        made["vae"][2],
    )


def held(parts):
    return sum(report.held_bytes for report in parts.report().values())


@pytest.mark.parametrize("weights", ["as stored", "lossless"])
def test_the_budget_holds_after_every_layer_in_any_order_of_use(device, stacks, weights):
    (models, twins, x), chance, peaks = stacks, random.Random(0), []
    budget = size_of(models["unet"]) * 3 // 4
    parts = offload(models, device, vram=budget, weights=weights)
    for module in (module for model in models.values() for module in model.modules()):
        module.register_forward_hook(lambda *_: peaks.append(held(parts)))
    for _ in range(60):
        name, index = chance.choice([*models]), chance.randrange(2)
        match chance.randrange(5):
            case 0:
                assert torch.equal(models[name].blocks[index].up(x), twins[name].blocks[index].up(x))
            case 1:
                preload(models[name])
            case 2:
                parts[name].prioritize(chance.choice(["low", "normal", "high"]))
            case _:
                assert torch.equal(models[name](x), twins[name](x))
        peaks.append(held(parts))
    assert max(peaks) <= budget
    assert budget * 3 // 4 < parts["unet"].report().peak_vram_bytes <= budget


def test_the_running_part_gets_the_budget_and_parts_that_fit_together_stay(device, stacks):
    models, _, x = stacks
    offload(models, device, vram=size_of(models["unet"]) * 9 // 8)
    for name in ("text", "vae"):
        models[name](x)
    assert is_resident(models["text"]) and is_resident(models["vae"])
    models["unet"](x)
    assert [is_resident(model) for model in models.values()] == [False, True, False]


def test_parts_that_alternate_keep_their_residents_under_budgets_of_their_own(device, stacks):
    models, _, x = stacks
    share = size_of(models["text"]) * 3 // 4
    parts = offload(models, device, vram=2 * share)
    for name in ("text", "unet"):
        parts[name].rebudget(vram=share)
    with parts.run():
        for _ in range(4):
            models["text"](x), models["unet"](x)
    parts["vae"].rebudget(vram="auto")
    assert (has_automatic_residency(models["vae"]), parts["vae"].report().budget_bytes) == (False, 2 * share)
    assert all(0 < parts[name].report().loaded_bytes <= share for name in ("text", "unet"))


def test_a_part_called_inside_another_adds_only_its_minimum(device, stacks):
    (models, twins, x), peaks = stacks, []
    budget = size_of(models["unet"]) // 2
    parts = offload(models, device, vram=budget)
    for each in (models, twins):
        each["unet"].blocks[6].register_forward_hook(lambda _, __, y, each=each: each["text"](y))
    models["text"].register_forward_hook(lambda *_: peaks.append(held(parts)))
    assert torch.equal(models["unet"](x), twins["unet"](x))
    assert max(peaks) <= budget + parts["text"].report().minimum_bytes


def test_a_lower_budget_holds_on_return_and_one_too_small_names_what_runs_all(device, stacks):
    models, twins, x = stacks
    models["wide"] = torch.nn.Linear(x.shape[-1], 5 * x.shape[-1])
    with pytest.raises(BudgetTooSmallError, match="wide cannot run") as refusal:
        offload(models, device, vram=1)
    assert not any(map(weights_may_move, models.values()))
    parts, least = offload(models, device), refusal.value.minimum_bytes
    for model in models.values():
        preload(model)
    with pytest.raises(BudgetTooSmallError):
        parts.rebudget(vram=least - 1)
    assert all(map(is_resident, models.values()))
    parts.rebudget(vram=least)
    assert held(parts) <= least
    assert torch.equal(models["unet"](x), twins["unet"](x))
    assert parts.free_vram() > held(parts) == 0


def test_the_ram_budget_is_for_all_parts_together(device, stacks):
    models, twins, x = stacks
    models["table"] = read_in_place(torch.nn.Embedding(1024, x.shape[-1]))
    budget = size_of(models["unet"])
    parts = offload(models, device, vram=budget // 2, ram=budget)
    for name in 3 * [*twins]:
        assert torch.equal(models[name](x), twins[name](x))
    assert 0 < sum(each.private_ram_bytes + each.locked_ram_bytes for each in parts.report().values()) <= budget
    budgets = [each.ram_budget_bytes for each in parts.report().values()]
    with pytest.raises(ValueError, match=r"ram: 100\.0 KB is too little for what is read in place.*table\.weight"):
        parts.rebudget(ram="100 KB")
    assert [each.ram_budget_bytes for each in parts.report().values()] == budgets


def test_other_values_are_left_alone_and_releasing_leaves_plain_modules(device, stacks):
    models, twins, x = stacks
    before = {name: [*map(id, model.parameters())] for name, model in models.items()}
    with offload({**models, "scheduler": object(), "checker": None, "refiner": models["unet"]}, device) as parts:
        assert [*parts] == ["text", "unet", "vae", "refiner"]
        assert parts["refiner"] is parts["unet"]
        assert parts.report()["vae"].name == "vae"
        models["unet"](x)
    for name, model in models.items():
        assert [*map(id, model.parameters())] == before[name]
        assert not any("forward" in vars(module) for module in model.modules())
        assert torch.equal(model.to(device)(x), twins[name](x))
    with pytest.raises(RuntimeError, match="has been released"):
        parts.free_vram()


def test_refusals_leave_every_part_plain(device, stacks):
    models, _, _ = stacks
    with pytest.raises(ValueError, match=r"no torch\.nn\.Module in the dict"):
        offload({"scheduler": None}, device)
    with pytest.raises(TypeError, match="entry only with one module"):
        offload(models, device, entry=models["unet"])
    with pytest.raises(ValueError, match=r"unet\.blocks\.2\.norm\.weight and block\.norm\.weight are tied"):
        offload({**models, "block": models["unet"].blocks[2]}, device)
    norm = torch.nn.BatchNorm1d(4, affine=False)
    with pytest.raises(ValueError, match=r"first\.0 and second are tied"):
        offload({**models, "first": torch.nn.Sequential(norm), "second": norm}, device)
    with pytest.raises(ValueError, match="meta device"):
        offload({**models, "empty": torch.nn.Linear(2, 2, device="meta")}, device)
    assert not any(map(weights_may_move, models.values()))
