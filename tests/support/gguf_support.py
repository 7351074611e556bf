"""GGUF files, and a peer to compare with: ComfyUI-GGUF if COMFYUI_GGUF_PATH names it, else its behaviour restated."""

import collections
import functools
import itertools
import os

import comfy.float
import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import gguf
import torch

from spillway.kernels.gguf import reference
from spillway.kernels.gguf.blocks import FORMATS
from spillway.offload_core.files.gguf_file import PLAIN_KINDS
from testbed import checkpoints, gguf_files
from testbed.gguf_pack import imported_pack

REAL_PACK = os.environ.get("COMFYUI_GGUF_PATH")


def values_of(kind, shape, data):
    """In float32, which holds them exactly."""
    if kind in PLAIN_KINDS:
        return data.view(PLAIN_KINDS[kind]).view(shape).float()
    if kind in FORMATS:
        return reference.decode(data, FORMATS[kind], tuple(shape), torch.float32)
    return (
        torch.from_numpy(gguf.dequantize(data.cpu().numpy(), gguf.GGMLQuantizationType[kind]))
        .view(shape)
        .to(data.device)
    )


def every_kind():
    """Gives the blocks' linears each type in turn."""
    kinds = itertools.cycle([*FORMATS, "BF16", "F16", "F32"])
    return lambda name, shape: (
        next(kinds) if checkpoints.is_block_linear(name, shape) else "BF16" if len(shape) > 1 else "F32"
    )


@functools.cache
def flux_gguf(models, kind="mixed"):
    kind_of = every_kind() if kind == "mixed" else gguf_files.as_published(kind, "F16")
    return gguf_files.write(
        models.folder / f"flux-{kind}.gguf", gguf_files.random_stored(models.flux_shapes, kind_of), "flux"
    )


def load_by_peer(path, **advanced):
    folder_paths.add_model_folder_path("diffusion_models", str(path.parent))
    with torch.inference_mode():
        if REAL_PACK:
            return imported_pack(REAL_PACK).NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(path.name, **advanced)[0]
        Decoding.dequant_dtype = advanced.get("dequant_dtype")
        state = {each.name: GGMLTensor.read(each) for each in gguf.GGUFReader(path, "c").tensors}
        patcher = comfy.sd.load_diffusion_model_state_dict(
            state, {"custom_operations": DecodingOps}, disable_dynamic=True
        )
        patcher.__class__ = GGUFModelPatcher
        return patcher


def load_clip_by_peer(path, original_names, options):
    """Restated, it decodes only linears. `original_names` gives ComfyUI's name for each of the file's."""
    with torch.inference_mode():
        if REAL_PACK:
            pack = imported_pack(REAL_PACK).nodes
            state, operations, patcher_class = pack.gguf_clip_loader(str(path)), pack.GGMLOps, pack.GGUFModelPatcher
        else:
            state = {original_names[each.name]: GGMLTensor.read(each) for each in gguf.GGUFReader(path, "c").tensors}
            operations, patcher_class, Decoding.dequant_dtype = DecodingOps, GGUFModelPatcher, None
        options = options | {"custom_operations": operations, "initial_device": torch.device("cpu")}
        clip = comfy.sd.load_text_encoder_state_dicts([state], model_options=options, disable_dynamic=True)
        clip.patcher.__class__ = patcher_class
        return clip


def is_packed(tensor):
    return getattr(getattr(tensor, "tensor_type", None), "name", "F32") not in ("F16", "F32")


class GGMLTensor(torch.Tensor):
    """Bytes that claim the shape of their values, and take their attributes along when they move."""

    shape = property(lambda self: vars(self).get("tensor_shape", self.size()))

    @classmethod
    def read(cls, stored):
        tensor = torch.from_numpy(stored.data).as_subclass(cls)
        vars(tensor).update(tensor_type=stored.tensor_type, tensor_shape=torch.Size(stored.shape.tolist()[::-1]))
        return tensor

    def detach(self):
        return self

    def to(self, *args, **kwargs):
        moved = torch.Tensor.to(self, *args, **kwargs)
        vars(moved).update(vars(self))
        return moved


class Decoding:
    dequant_dtype = patch_dtype = None

    def get_weight(self, tensor, dtype):
        values = values_of(tensor.tensor_type.name, tensor.shape, tensor.as_subclass(torch.Tensor).flatten()).to(dtype)
        for patches, key in vars(tensor).get("patches", ()):
            values = comfy.lora.calculate_weight(patches, values, key)
        return values


class DecodingOps(comfy.ops.manual_cast):
    class Linear(Decoding, comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, state, prefix, *_):
            for name in ("weight", "bias"):
                if prefix + name in state:
                    setattr(self, name, torch.nn.Parameter(state[prefix + name], False))

        def forward_comfy_cast_weights(self, x):
            if not is_packed(self.weight):
                return super().forward_comfy_cast_weights(x).as_subclass(torch.Tensor)
            bias = None if self.bias is None else self.bias.as_subclass(torch.Tensor).to(x)
            return torch.nn.functional.linear(x, self.get_weight(self.weight.to(x.device), x.dtype), bias)


class GGUFModelPatcher(comfy.model_patcher.ModelPatcher):
    """Hangs a packed weight's patches on it, and merges all others in float32, however little room there is."""

    def load(self, *args, force_patch_weights=False, **kwargs):
        return super().load(*args, force_patch_weights=True, **kwargs)

    def patch_weight_to_device(self, key, device_to=None, **_):
        weight = comfy.utils.get_attr(self.model, key)
        if is_packed(weight):
            weight.patches = [(self.patches[key], key)] if key in self.patches else []
        elif key in self.patches:
            self.backup.setdefault(key, Backup(weight.to("cpu"), False))
            merged = comfy.lora.calculate_weight(self.patches[key], weight.to(device_to, torch.float32, copy=True), key)
            comfy.utils.set_attr_param(self.model, key, comfy.float.stochastic_rounding(merged, weight.dtype))


Backup = collections.namedtuple("Backup", ["weight", "inplace_update"])
