"""Activation order: which input each packed column stands for."""

import torch


def order_by_importance(importance: torch.Tensor, inputs: int) -> torch.Tensor:
    values = _one_for_each_input("importance", importance, inputs)
    return values.argsort(descending=True, stable=True).int()


def order_by_group(group_index: torch.Tensor, inputs: int, group_size: int) -> torch.Tensor:
    groups, order = _one_for_each_input("group_index", group_index, inputs).sort(stable=True)
    if not torch.equal(groups, (torch.arange(inputs) // group_size).double()):
        raise ValueError(f"group_index must count from 0 and give every group but the last {group_size} inputs.")
    return order.int()


def _one_for_each_input(name: str, given: torch.Tensor, inputs: int) -> torch.Tensor:
    values = torch.as_tensor(given).detach().cpu().double()
    if values.shape != (inputs,) or values.isnan().any():
        raise ValueError(f"{name} must have one number, and no NaN, for each of the {inputs} inputs.")
    return values
