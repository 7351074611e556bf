"""The names of ComfyUI's private API that the nodes rely on. It imports on any version, and is asked before the rest.

A test holds the list to what the source uses.
"""

import importlib
import pkgutil
import re

OLDEST = "0.30.0"
NEWEST_TESTED = "0.33.0"

NAMES = {
    "comfy": "model_prefetch",
    "comfy.cli_args.args": """async_offload disable_async_offload disable_mmap disable_pinned_memory novram reserve_vram
        vram_headroom""",
    "comfy.conds": "CONDCrossAttn CONDList CONDNoiseShape CONDRegular",
    "comfy.controlnet": "ControlNet",
    "comfy.float": "stochastic_rounding",
    "comfy.lora": "calculate_shape calculate_weight",
    "comfy.memory_management": "RAM_CACHE_HEADROOM",
    "comfy.model_management": """DISABLE_SMART_MEMORY InterruptProcessingException TOTAL_PINNED_MEMORY VRAMState
        current_loaded_models extra_reserved_memory force_channels_last free_memory get_free_memory get_torch_device
        is_oom lora_compute_dtype lowvram_available minimum_inference_memory should_use_bf16 soft_empty_cache
        throw_exception_if_processing_interrupted vram_state""",
    "comfy.model_patcher": "CoreModelPatcher ModelPatcher",
    "comfy.model_patcher.ModelPatcher": """add_callback_with_key apply_hooks cleanup clone current_loaded_device detach
        get_all_callbacks get_attachment get_combined_hook_patches get_free_memory get_key_patches is_clone is_dynamic
        load loaded_size memory_required model_patches_models model_size model_state_dict model_state_dict_for_saving
        partially_load partially_unload patch_hooks patch_model patch_weight_to_device set_attachments unpatch_hooks
        unpatch_model use_ejected""",
    "comfy.ops": "disable_weight_init fp8_ops manual_cast run_every_op",
    "comfy.patcher_extension": "CallbacksMP WrappersMP",
    "comfy.patcher_extension.CallbacksMP": "ON_LOAD",
    "comfy.patcher_extension.WrappersMP": "APPLY_MODEL CALC_COND_BATCH OUTER_SAMPLE SAMPLER_SAMPLE",
    "comfy.quant_ops": "QuantizedTensor",
    "comfy.sd": """CLIP CLIPType TEModel VAE detect_te_model load_diffusion_model_state_dict
        load_state_dict_guess_config load_text_encoder_state_dicts""",
    "comfy.sd.CLIP": "clone encode_from_tokens encode_from_tokens_scheduled generate get_sd",
    "comfy.sd.VAE": "decode decode_tiled encode encode_tiled get_sd",
    "comfy.utils": "DISABLE_MMAP MMAP_TORCH_FILES ProgressBar convert_old_quants get_attr set_attr string_to_seed",
    "comfy.weight_adapter": "BOFTAdapter LoRAAdapter OFTAdapter WeightAdapterBase",
    "comfy_aimdo.control": "lib",
    "comfy_execution.graph": "get_input_info",
    "comfy_execution.graph_utils": "is_link",
    "comfy_execution.progress": "ProgressHandler add_progress_handler get_progress_state",
    "comfy_execution.utils": "get_executing_context",
    "comfy_execution.validation": "validate_node_input",
    "nodes": "NODE_CLASS_MAPPINGS",
}
# Used where they exist.
OPTIONAL = (
    "comfy.cli_args.args.disable_comfy_compiler",
    "comfy.quant_ops.TensorWiseINT8Layout",
    "comfy.quant_ops.ck.int8_linear",
)


def shortcoming() -> str | None:
    """Why the nodes cannot run on this ComfyUI, in words for its user."""
    version = importlib.import_module("comfyui_version").__version__ if _exists("comfyui_version.__version__") else None
    if version and _numbers(version) < _numbers(OLDEST):
        return f"Spillway needs ComfyUI {OLDEST} or later, and this is {version}. Update ComfyUI."
    wanted = (f"{owner}.{name}" for owner, names in NAMES.items() for name in names.split())
    if missing := [name for name in wanted if not _exists(name)]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        return (
            f"This ComfyUI no longer has {missing[0]}{more}, which Spillway needs. "
            f"Update Spillway, or use ComfyUI {OLDEST} to {NEWEST_TESTED}."
        )
    return None


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _numbers(version: str) -> list[int]:
    return [int(each) for each in re.findall(r"\d+", version)]
