import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.models import load_test_recipe

from edgereid import EdgeReidError
from edgereid.training.optimization import LearningRateSchedule
from edgereid.training.recipes import BUILT_IN_RECIPES
from edgereid.training.recipes.loading import get_setting_types


@pytest.mark.parametrize("name", BUILT_IN_RECIPES)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")])
def test_recipe_file_loads_in_common_encodings_and_line_endings(name, encoding, newline, tmp_path):
    (path := tmp_path / "mine.toml").write_text(f"# é\n{BUILT_IN_RECIPES[name].read_text()}", encoding, newline=newline)
    assert load_test_recipe(str(path)) == load_test_recipe(name)


def test_list_override_accepts_unquoted_strings():
    assert load_test_recipe("cet", ["data.simulate_infrared=[gate, 3]"]).data.simulate_infrared == ("gate", "3")


def test_overrides_are_converted_to_field_types():
    recipe = load_test_recipe(
        "hcstnet", ["seed=3", "model.temporal=gru", "optimizer.learning_rate=1", "data.simulate_infrared=[3]"]
    )
    assert (recipe.seed, recipe.model.temporal, recipe.optimizer.learning_rate) == (3, "gru", 1.0)
    assert recipe.data.simulate_infrared == (3,)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.row=2", "nearest is model.rows"),
        ("learning_rate=1", "nearest is optimizer.learning_rate"),
        ("optimiser.kind=sgd", "nearest is optimizer.kind"),
        ("epochs=3", "nearest is schedule.length"),
        ("model.parts=6", "no setting model.parts"),
        ("model.blocks=4", "<= 3.*model.blocks"),
        ("model.rows=two", "int.*model.rows"),
        ("model.temporal=lstm", "lstm.*cstb"),
        ("model.backbone=hf-hub:someone/net", "resnet18"),
        ("data.sampler=shuffled", 'requires data.sampler = "people"'),
        ("seed", "KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_key(override, message):
    with pytest.raises(EdgeReidError, match=message):
        load_test_recipe("hcstnet", [override])


@given(
    st.sampled_from([*get_setting_types(None), "model", "data", "seed.x"]),
    st.text(max_size=6) | st.sampled_from(["{}", "[]", "nan", "-1"]),
)
def test_arbitrary_override_gives_valid_recipe_or_edgereid_error(key, value):
    with contextlib.suppress(EdgeReidError):
        assert load_test_recipe("cet", [f"{key}={value}"]).model.height >= 16


def test_learning_rate_schedules_match_papers():
    hcstnet = LearningRateSchedule(load_test_recipe("hcstnet").schedule, 59, world_size=1)
    assert hcstnet.total_steps == 410 * 59
    assert [hcstnet.get_factor(59 * epoch) for epoch in (5, 10, 60, 109, 110)] == pytest.approx(
        [0.5, 1, 0.5, 0, 1], abs=0.01
    )
    cet, pcb = (LearningRateSchedule(load_test_recipe(name).schedule, 202, world_size=2) for name in ("cet", "pcb"))
    assert [cet.get_factor(101 * epoch) for epoch in (0, 9, 10, 59)] == pytest.approx([1, 1, 0.1, 1e-5])
    assert [pcb.get_factor(101 * epoch) for epoch in (39, 40, 59)] == pytest.approx([1, 0.1, 0.1])
