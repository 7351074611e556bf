"""An encoded weight as a tensor: `linear` runs on its parts, and every other op gets the decoded values."""

from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from ..base.layout import Layout, is_plain
from ..base.subclassing import ALIASING_OPS, ServesCopies, keep_exposed, mark_as_parameter, written_tensors
from ..files.file_map import files_of, reading, require_sound
from ..weights.form import Storage, WeightForm, with_operands
from ..weights.recipe import Patch, Recipe
from ..weights.source import Source
from .base import Decoding, Parts, Product, decoded_product

_OPERAND = "operand_"
_CANNOT_BE_CHANGED = "A quantized weight cannot be changed in place. Change it before quantizing."


class Spec(NamedTuple):
    """All of an `EncodedWeight` but its tensors."""

    encoding: Decoding
    encoded_shape: tuple[int, ...]
    dtype: torch.dtype
    product: Product | None  # None leaves it to torch, which is then given the very input that the layer has.
    patch: Patch | None = None

    def __repr__(self) -> str:
        """Cache keys hold it, so it has no address in it."""
        return f"{self.encoding}, {self.encoded_shape}, {self.dtype}"


class EncodedWeight(ServesCopies):
    spec: Spec
    parts: dict[str, torch.Tensor]  # The encoding's, and then the patch's operands.

    @staticmethod
    def __new__(cls: Any, spec: Spec, parts: Parts) -> "EncodedWeight":
        shape, device = (spec.patch and spec.patch.shape) or spec.encoded_shape, next(iter(parts.values())).device
        weight: EncodedWeight = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=spec.dtype, device=device)
        weight.__dict__.update(parts, spec=spec, parts=dict(parts), _device=device)
        return weight

    def __tensor_flatten__(self) -> tuple[list[str], Spec]:
        return list(self.parts), self.spec

    @staticmethod
    def __tensor_unflatten__(parts: Parts, spec: Spec, *_: Any) -> "EncodedWeight":
        return EncodedWeight(spec, parts)

    # Layers read these at every call, and torch's own would each pass through __torch_function__.
    device = property(lambda self: self._device)
    dtype = property(lambda self: self.spec.dtype)

    def as_parameter(self) -> "EncodedWeight":
        mark_as_parameter(self)
        return self

    def following(self, recipe: Recipe) -> "EncodedWeight":
        """The same weight, which decodes to the recipe's type and carries its patch."""
        operands = {
            f"{_OPERAND}{index}": each for index, each in enumerate(recipe.patch.operands if recipe.patch else ())
        }
        return EncodedWeight(
            self.spec._replace(dtype=recipe.dtype or self.dtype, patch=recipe.patch), self.parts | operands
        )

    @property
    def weight_storage(self) -> Storage:
        return _Quantized(self.spec.encoding.name)

    def decoded(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        encoding, shape, own_dtype, _, patch = self.spec
        with torch.no_grad():
            values = encoding.decode(self.parts, shape, dtype or own_dtype)
            return values if patch is None else patch.apply(values, self._operands())

    def checked_rows(self, x: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A linear's input as a matrix, and its bias, in the type to compute in. The kernels trust both."""
        outputs, inputs = self.spec.encoded_shape
        if x.shape[-1:] != (inputs,):
            raise ValueError(f"This layer takes {inputs} inputs, and was given a tensor of shape {tuple(x.shape)}.")
        if not x.is_floating_point():
            raise TypeError(f"This layer takes floats, and was given {x.dtype}.")
        if x.device != self.device:
            raise ValueError(f"This layer is on {self.device}, and its input on {x.device}.")
        if bias is not None and (bias.shape != (outputs,) or bias.device != x.device):
            raise ValueError(f"The bias must have {outputs} values, on {x.device}.")
        dtype = _compute_dtype(x)
        rows = x.reshape(-1, inputs)
        rows = rows if rows.dtype == dtype else rows.to(dtype)
        return rows, bias if bias is None or bias.dtype == dtype else bias.to(dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return (_linear if func is torch.nn.functional.linear else func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(each, cls) for each in written_tensors(func, args, kwargs)):
            raise RuntimeError(_CANNOT_BE_CHANGED)
        if func is torch.ops.aten.empty_like.default:
            shape_only = torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
            return func(shape_only, **kwargs | {"device": kwargs.get("device") or args[0].device})
        if not func.is_view:
            # A copy's bytes cross the link encoded, and a GPU decodes far sooner.
            target = args[0].device if func is torch.ops.aten.copy_.default else kwargs.get("device")
            args, kwargs = tree_map_only(cls, lambda each: each._towards(target).decoded(), (args, kwargs))
            return func(*args, **kwargs)
        # `to` and `contiguous` often change nothing, which their own definitions find out without the values.
        decomposed = func.decompose(*args, **kwargs)
        if decomposed is not NotImplemented:
            return decomposed
        base, *rest = args
        with torch.inference_mode(base.is_inference()), torch.no_grad():
            return cls(base.spec, base.parts) if func in ALIASING_OPS else func(base.decoded(), *rest, **kwargs)

    def _towards(self, device: torch.device | None) -> "EncodedWeight":
        if device is None or device.type != "cuda" or self.device.type != "cpu":
            return self
        on_files = [part for part in self.parts.values() if is_plain(part)]
        with reading(files_of(on_files)):
            require_sound(on_files)
            return EncodedWeight(self.spec, {name: part.to(device) for name, part in self.parts.items()})

    def _operands(self) -> list[torch.Tensor]:
        return [part for name, part in self.parts.items() if name.startswith(_OPERAND)]

    def _owned(self) -> torch.Tensor:
        return self.decoded()

    def _exposed(self) -> torch.Tensor:
        keep_exposed(next(iter(self.parts.values())), values := self.decoded())
        return values

    def _assign(self, values: torch.Tensor) -> None:
        raise RuntimeError(_CANNOT_BE_CHANGED)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        require_sound(self.parts.values())
        return _parameter(self.spec, {name: part.clone() for name, part in self.parts.items()})

    def __reduce_ex__(self, protocol: Any) -> Any:
        require_sound(self.parts.values())
        return super().__reduce_ex__(protocol) if self.spec.patch else (_parameter, (self.spec, self.parts))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"EncodedWeight({self.spec.encoding}, {tuple(self.shape)}, {self.dtype}, {self.device})"


class _Quantized(Storage):
    """The weight stays encoded wherever it is, and carries its recipe to the layer."""

    def __init__(self, name: str) -> None:
        self.name = name

    def form(self, stored: Any, source: Source, recipe: Recipe, device: torch.device) -> WeightForm:
        following = stored.following(recipe)
        layout, (encoding, shape, dtype, *_) = Layout([following]), following.spec
        scratch_bytes = recipe.scratch_bytes + encoding.scratch_bytes(shape, dtype, device)
        return WeightForm(
            with_operands(source, [], recipe)[0], layout, layout, layout, scratch_bytes, stored.requires_grad
        )


def _parameter(spec: Spec, parts: Parts) -> EncodedWeight:
    return EncodedWeight(spec, parts).as_parameter()


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def _compute_dtype(x: torch.Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not isinstance(weight, EncodedWeight) or isinstance(input, EncodedWeight):
        return torch.nn.functional.linear(input, weight, bias)
    encoding, _, _, product, patch = weight.spec
    if product is None:
        return torch.nn.functional.linear(input, weight.decoded(), bias)
    if patch is not None and patch.branch is None:
        return torch.nn.functional.linear(input, weight.decoded(_compute_dtype(input)), bias)
    (x, bias), (outputs, inputs) = weight.checked_rows(input, bias), weight.spec.encoded_shape
    y = (decoded_product if needs_gradient(x, bias) else product)(encoding, x, weight.parts, (outputs, inputs), bias)
    if patch is not None and patch.branch is not None:
        patch.branch(x, y, weight._operands())
    return y.view(*input.shape[:-1], outputs)
