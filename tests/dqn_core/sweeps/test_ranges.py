import pytest

from dqn_core.errors import InputError
from dqn_core.spec.reading.load import load_spec
from dqn_core.sweeps.ranges import Choices, Interval, parse_ranges, try_extremes, with_integer_keys


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0.9..0.999", Interval(0.9, 0.999)),
        ("-1. .. .5", Interval(-1, 0.5)),
        ("LOG:1e-4..1e-2", Interval(1e-4, 1e-2, log=True)),
        ("int:1..5", Interval(1, 5, integer=True)),
        ("logint:1_000..1e6", Interval(1000, 10**6, log=True, integer=True)),
        ("true,false", Choices([True, False])),
        ("[64],[64, 64],null", Choices([[64], [64, 64], None])),
        ("log:first,log:second", Choices(["log:first", "log:second"])),
        ("../a.npz,../b.npz", Choices(["../a.npz", "../b.npz"])),
    ],
)
def test_ranges_are_read(text, expected):
    assert parse_ranges([f"key={text}"]) == {"key": expected}


@pytest.mark.parametrize(
    ("assignments", "cause"),
    [
        (["key"], "takes KEY=RANGE"),
        (["key=1..2", "key=3..4"], "twice"),
        (["key=2..1"], "lower end comes first"),
        (["key=1..1"], "lower end comes first"),
        (["key=log:0..1"], "above 0"),
        (["key=int:0.5..3"], "integers as its ends"),
        (["key=lgo:1..2"], "log:LOW..HIGH"),
        (["key=0,1..0,9"], "numbers such as"),
        (["key=1..1e999"], "numbers such as"),
        (["key=1.."], "numbers such as"),
        (["key=1...5"], "two dots"),
        (["key=1:5"], "is not a range"),
        (["key="], "is not a range"),
        (["key=1e-3,0.001"], "a choice twice"),
    ],
)
def test_bad_ranges_are_refused(assignments, cause):
    with pytest.raises(InputError, match=cause):
        parse_ranges(assignments)


def test_values_are_short_but_stay_apart_and_within_the_range():
    assert Interval(1e-4, 1e-2, log=True).value_for(0.00123456789) == 0.001235
    assert Interval(0.9999, 0.99999).value_for(0.999951234567) == 0.99995123
    assert Interval(0, 0.123456).value_for(0.123455) == 0.123456


def read(values):
    return load_spec({"env": {"id": "CartPole-v1"}}, values)


def test_a_key_that_takes_no_fraction_gets_integers():
    ranges = parse_ranges(["agent.n_step=1..5", "train.batch_size=log:8..64", "agent.gamma=0..1", "env.kwargs.a=1..9"])
    found = with_integer_keys(ranges, read)
    assert [str(each) for each in found.values()] == ["int:1..5", "logint:8..64", "0..1", "1..9"]


def test_a_value_is_refused_only_if_it_suits_neither_end_of_the_other_keys():
    assert len(try_extremes(parse_ranges(["replay.capacity=10,1000", "agent.n_step=1,50"]), read)) == 4
    with pytest.raises(InputError, match=r"replay\.capacity must be at least 51"):
        try_extremes(parse_ranges(["replay.capacity=10,20", "agent.n_step=1,50"]), read)
