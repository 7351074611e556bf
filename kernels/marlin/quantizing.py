"""Floats to Marlin codes and scales, by a search for the scale with the least squared error."""

from collections.abc import Callable, Iterator

import torch

from .packing import SCALE_DTYPE, SPAN, STRIP, Format, pack_codes, pack_scales, padded

ReadRows = Callable[[int, int], torch.Tensor]

# A slice takes about 24 bytes a weight, so a sixteenth of a layer takes less than the layer's decoded weight does.
_FEWEST_SLICES = 16
_LARGEST_SLICE = 8 << 20
_SMALLEST_SLICE = 1 << 17
# Each try puts a group's peak at this multiple of the lowest code, which has no positive twin. Above 1 it is clipped.
_TRIES_INT4 = [0.82 + 0.035 * step for step in range(14)]
_TRIES_INT4_PER_OUTPUT = [0.9 * 1.09**step for step in range(18)]
_TRIES_INT8 = [1.004 - 0.006 * step for step in range(8)]


class NotFiniteError(ValueError):
    """A weight is NaN or infinite."""


def quantize_in_slices(
    read_rows: ReadRows, outputs: int, inputs: int, packed_as: Format
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yields codes and scales for some strips at a time. The slices depend on the shape alone, so results repeat."""
    weights = min(_LARGEST_SLICE, max(_SMALLEST_SLICE, outputs * inputs // _FEWEST_SLICES))
    step = max(STRIP, weights // inputs // STRIP * STRIP)
    for start in range(0, outputs, step):
        yield _quantize(read_rows(start, min(outputs, start + step)), packed_as)


@torch.no_grad()
def _quantize(rows: torch.Tensor, packed_as: Format) -> tuple[torch.Tensor, torch.Tensor]:
    outputs, inputs = rows.shape
    matrix = torch.zeros(padded(outputs, STRIP), padded(inputs, SPAN), dtype=torch.float32, device=rows.device)
    matrix[:outputs, :inputs] = rows
    groups = matrix.view(len(matrix), packed_as.groups(inputs), -1)
    lowest, highest = groups.aminmax(dim=2, keepdim=True)
    peaks = torch.where(highest > -lowest, highest, lowest)
    if not (lowest + highest).isfinite().all():
        raise NotFiniteError("has NaN or infinite weights")
    search = _Search(groups, peaks, packed_as.bits)
    int4_tries = _TRIES_INT4 if packed_as.group_size else _TRIES_INT4_PER_OUTPUT
    for multiple in int4_tries if packed_as.bits == 4 else _TRIES_INT8:
        search.consider(peaks / (multiple * search.lowest_code))
    search.consider(search.best_fit_to_codes())
    values = search.codes(search.scales).to(torch.int8).view(matrix.shape)
    return pack_codes(values, packed_as.bits), pack_scales(search.scales[..., 0].to(SCALE_DTYPE))


class _Search:
    def __init__(self, groups: torch.Tensor, peaks: torch.Tensor, bits: int) -> None:
        self.lowest_code = -(1 << (bits - 1))
        self.scales = torch.zeros_like(peaks)
        self._errors = torch.full_like(peaks, torch.inf)
        self._groups = groups

    def codes(self, scales: torch.Tensor) -> torch.Tensor:
        divisors = torch.where(scales == 0, torch.inf, scales)
        return (self._groups / divisors).round_().clamp_(self.lowest_code, -1 - self.lowest_code)

    def consider(self, scales: torch.Tensor) -> None:
        scales = scales.to(SCALE_DTYPE).float()  # Judge each scale as it will be stored.
        codes = self.codes(scales)
        errors = torch.addcmul(self._groups, codes, scales, value=-1, out=codes).norm(dim=2, keepdim=True)
        self.scales = torch.where(errors <= self._errors, scales, self.scales)
        self._errors = torch.fmin(errors, self._errors)

    def best_fit_to_codes(self) -> torch.Tensor:
        codes = self.codes(self.scales)
        return (codes * self._groups).sum(2, keepdim=True) / codes.square_().sum(2, keepdim=True).clamp_(min=1)
