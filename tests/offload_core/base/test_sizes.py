import pytest
from hypothesis import given
from hypothesis import strategies as st

from spillway.offload_core.base.sizes import FORMS, GIB, MIB, format_size, parse_size

CARD = 16 * GIB


@pytest.mark.parametrize(
    ("typed", "nbytes"),
    [
        ("auto", None),
        (" Auto\n", None),
        ("6 GB", 6 * GIB),
        ("6gb", 6 * GIB),
        ("6 GiB", 6 * GIB),
        ("6.5G", 6656 * MIB),
        ("6,5 GB", 6656 * MIB),
        ("6144 MB", 6 * GIB),
        ("0.125 GB", 128 * MIB),
        (".5 gb", 512 * MIB),
        ("6\N{NO-BREAK SPACE}GB", 6 * GIB),
        ("\N{FULLWIDTH DIGIT SIX}GB", 6 * GIB),
        ("50%", 8 * GIB),
        ("12,5 %", 2 * GIB),
        ("6", 6 * GIB),
        ("256", 256 * GIB),
        ("0", 0),
        (4096, 4096),
        (None, None),
    ],
)
def test_forms_that_people_type(typed, nbytes):
    assert parse_size(typed).resolve(CARD) == nbytes


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("6144", "needs a unit"),
        ("6,144 MB", "ambiguous"),
        ("1.024 GB", "ambiguous"),
        ("101%", "over 100%"),
        *((text, "is not a size") for text in ("", "six", "-1 GB", "6 GBs", "1e3 MB", "6 144 MB", "nan", "9" * 5000)),
        *((value, "neither") for value in (-1, 6.5, True)),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_refusal_names_the_setting_the_cause_and_the_forms(typed, cause):
    with pytest.raises(ValueError, match=f"^vram: .*{cause}") as refusal:
        parse_size(typed, "vram")
    assert FORMS in str(refusal.value)


@given(st.text(max_size=12) | st.text("0123456789.,% gGmMbBi", max_size=10))
def test_any_text_is_a_size_or_a_clear_refusal(text):
    try:
        nbytes = parse_size(text).resolve(CARD)
    except ValueError as refusal:
        assert FORMS in str(refusal)
    else:
        assert nbytes is None or nbytes >= 0


@given(st.integers(0, 1 << 44))
def test_a_named_minimum_is_enough_when_typed_back(nbytes):
    typed_back = parse_size(format_size(nbytes, round_up=True)).nbytes
    assert nbytes <= typed_back <= nbytes * 1.1 + 103
