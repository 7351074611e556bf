"""Which nodes show a run's outcome."""

import pytest

from spillway.nodes.comfyui.origin import Kind
from spillway.nodes.comfyui.running.graph import suppliers
from spillway.nodes.definitions.load_checkpoint import LoadCheckpointWithOffload
from spillway.nodes.definitions.load_with_offload import LoadWithOffload
from spillway.nodes.definitions.set_vram_budget import SetVRAMBudget
from testbed.jobs import checkpoint_job, node, with_our_loaders, with_settings


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    import nodes
    from comfy_extras.nodes_custom_sampler import BasicGuider
    from comfy_extras.nodes_model_merging import ModelMergeSimple

    for each in (LoadCheckpointWithOffload, LoadWithOffload, SetVRAMBudget, BasicGuider):
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, each.GET_SCHEMA().node_id, each)
    monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, "ModelMergeSimple", ModelMergeSimple)


@pytest.mark.parametrize("ours", [True, False])
def test_each_part_of_a_checkpoint_has_its_own_nodes(ours):
    job = checkpoint_job("sd.safetensors", "a weir")
    for slot in range(3):
        job = with_settings(job, ["checkpoint", slot], vram="1 GB")
    for slot, (consumer, kind) in enumerate({"sampler": Kind.MODEL, "text": Kind.CLIP, "decode": Kind.VAE}.items()):
        found = suppliers(with_our_loaders(job) if ours else job, consumer, kind, "sd.safetensors")
        assert found == {f"SpillwaySetVRAMBudget after ['checkpoint', {slot}]", *(["checkpoint"] * ours)}


def test_behind_a_guider_and_a_merge_the_branch_of_the_models_file_is_taken():
    job = {
        **{name: node("SpillwayLoadWithOffload", model_name=f"sub\\{name}.safetensors") for name in ("a", "ba")},
        **{f"{name} budget": node("SpillwaySetVRAMBudget", model=[name, 0]) for name in ("a", "ba")},
        "merge": node("ModelMergeSimple", model1=["ba budget", 0], model2=["a budget", 0]),
        "guider": node("BasicGuider", model=["merge", 0]),
        "sampler": node("SamplerCustomAdvanced", guider=["guider", 0]),
    }
    assert suppliers(job, "sampler", Kind.MODEL, "sub\\ba.safetensors") == {"ba", "ba budget"}
    assert suppliers(job, "made while the job ran", Kind.MODEL, "a.safetensors") == set()
