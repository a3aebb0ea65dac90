"""The example plants: that they state only their problem, and that they reach their published goals."""

import pytest
import yaml

from benchmarks.controllers import EXAMPLES, ROWS, measure
from dqn_core.spec.reading.load import load_spec


def test_every_example_plant_is_in_the_table_and_has_no_setting_of_the_learner():
    assert {*(EXAMPLES / "plants").glob("*.yaml")} < {row.spec for row in ROWS.values()}
    for row in ROWS.values():
        assert yaml.safe_load(row.spec.read_text("utf-8")).keys() == {"description", "env", "pipeline"}
        assert load_spec(row.spec).env.plant.observe is None


@pytest.mark.learning
@pytest.mark.parametrize("name", ROWS)
def test_four_seeds_of_five_reach_the_goal(name):
    results = [measure(ROWS[name].spec, {"seed": seed}) for seed in range(5)]
    print(*results, sep="\n")
    assert sum(map(ROWS[name].is_met, results)) >= 4
