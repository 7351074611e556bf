"""`--quick`, which CI uses: it leaves out the tests marked `thorough`, and most crossings of a test's parameters."""

import itertools


def kept_when_quick(items):
    """Each value of each `parametrize` still runs at least once. Cases that will be skipped stay, to be seen."""
    usual = [item for item in items if not item.get_closest_marker("thorough")]
    cases = [item for item in usual if hasattr(item, "callspec") and not _is_skipped(item)]
    by_test = itertools.groupby(sorted(cases, key=_test_of), _test_of)
    spare = {item for _, own in by_test for item in _spare([*own])}
    return [item for item in usual if item not in spare]


def _spare(cases):
    unseen = set().union(*map(_values_of, cases))
    while unseen:
        cases.remove(best := max(cases, key=lambda case: len(unseen & _values_of(case))))
        unseen -= _values_of(best)
    return cases


def _values_of(case):
    return set(enumerate(case.callspec._idlist))


def _test_of(case):
    return case.nodeid.partition("[")[0]


def _is_skipped(item):
    return any(mark.args[0] for mark in item.iter_markers("skipif"))
