import pytest

from benchmarks import loop


@pytest.mark.parametrize("options", [[], ["--no-learner"]])
def test_it_splits_a_steps_time(capsys, options):
    loop.main(["cartpole", "--seconds=0.05", *options])
    assert "simulator" in capsys.readouterr().out.partition("ms per step: ")[2]
