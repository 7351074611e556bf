import pytest
import torch

from spillway.offload_core import VBAR
from spillway.offload_core.base.sizes import MIB

WEIGHT = 4 * MIB


class Model:
    """Drives a VBAR by hand. A resident's bytes are checked at every use, so a wrong signature shows."""

    def __init__(self, count, device):
        self.vbar = VBAR(count * WEIGHT, device)
        self.weights = [self.vbar.allocate(WEIGHT) for _ in range(count)]
        self.signatures = [None] * count

    def run(self, order=None):
        loaded, streamed = [], []
        for index in order or range(len(self.weights)):
            weight = self.weights[index]
            signature = self.vbar.fault(weight)
            if signature is None:
                streamed.append(index)
                continue
            if signature != self.signatures[index]:
                weight.memory.fill_(index + 1)
                self.signatures[index] = signature
                loaded.append(index)
            assert weight.memory.eq(index + 1).all()
            self.vbar.unpin(weight)
        return loaded, streamed


@pytest.fixture(autouse=True)
def room_for_twenty(monkeypatch):
    monkeypatch.setenv("SPILLWAY_VRAM_LIMIT", "80 MB")


def test_two_models_share_memory_and_nothing_is_loaded_twice(device):
    large = Model(30, device)
    assert large.run() == ([*range(20)], [*range(20, 30)])
    for _ in range(3):
        assert large.run() == ([], [*range(20, 30)])

    small = Model(6, device)
    assert small.run() == ([*range(6)], [])
    assert large.vbar.residency().resident_bytes == 14 * WEIGHT
    assert large.run() == ([], [*range(14, 30)])  # Its watermark holds, so the two do not thrash.
    assert small.run() == ([], [])

    large.vbar.prioritize()
    assert large.run() == ([*range(14, 20)], [*range(20, 30)])
    assert large.run() == ([], [*range(20, 30)])
    assert small.vbar.residency().committed_bytes == 0


def test_lower_addresses_win_whatever_the_order_of_use(device):
    model, backwards = Model(30, device), list(reversed(range(30)))
    model.run(backwards)
    assert model.run(backwards) == ([], backwards[:10])


def test_priority_outranks_recency(device):
    favourite, newcomer = Model(15, device), Model(15, device)
    favourite.vbar.prioritize("high")
    favourite.run()
    newcomer.vbar.prioritize()
    assert newcomer.run() == ([*range(5)], [*range(5, 15)])
    assert favourite.run() == ([], [])


def test_a_pinned_weight_survives_until_it_is_unpinned(device):
    model = Model(4, device)
    model.run()
    pinned = model.weights[3]
    signature = model.vbar.fault(pinned)
    model.vbar.set_watermark(WEIGHT)
    assert pinned.memory.eq(4).all()
    assert model.vbar.residency().pinned_bytes == WEIGHT
    model.vbar.unpin(pinned)
    assert model.vbar.residency().committed_bytes == WEIGHT
    model.vbar.prioritize()
    assert model.vbar.fault(pinned) not in (None, signature)


def test_neighbours_keep_the_page_that_they_share(device):
    vbar = VBAR(WEIGHT, device)
    first, second = vbar.allocate(1000), vbar.allocate(1000)
    for each in (first, second):
        vbar.fault(each)
        each.memory.fill_(7)
        assert each.memory.data_ptr() % 256 == 0
        vbar.unpin(each)
    vbar.set_watermark(first.end)
    assert first.memory.eq(7).all()
    assert (second.memory, vbar.residency().committed_bytes) == (None, vbar.page_bytes)


@pytest.mark.alone
def test_addresses_are_free_and_pages_are_really_taken_and_returned(device):
    import psutil

    def in_use():
        return -torch.cuda.mem_get_info()[0] if device.type == "cuda" else psutil.Process().memory_info().rss

    Model(1, device).run()
    start = in_use()
    vbar = VBAR(1 << 40, device)
    weight = vbar.allocate(64 * MIB)
    assert in_use() - start < 8 * MIB
    vbar.fault(weight)
    weight.memory.fill_(1)
    assert in_use() - start > 56 * MIB
    vbar.unpin(weight)
    vbar.set_watermark(0)
    assert in_use() - start < 8 * MIB


def test_misuse_is_refused(device):
    vbar = VBAR(1024, device)
    with pytest.raises(ValueError, match="1024 left"):
        vbar.allocate(2048)
    with pytest.raises(ValueError, match="not pinned"):
        vbar.unpin(vbar.allocate(8))
    with pytest.raises(ValueError, match="low, normal, high"):
        vbar.prioritize("urgent")
