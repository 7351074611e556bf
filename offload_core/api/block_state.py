"""A tensor that a block computes once and reads at every step, such as a cached attention prefix."""

import torch

from ..base.errors import require_module
from ..engine.registry import engine_of
from ..model.sites import Site
from ..model.states import NAMES_ATTRIBUTE, require_storable


def store_block_state(block: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Make a copy of `tensor` the block's attribute `name`, until that is stored again or set to None.

    In an offloaded model it waits in RAM and streams with the block's weights, or is resident once they all are.
    Elsewhere it is a buffer that `state_dict` leaves out.
    """
    require_module(block, "store_block_state")
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"store_block_state() needs a name that can be an attribute, not {name!r}.")
    require_storable(name, tensor)
    names = block.__dict__.get(NAMES_ATTRIBUTE, frozenset())
    is_state = name in names and name in block._buffers
    if not is_state and (getattr(block, name, None) is not None or name in block._parameters):
        raise ValueError(f"This {type(block).__name__} has a {name!r} already, which is not block state.")
    if engine := engine_of(block):
        engine.changes.store_states([(Site(block._buffers, name), tensor)])
    else:
        block._buffers[name] = tensor.detach().clone()
    block._non_persistent_buffers_set.add(name)
    block.__dict__.pop(name, None)  # As `self.prefix = None` left it.
    block.__dict__[NAMES_ATTRIBUTE] = names | {name}
