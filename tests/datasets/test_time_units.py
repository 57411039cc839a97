import pytest

from reelqa import ReelqaError
from tests.datasets.helpers import open_directory


def load_span(directory, unit, start, end, **options):
    """The columns are mapped, so that no heading is refused for being unusual."""
    table = f"clip,question,Start{unit},End{unit}\nk,Who?,{start},{end}"
    (directory / "test.csv").write_text(table)
    columns = (f"start=Start{unit}", f"end=End{unit}")
    return open_directory(directory, columns=columns, **options).load("test")[0].span


@pytest.mark.parametrize(
    ("unit", "start", "end"),
    [
        (" (min)", "0.5", "1.5"),
        (" (mins)", "0:30", "1:30"),
        ("_minutes", "0.5 min", "1.5"),
        (" [h]", 30 / 3600, 0.025),
        (" (msec)", "30000", "90000"),
        ("_us", "30000000", "90000000"),
        (" (mm.ss)", "0.30", "01.30"),
        (" (min.sec)", "0.30", "1.30"),
        (" (hh.mm.ss)", "0.00.30", "00.01.30"),
        (" (hhmmss)", "000030", "130"),
        ("_mmss", "30", "0130"),
        (" (mm:ss)", "0:30", "1:30"),
        (" (hh:mm:ss.ms)", "0:00:30.000", "0:01:30.000"),
        (" time (in seconds)", "30", "90"),
    ],
)
def test_unit_in_a_heading_is_applied(unit, start, end, tmp_path):
    assert load_span(tmp_path, unit, start, end) == pytest.approx((30, 90))


def test_hours_and_minutes(tmp_path):
    assert load_span(tmp_path, " (hh:mm)", "0:01", "1:02") == (60, 3720)


def test_minutes_need_no_columns_option(tmp_path):
    (tmp_path / "test.csv").write_text("clip,question,Start (min),End (min)\nk,Who?,1,2")
    assert open_directory(tmp_path).load("test")[0].span == (60, 120)


@pytest.mark.parametrize(
    ("unit", "start"),
    [
        (" (%)", "1"),
        (" (ticks)", "1"),
        (" (hh:mm:ss:ff)", "1"),
        (" (mm.ss)", "1.5"),
        (" (mm.ss)", "1.75"),
        (" (hhmmss)", "175"),
        (" (mm:ss)", "1.02"),
        (" (min)", "5 s"),
    ],
)
def test_unknown_unit_or_other_layout_is_refused(unit, start, tmp_path):
    with pytest.raises(ReelqaError, match="line 2, field 'Start"):
        load_span(tmp_path, unit, start, start)


def test_unit_on_one_heading_only_is_refused(tmp_path):
    (tmp_path / "test.csv").write_text("clip,question,start_ms,end\nk,Who?,1000,2000")
    with pytest.raises(ReelqaError, match="field 'end'"):
        open_directory(tmp_path).load("test")


def test_verbatim_cells_gives_the_spans_of_older_runs(tmp_path):
    assert load_span(tmp_path, " (min)", "1", "2", verbatim_cells=True) == (1, 2)
