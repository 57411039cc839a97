from dataclasses import replace

import pytest

from reelqa import ReelqaError
from reelqa.experiments.sweep.grid import UNSET, Grid
from reelqa.experiments.sweep.planning import Planner
from tests.support import ROOT

BLOCK = [("block", {"dropout": dropout, "rank": rank}) for rank in (5, 15) for dropout in (0, 0.2)]


@pytest.fixture
def points(tmp_path):
    def expand(toml="", grid=None, **flags):
        config = tmp_path / "grid.toml"
        config.write_text(f"seed = 0\n{toml}")
        return replace(grid or Grid(), config=config).expand(replace(UNSET, **flags))[0]

    return expand


def list_fusions(points):
    actual = [(point.options.fusion, point.options.fusion_spec.options) for point in points]
    return sorted(actual, key=lambda pair: (pair[0], pair[1].get("rank"), pair[1].get("dropout")))


def test_a_flag_overrides_a_files_axis(points):
    assert [point.options.epochs for point in points("epochs = [1, 2]", epochs=3)] == [3]
    (point,) = points("model-options.width = [16, 32]", width=8)
    assert (point.options.width, point.options.model_options) == (8, ())


def test_an_empty_grid_table_is_a_point(points):
    actual = points("[[grid]]\nno-timestamps = true\n[[grid]]")
    assert [point.options.no_timestamps for point in actual] == [True, False]


def test_flags_override_a_preset_and_keep_its_folds(points):
    actual = points('dataset = "egovqa"', Grid(preset="hme", fusions=("mcb",)), text="bert")
    assert [(p.options.fold, p.options.text) for p in actual] == [(n, "bert") for n in range(3)]


def test_streams_and_columns_are_single_values(points):
    (point,) = points('streams = "S,frames-vit"\ncolumns = ["clip=Film", "question=Q"]')
    assert point.options.streams == ("subtitles", "frames-vit")
    assert point.options.columns == ("clip=Film", "question=Q")


def test_the_example_varies_block_beside_one_concat():
    actual, _ = Grid(config=ROOT / "examples/block_sweep.toml", seeds=(0,)).expand(UNSET)
    assert list_fusions(actual) == [*BLOCK, ("concat", {})]
    assert len({point.directory_name for point in actual}) == 5


@pytest.mark.parametrize(
    ("toml", "flag"),
    [
        ("", ("rank=5,15", "dropout=0,0.2")),
        ("", ("rank=[5,15]", "dropout=[0, 0.2]")),
        ("fusion_options.rank = [5, 15]\nfusion_options.dropout = 0.5", ("dropout=0,0.2",)),
        ('fusion-options = ["rank=5", "rank=15", "dropout=0,0.2"]', ()),
        ('fusion-options = [["rank=5", "dropout=0,0.2"], {rank = 15, dropout = [0, 0.2]}]', ()),
        ("fusion-options.rank = [5, 15]\n[[grid]]\nfusion-options = {dropout = [0, 0.2]}", ()),
    ],
)
def test_every_spelling_of_an_option_axis_gives_the_same_runs(points, toml, flag):
    actual = points(toml, Grid(fusions=("concat", "block")), fusion_options=flag)
    assert list_fusions(actual) == [*BLOCK, ("concat", {})]


def test_an_option_is_an_axis_only_for_the_models_that_have_it(points):
    actual = points('model = ["tvqa", "hme"]\nmodel-options = {width = 8, slots = [2, 3]}')
    assert [point.options.model_spec.options for point in actual] == [
        {"width": 8},
        {"width": 8, "slots": 2},
        {"width": 8, "slots": 3},
    ]


def test_a_list_is_one_value_for_an_option_that_takes_a_list(points):
    for value, expected in (("[4, 6]", [(4, 6)]), ("[[4], [4, 6]]", [(4,), (4, 6)])):
        actual = points(f'fusion = "mcb"\nfusion-options.extra_dims = {value}')
        assert [point.options.fusion_spec.options["extra_dims"] for point in actual] == expected


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('fusion = ["concat", "block"]\nfusion-options.rnak = 5', r"rnak.*block has .*rank"),
        ("model-options.layres = 2", "layres"),
        ('fusion = "block"\nfusion-options.rank = [5, "many"]', r"rank .* cannot be 'many'"),
        ('fusion = "block"\nfusion-options.rank = []', "rank"),
        ('fusion = "block"\nfusion-options = 5', "fusion-options cannot be 5"),
        ('fusion = ["concat", "blokc"]', "blokc"),
        ('fusion = "lost.py:Gated"', r"cannot import .*lost\.py"),
        ("learning-rate = 0.1\npick-learning-rate = [0.1, 0.2]", "pick-learning-rate"),
        ("batch-size = 4\nbatch_size = 8", "batch_size"),
        ("epochs = []", "epochs"),
        ("grid = 3", r"\[\[grid\]\]"),
        ("dataset = [[1]]", "unknown dataset"),
        (f"epochs = {list(range(1, 102))}\npatience = {list(range(1, 102))}", "10,000"),
    ],
)
def test_a_mistake_is_refused(points, toml, message):
    with pytest.raises(ReelqaError, match=message):
        points(toml)


def test_a_learning_rate_flag_replaces_the_files_pick(points):
    toml = "pick-learning-rate = [0.1, 0.2]"
    assert [(p.options.learning_rate, p.picks_rate) for p in points(toml)] == [
        (0.1, True),
        (0.2, True),
    ]
    (point,) = points(toml, learning_rate=0.3)
    assert (point.options.learning_rate, point.picks_rate) == (0.3, False)


def test_planning_drops_duplicate_runs(tiny, tmp_path):
    config = tmp_path / "grid.toml"
    config.write_text('seed = 0\nfusion = ["concat", "mcb"]\nfusion-dim = [8, 16]')
    planned = Planner().plan(Grid(config=config, probe=False), tiny)
    assert [run.record.settings.get("fusion.hidden_dim") for run in planned] == [None, 8, 16]


def test_modalities_adds_only_supported_ablations(tiny):
    grid = Grid(models=("tvqa", "dual-stream"), stream_sets=("S,I", "V,I"), seeds=(0,))
    planned = Planner().plan(replace(grid, modalities=True), tiny)
    ablations = [
        (
            run.record.settings["model"],
            "blind" if run.record.settings["blind"] else len(run.record.settings["streams"]),
        )
        for run in planned
    ]
    assert ablations.count(("tvqa", "blind")) == 1
    assert ablations.count(("tvqa", 1)) == 3
    assert ("dual-stream", 1) not in ablations


def test_planning_logs_an_unsupported_combination(tiny, capsys):
    Planner().plan(Grid(models=("tvqa", "dual-stream"), stream_sets=("I",), seeds=(0,)), tiny)
    assert "Left out of the grid: the dual-stream model" in capsys.readouterr().err
