"""The entries of a module's `_parameters` dicts: what the engine puts there, and what other code has put there."""

import itertools
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch

from ..base.gradients import share_gradient
from ..base.layout import Layout, plain_parts, with_parts
from ..base.names import named_modules
from ..base.scope import Scope
from ..base.sizes import Size
from ..base.system_ram import fits_in_ram
from ..base.watched import Forwarding, forward_to, mend_broken_parameters, set_data, stop_forwarding
from ..files.spill import spilled
from ..weights.placeholder import Lender, Placeholder, is_left_over, own_copy_of, placeholder_for, whole_weight_of
from ..weights.weight import Weight
from .in_place import is_read_in_place

# On a parameter that is mapped from a file in another type than the module's own.
PLAIN_DTYPE_ATTRIBUTE = "_spillway_plain_dtype"
_REQUIRES_GRAD, _STORED_VERSION = operator.attrgetter("requires_grad"), operator.attrgetter("stored._version")

NamedTensors = dict[str, Any]  # A module's `_parameters` or `_buffers`. Unlike the module, it leads to no cycle.


class Site(NamedTuple):
    """One key of a module's `_parameters` or `_buffers`."""

    tensors: NamedTensors
    name: str


def plug_in(pairs: Iterable[tuple[Site, torch.Tensor]]) -> None:
    for (tensors, name), tensor in pairs:
        tensors[name] = tensor


class Sites:
    """Maps sites to weights, and iterates over the weights.

    During a run, a site holds its weight's placeholder or, for a small weight, its copy on the device. At rest it holds
    a placeholder of the plain module's values, whatever patches the last run had.
    """

    def __init__(self, device: torch.device, lender: "weakref.ref[Lender]") -> None:
        self.at_rest = False
        self.weight_at: dict[tuple[int, str], Weight] = {}
        self.placeholders: dict[Weight, torch.Tensor] = {}
        self.loaded: dict[Weight, torch.Tensor] = {}
        self.by_placeholder: dict[int, Weight] = {}  # By its id.
        self._device = device
        self._lender = lender
        self._sites: dict[Weight, list[Site]] = {}
        self._shown: dict[Weight, torch.Tensor] = {}
        self._resting: dict[Weight, torch.Tensor] = {}
        self._originals: weakref.WeakKeyDictionary[Weight, weakref.ref[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._kept: dict[Weight, torch.Tensor] = {}  # The originals of the weights that are still in the module.
        self._versions: dict[Weight, int] = {}
        self._unchanged: object = None  # The signs of change as they were when a search last found none.
        self._put_aside: list[tuple[Site, torch.Tensor]] = []
        self._ever_seen: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._modules: list[weakref.ref[torch.nn.Module]] = []
        self._dicts: list[NamedTensors] = []
        self._contents: list[int] = []
        self._children: list[int] | None = None
        self._positions: dict[tuple[int, str], int] = {}

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._sites)

    def __contains__(self, weight: Weight) -> bool:
        return weight in self._sites

    def weights_in(self, tensors: NamedTensors) -> dict[str, Weight]:
        return {name: weight for name in tensors if (weight := self.weight_at.get((id(tensors), name)))}

    def have_been_rearranged(self) -> bool:
        """Whether other code has added, removed or replaced a parameter or a module. Every step asks."""
        contents = [*map(id, itertools.chain.from_iterable(map(dict.values, self._dicts)))]
        return contents != self._contents or self._ids_of_children() != self._children

    def has_changed_in(self, tensors: NamedTensors) -> bool:
        """Whether one layer's parameters have been replaced, or written behind our back."""
        for name, tensor in tensors.items():
            weight = self.weight_at.get((id(tensors), name))
            if tensor is not (None if weight is None else self._shown[weight]):
                return True
            if weight is not None and self._shown[weight].requires_grad != weight.stored.requires_grad:
                return True
            if weight in self._versions and weight.stored._version != self._versions[weight]:
                return True
        return False

    def arrangement(self) -> object:
        return {site: (weight, weight.name) for site, weight in self.weight_at.items()}

    def changed_behind_our_back(self) -> list[Weight]:
        """The weights changed through an alias of their RAM, or by `requires_grad_`. Every step asks."""
        if self._unchanged == (signs := self._signs_of_change()):
            return []
        changed = [weight for weight, version in self._versions.items() if weight.stored._version != version]
        for weight in [each for each, shown in self._shown.items() if shown.requires_grad != each.stored.requires_grad]:
            with torch.inference_mode(weight.stored.is_inference()):
                weight.stored.requires_grad_(self._shown[weight].requires_grad)
            changed.append(weight)
        self._unchanged = None if changed else signs
        return changed

    def survey(self, root: torch.nn.Module, ram: Size, scope: Scope) -> None:
        """Find the module's weights, keeping those that are known. Nothing is shown of new ones until `renew`."""
        mend_broken_parameters(root)
        known = {id(shown): weight for weight, shown in self._shown.items()}
        for _, (tensors, name) in _walk(root):
            if is_left_over(left := tensors[name]):
                tensors[name] = own_copy_of(left)
        found = [(name, site, site.tensors[site.name]) for name, site in _walk(root)]
        for _, _, tensor in found:
            if id(tensor) not in known and (weight := whole_weight_of(tensor, self._lender)):
                known[id(tensor)] = weight
        new = {id(tensor): tensor for _, _, tensor in found if id(tensor) not in known and _has_values(tensor)}
        on_host, sites, weight_at = _on_host(list(new.values()), ram, scope), dict[Weight, list[Site]](), {}
        for name, site, tensor in found:
            if id(tensor) in new and id(tensor) not in known:
                known[id(tensor)] = self._new_weight(name, tensor, on_host[id(tensor)])
            if weight := known.get(id(tensor)):
                weight_at[id(site.tensors), site.name] = weight
                weight.name = weight.name if weight in sites else name  # Patches go by where it is now.
                sites.setdefault(weight, []).append(site)
                earlier = self.weight_at.get((id(site.tensors), site.name), weight)
                if earlier is not weight and earlier.recipe.patch is not None and not self.at_rest:
                    self._put_aside.append((site, self._resting_placeholder(earlier)))
        for weight in self._sites.keys() - sites.keys():
            self.loaded.pop(weight, None)
            self.show(weight)
            self.by_placeholder.pop(id(self.placeholders.pop(weight)), None)
            for each in (self._shown, self._resting, self._versions, self._kept):
                each.pop(weight, None)
        self._sites, self.weight_at = sites, weight_at
        self._remember_arrangement(root)

    def renew(self, weight: Weight, make: Callable[[], torch.Tensor]) -> None:
        """Call for a new weight, and after its values or its recipe have changed. `make` makes a placeholder."""
        for placeholders in (self.placeholders, self._resting):
            if isinstance(kept := placeholders.get(weight), Placeholder) and len(weight.form.served.parts) == 1:
                kept.follow_layout()
                share_gradient(kept.requires_grad_(weight.stored.requires_grad), weight)
            elif kept is not None:
                self.by_placeholder.pop(id(placeholders.pop(weight)), None)
        if weight not in self.placeholders:
            self.placeholders[weight] = make()
            self.by_placeholder[id(self.placeholders[weight])] = weight
        self.follow_move(weight)
        self._put(weight, self._to_show(weight), self._sites[weight])

    def follow_move(self, weight: Weight) -> None:
        self._versions.pop(weight, None)
        self._unchanged = None
        if weight.is_private and not weight.stored.is_inference():
            self._versions[weight] = weight.stored._version
        if (original := self._own_original(weight)) is not None:
            set_data(original, weight.stored)  # Which lets go of the memory that it had.
            forward_to(original, self._resting_placeholder(weight))

    def show(self, weight: Weight) -> None:
        """Put the right tensor in the weight's sites, except where other code has put something else."""
        before, tensor = self._shown[weight], self._to_show(weight)
        if tensor.requires_grad != before.requires_grad:
            tensor.requires_grad_(before.requires_grad)
        self._put(weight, tensor, self._sites_showing(weight))

    def set_resting(self, at_rest: bool) -> None:
        if at_rest != self.at_rest:
            self.at_rest = at_rest
            for weight in self._sites:
                if not at_rest and weight.plain_device.type != "cpu":
                    weight.plain_device = torch.device("cpu")
                    cast(Placeholder, self._resting_placeholder(weight)).follow_layout()
                self.show(weight)
            # As on a plain module, what took the place of a patched weight goes with the patch.
            plug_in(reversed(self._put_aside))
            self._put_aside.clear()

    def give_back(self) -> None:
        """Put real tensors in place of all our placeholders, in the modules that have left the model too."""
        plug_in(reversed(self._put_aside))
        known = {id(shown): weight for weight, shown in self._shown.items()}
        parameters: dict[Weight, torch.Tensor] = {}

        def parameter_of(weight: Weight) -> torch.Tensor:
            if weight not in parameters:
                parameters[weight] = self._plain_parameter(weight)
            return parameters[weight]

        for tensors in [module._parameters for module in self._ever_seen]:
            for name, tensor in [*tensors.items()]:
                if tensor is None:
                    continue
                if weight := known.get(id(tensor)) or whole_weight_of(tensor, self._lender):
                    tensors[name] = parameter_of(weight)  # type: ignore[assignment]
                elif isinstance(tensor, Placeholder) and tensor._lender is self._lender:
                    view = tensor.view_of(plain_parts(tensor._weight.stored)[tensor._index])
                    tensors[name] = torch.nn.Parameter(view, tensor.requires_grad)
        for weight in [*self._originals]:
            parameter_of(weight)
        for weight, held in self.loaded.items():  # Other code still has these.
            if len(weight.form.served.parts) == 1:
                set_data(held, weight.stored)
        for each in (self.loaded, self._shown, self.placeholders, self._resting, self._kept):
            each.clear()

    def _signs_of_change(self) -> object:
        with torch._C.DisableTorchFunctionSubclass():  # Or torch would look for an override at each read.
            return [*map(_REQUIRES_GRAD, self._shown.values())], [*map(_STORED_VERSION, self._versions)]

    def _new_weight(self, name: str, parameter: torch.Tensor, on_host: torch.Tensor) -> Weight:
        if type(parameter) not in (torch.nn.Parameter, Forwarding):
            return Weight(name, on_host, self._device)
        with torch._C.DisableTorchFunctionSubclass(), torch.inference_mode(on_host.is_inference()):
            stored = torch.Tensor._make_subclass(torch.nn.Parameter, on_host.detach(), parameter.requires_grad)
            stored.__dict__.update({key: value for key, value in vars(parameter).items() if key != "target"})
            weight = Weight(name, stored, self._device)
            weight.grad = None if parameter.grad is None else parameter.grad.cpu()
        weight.plain_dtype = stored.__dict__.get(PLAIN_DTYPE_ATTRIBUTE, stored.dtype)
        self._originals[weight] = weakref.ref(self._kept.setdefault(weight, parameter))
        return weight

    def _own_original(self, weight: Weight) -> torch.Tensor | None:
        """The Parameter object that the module first had, unless another offloaded module took it before us."""
        original = reference() if (reference := self._originals.get(weight)) else None
        is_anothers = isinstance(original, Forwarding) and whole_weight_of(original, self._lender) is None
        return None if is_anothers else original

    def _plain_parameter(self, weight: Weight) -> torch.Tensor:
        weight.take_up_write()
        parameter, original = weight.stored, self._own_original(weight)
        self._originals.pop(weight, None)
        with torch.inference_mode(parameter.is_inference()):
            if original is not None:
                stop_forwarding(original)
                set_data(original, parameter)
                parameter = original.requires_grad_(parameter.requires_grad)
            elif not isinstance(parameter, torch.nn.Parameter):
                parameter = torch.nn.Parameter(parameter, parameter.requires_grad)
        parameter.__dict__.pop(PLAIN_DTYPE_ATTRIBUTE, None)
        if weight.plain_dtype != parameter.dtype:
            parameter.__dict__[PLAIN_DTYPE_ATTRIBUTE] = weight.plain_dtype
        if parameter.requires_grad or weight.grad is None:
            parameter.grad = None if weight.grad is None else weight.grad.to("cpu", parameter.dtype)
        weight.move_to(parameter)
        if weight.plain_device.type != "cpu":
            set_data(parameter, parameter.detach().to(weight.plain_device).to(weight.plain_dtype))
        return parameter

    def _sites_showing(self, weight: Weight) -> list[Site]:
        return [site for site in self._sites[weight] if site.tensors.get(site.name) is self._shown[weight]]

    def _to_show(self, weight: Weight) -> torch.Tensor:
        return self._resting_placeholder(weight) if self.at_rest else self.loaded.get(weight, self.placeholders[weight])

    def _resting_placeholder(self, weight: Weight) -> torch.Tensor:
        if weight not in self._resting:
            self._resting[weight] = placeholder_for(weight, self._lender, at_rest=True)
        return self._resting[weight]

    def _put(self, weight: Weight, tensor: torch.Tensor, sites: Iterable[Site]) -> None:
        self._shown[weight], self._unchanged = tensor, None
        for tensors, name in sites:
            tensors[name] = tensor
            self._contents[self._positions[id(tensors), name]] = id(tensor)

    def _remember_arrangement(self, root: torch.nn.Module) -> None:
        modules = [*root.modules()]
        self._ever_seen.update(modules)
        self._modules, self._dicts = [*map(weakref.ref, modules)], [module._parameters for module in modules]
        self._contents = [id(tensor) for tensors in self._dicts for tensor in tensors.values()]
        keys = ((id(tensors), name) for tensors in self._dicts for name in tensors)
        self._positions, self._children = dict(zip(keys, itertools.count())), self._ids_of_children()

    def _ids_of_children(self) -> list[int] | None:
        """The ids of all submodules. None if a module is gone, since another may have its id now."""
        try:
            return [id(child) for module in self._modules for child in module()._modules.values()]  # type: ignore[union-attr]
        except AttributeError:
            return None


def require_values(name: str, tensor: torch.Tensor) -> None:
    is_placeholder = any(isinstance(part, Placeholder) for part in plain_parts(tensor))
    if (is_placeholder and not is_left_over(tensor)) or is_read_in_place(tensor):
        raise ValueError(f"{name} is offloaded already. Release its handle first.")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values. Load the weights first.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ValueError(f"{name} is sparse or nested. Only dense tensors can be spilled or offloaded.")


def _walk(root: torch.nn.Module) -> Iterator[tuple[str, Site]]:
    for prefix, module in named_modules(root):
        for name, parameter in module._parameters.items():
            if parameter is not None:
                yield f"{prefix}.{name}" if prefix else name, Site(module._parameters, name)


def _has_values(tensor: torch.Tensor) -> bool:
    """Whether it is a dense tensor with data. Any other, such as another model's placeholder, is left alone."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    return is_dense and not any(isinstance(part, Placeholder) for part in plain_parts(tensor))


def _on_host(parameters: list[torch.Tensor], ram: Size, scope: Scope) -> dict[int, torch.Tensor]:
    """Each parameter by its identity or, for one on a device, a copy: in RAM if they all fit, else in a file."""
    elsewhere = [parameter for parameter in parameters if parameter.device.type != "cpu"]
    if fits_in_ram(Layout(elsewhere).data_bytes, ram):
        copies: list[torch.Tensor] = []
        for each in elsewhere:
            scope.checkpoint()
            with torch.inference_mode(each.is_inference()):
                copies.append(
                    torch.nn.Parameter(with_parts(each, lambda part: part.detach().cpu()), each.requires_grad)
                )
    else:
        copies = spilled(elsewhere, scope)
    return {id(each): each for each in parameters} | dict(zip(map(id, elsewhere), copies, strict=True))
