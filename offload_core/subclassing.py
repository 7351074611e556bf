"""What tensors with no memory of their own have in common."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

ALIASING_OPS = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


class ServesCopies(torch.Tensor):
    """Answers the calls that go past torch's dispatcher to a tensor's memory."""

    def _owned(self) -> torch.Tensor:
        """The values, for the caller to keep."""
        raise NotImplementedError

    def _exposed(self) -> torch.Tensor:
        """The values, kept for long enough that a kernel can be given their address."""
        raise NotImplementedError

    def data_ptr(self) -> int:
        return self._exposed().data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self._exposed().__dlpack__(*args, **kwargs)

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._owned().untyped_storage()

    def numpy(self, *, force: bool = False) -> Any:
        return self._owned().numpy(force=force)

    def tolist(self) -> Any:
        return self._owned().tolist()

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self._owned()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._owned().__reduce_ex__(protocol)


def written_tensors(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """The arguments that an op changes in place."""
    if func._schema.is_mutable:
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                yield from tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))
