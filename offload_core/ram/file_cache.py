"""Tracks which of a model's weights it has put in the system's file cache, and takes out those that lose their place.

Left there, they would be more recent than the weights that are to be kept, and the system would evict the wrong ones.
"""

from collections.abc import Collection, Iterable, Mapping
from weakref import WeakSet

from ..planner.tiers import Tier
from ..weights.source import Source
from . import read_ahead


class FileCache:
    def __init__(self) -> None:
        self._cached = WeakSet[Source]()  # As far as we know. The system may have evicted them.
        self._dropped: set[Source] = set()

    def follow(
        self, tiers: Mapping[Source, Tier], streamed: Collection[Source], sent: Iterable[Source]
    ) -> tuple[set[Source], list[Source]]:
        """Returns the sources that must be read past the cache, and those to take out of it now."""
        uncached, coming = {source for source, tier in tiers.items() if tier is Tier.DISK}, set(sent)
        # A resident that happens to be cached is loaded from there first.
        uncached -= {each for each in (uncached & coming).difference(streamed) if _is_cached(each)}
        # The system reads on past a weight's end, so what follows one must be taken out again afterwards.
        will_read = any(each not in self._cached for each in coming - uncached)
        stale, self._dropped = [*uncached - self._dropped], set() if will_read else uncached
        self._cached |= coming
        self._cached -= {*stale, *coming & uncached}
        return uncached, stale

    def readings(self, tiers: Mapping[Source, Tier]) -> list[read_ahead.Reading]:
        lacking = (source for source, tier in tiers.items() if tier is not Tier.DISK and source not in self._cached)
        return [read_ahead.of_source(source, self._note_read) for source in lacking]

    def _note_read(self, source: Source) -> None:
        self._cached.add(source)
        self._dropped = set()


def drop_from_cache(sources: Iterable[Source]) -> None:
    for source in sources:
        for (_, data), span in zip(source.pieces, source.spans, strict=True):
            if span is not None:
                span.file_map.drop_from_cache(span.offset, data.numel())


def _is_cached(source: Source) -> bool:
    """Going by the middle of its first piece."""
    span = source.spans[0] if source.spans else None
    return span is not None and span.file_map.is_cached(span.offset + source.pieces[0].data.numel() // 2)
