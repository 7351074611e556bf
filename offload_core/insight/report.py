"""What a model holds, and what its latest run did."""

from dataclasses import dataclass

from ..base.sizes import format_size
from ..streaming.trace import RunStats


@dataclass(kw_only=True)
class Report(RunStats):
    """A step is one call of the model. The times are the run's latest readings."""

    name: str
    device: str
    priority: str
    weight_bytes: int
    table_bytes: int  # Looked up on the host, and not among the weights.
    budget_bytes: int
    minimum_bytes: int
    resident_bytes: int
    held_bytes: int
    ring_bytes: int
    pinned_bytes: int  # Residents that a layer is reading right now.
    ram_budget_bytes: int
    locked_ram_bytes: int
    private_ram_bytes: int  # Weights that have no file behind them.

    def __str__(self) -> str:
        rate = self.link_bytes_per_second
        link = "link idle" if rate is None else f"link {rate / 1e9:.1f} GB/s"
        disk = f" ({format_size(self.disk_bytes_per_step)} from disk)" if self.disk_bytes_per_step else ""
        return (
            f"{self.name}: {format_size(self.resident_bytes)} of {format_size(self.weight_bytes)} resident, "
            f"{format_size(self.streamed_bytes_per_step)} streamed a step{disk}, {link}, "
            f"{self.waiting_seconds_per_step * 1000:.0f} ms a step waiting for weights"
        )
