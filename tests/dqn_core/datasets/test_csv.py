import tracemalloc

import numpy as np
import pandas  # noqa: F401  # before memory is traced
import pytest

from dqn_core.datasets import table
from dqn_core.datasets.sources import open_source
from dqn_core.errors import InputError
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.init import ImportData
from tests.support.own_code import SHORT
from tests.support.own_networks import stored
from tests.support.plant_models import LAG, TRACKING, plant_spec, response
from tests.support.recorded import read
from tests.support.runs import train

LOG = """\
episode,obs_0,obs_1,action,reward,done
1,0.5,1200.5,0,-1,0
1,1.125,2,1,0.25,1
2,3,4,1,2,0
2,5,6,0,3,0
"""
EUROPEAN = LOG.replace(",", ";").replace(".", ",")


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (tmp_path / "log.csv").write_bytes(text.encode(encoding))
        return tmp_path / "log.csv"

    return save


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        EUROPEAN,
        LOG.replace(",", ";"),
        EUROPEAN.replace(";", "\t"),
        "\ufeffsep=;\r\n" + EUROPEAN.replace("\n", ";;\r\n") + ";;;;;;;\r\n",
        "Bench 3, second try\nSample time;0,01\n\n" + EUROPEAN.replace("done\n", "done\n;m;m/s;V;;\n"),
        "# " + LOG.replace("\n2,3", "\n\n# paused\n2,3"),
        "\n".join(",".join(f'"{cell}"' for cell in line.split(";")) for line in EUROPEAN.splitlines()),
        EUROPEAN.replace("1200,5", "1.200,5").replace(";0\n", ";FALSCH\n").replace(";1\n", ";WAHR\n"),
        EUROPEAN.replace("1200,5", "1\u202f200,5").replace("-1", "\u22121"),
        LOG.replace("1200.5", '"1,200.5"').replace("\n1,", "\nrun A,").replace(",", ", ").replace("1, 200", "1,200"),
        LOG.replace("obs_0,obs_1,action,reward,done", "Obs1 [m],Obs2 (m/s),ACTION, Reward ,IsDone"),
        LOG.replace(",", "  ").replace("obs_0", "obs_0 [m]").replace("episode", "# episode"),
        LOG.replace("done\n", "done,note\n").replace("0\n", '0,"a 5"" pipe,\nwarm"\n').replace("1\n", '1,5" pipe\n'),
        LOG + "Total,9.625,1212.5,2,4.25,1\n",
    ],
)
def test_a_file_as_a_spreadsheet_saves_it_needs_no_option(saved, any_block_size, text):
    found = read(saved(text))
    assert found["observation"] == [[0.5, 1200.5], [1.125, 2], [3, 4]]
    assert found["next_observation"] == [[1.125, 2], [1.125, 2], [5, 6]]
    assert (found["action"], found["reward"], found["terminated"]) == ([0, 1, 1], [-1, 0.25, 2], [0, 1, 0])
    assert found["first"] == [True, False, True]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (EUROPEAN.replace("1,125", "1.125"), "row 3 of column 'obs_0' holds '1.125', which could be 1125 or 1.125"),
        ("obs;action;reward\n1;0;1\n2.500;1;1\n", "row 3 of column 'obs' .* could be 2500 or 2.500"),
        ('obs,action,reward\n1,0,1\n2,1,"1,250"\n', "row 3 of column 'reward' .* could be 1250 or 1.250"),
        (EUROPEAN.replace("0,25", "0.25"), "row 3 of column 'reward' holds '0.25', but .* is a comma"),
        (LOG.replace("0.25", "0,25"), "row 3 has 7 cells.*Decimal commas need quotes"),
        (LOG.replace("3,4,", "3,"), "row 4 has 5 cells"),
        (LOG.replace("1.125,2,", "1.125,,"), "row 3 of column 'obs_1' is empty"),
        (LOG.replace("3,4,1", "3,4,"), "row 4 of column 'action' is empty"),
        (LOG.replace("3,4,", "3,#DIV/0!,"), "row 4 of column 'obs_1' holds '#DIV/0!', which is not a number"),
        (LOG.replace("3,4,", "3,1_0,"), "row 4 of column 'obs_1' holds '1_0'"),
        (LOG.replace("3,4,", "3,inf,"), "row 4 of column 'obs_1' holds .*inf"),
        (LOG.replace("1,0.5,1200.5,0,-1,0", "1,a,b,c,d,0"), "row 2 of column 'obs_0' holds 'a'"),
        (LOG.replace("\n2,5", "\n1,5"), "row 5 of column 'episode' goes back to episode 1"),
        (LOG.replace("\n2,5", "\n,5"), "row 5 of column 'episode' is empty"),
        (LOG.replace("episode", "reward"), "columns 1 and 5 are both named 'reward'"),
        (LOG.replace("episode", "actions"), "both 'actions' and 'action'"),
        (LOG.replace("obs_1", "obs_2"), "from 'obs_0' to 'obs_2' must be numbered .* with no gap"),
        (LOG.replace("reward", "cost"), r"no 'rewards' column. It has: episode, .*cost.* init\.columns"),
        (LOG.partition("\n")[2], "needs a row of column names"),
        (LOG.partition("\n")[0], "rows of numbers below it"),
        ("", "is empty"),
        ("episode,obs,action,reward\n1,0,0,0\n2,0,1,0\n", "no transition"),
        ("time,obs,action,reward\n0,0,0,0\n2,0,1,0\n1,0,1,0\n", "row 4 of column 'time' goes from 2 to 1"),
        ("step,obs,action,reward\n0,0,0,0\n4,0,1,0\n8,0,1,0\n", "row 3 of column 'step' .* 4 steps apart, not 1"),
        (LOG.replace("3,4,", '3,"4,'), "a quote is left open in row 4"),
        pytest.param(LOG.replace("3,4,", '3,"4,') + "1,2\n" * 40_000, "a quote is left open", id="far open quote"),
        ("obs,action,reward\n0.5,1,1\n0,0,0\n0.5,1,1\n" + "0,0,0\n" * 10, "ends in 10 rows of zeros"),
    ],
)
def test_what_is_wrong_or_could_be_read_in_two_ways_is_refused_with_its_place(saved, any_block_size, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text))


@pytest.mark.parametrize(("decimal", "value"), [(",", 2500), (".", 2.5)])
def test_the_decimal_mark_can_be_stated(saved, decimal, value):
    assert read(saved("obs;action;reward\n2.500;0;1\n1;1;1\n"), decimal=decimal)["observation"] == [value]


def test_a_column_that_plainly_groups_thousands_does_so_throughout(saved, any_block_size):
    assert read(saved("obs;action;reward\n2.500;0;1\n1;1;1\n1.200,5;1;1\n"))["observation"] == [2500, 1]


@pytest.mark.parametrize(
    ("encoding", "name"), [("utf-8", "Δp"), ("utf-8-sig", "Δp"), ("utf-16", "Δp"), ("cp1252", "µ")]
)
def test_a_name_is_read_as_itself_in_each_encoding(saved, encoding, name):
    path = saved(f"{name},action,reward\n1,0,1\n2,0,1\n", encoding)
    assert read(path, columns={"observation": name})["next_observation"] == [2]


@pytest.mark.parametrize("shift", range(8))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_large_file_has_the_encoding_of_its_start_wherever_that_ends(saved, encoding, shift):
    note = "x" * shift + "🚀温度" * 20_000  # longer than the start that shows the encoding
    path = saved(f"Δp,action,reward,note\n1,0,1,{note}\n2,0,1,\n", encoding)
    assert read(path, columns={"observation": "Δp"})["next_observation"] == [2]


def test_bytes_that_are_no_text_are_refused_with_the_remedy(saved):
    with pytest.raises(InputError, match="save it as 'CSV UTF-8'"):
        read(saved(LOG, "utf-16-le"))


def test_a_mapping_names_the_columns_and_their_order(saved, caplog):
    path = saved("Run,x,v,u,cost,reward,done\n1,1,2,0.5,7,0,1\n1,3,4,-0.5,8,0,1\n2,5,6,0,9,0,1\n")
    columns = {"observations": ["v", "x"], "action": "u", "reward": "cost", "episode": "run", "terminated": None}
    found = read(path, discrete=False, columns=columns)
    assert (found["observation"], found["next_observation"]) == ([[2, 1]], [[4, 3]])
    assert (found["action"], found["reward"], found["terminated"]) == ([[0.5]], [7], [0])
    assert not caplog.text
    with pytest.raises(InputError, match=r"init\.columns\.reward: .* no column 'kost'. Did you mean 'cost'"):
        read(path, columns=columns | {"reward": "kost"})
    with pytest.raises(InputError, match=r"init\.columns\.rewrd: unknown key. Did you mean 'rewards'"):
        read(path, columns={"rewrd": "cost"})


def test_a_clock_that_starts_again_begins_an_episode(saved, any_block_size, caplog):
    path = saved("t,obs,action,reward\n0,1,0,0\n0.5,2,1,0\n0,3,0,0\n0.7,4,1,0\n")
    assert read(path)["next_observation"] == [2, 4]
    assert "no 'terminated' column" in caplog.text
    assert read(path, columns={"time": None})["next_observation"] == [2, 3, 4]


def test_a_last_row_may_hold_only_the_observation(saved, any_block_size):
    found = read(saved("episode,obs,action,reward,done\n1,1,0,5,0\n1,2,,,1\n2,3,1,6,0\n2,4,,,\n"))
    assert (found["next_observation"], found["reward"], found["terminated"]) == ([2, 4], [5, 6], [1, 0])


def test_it_is_read_in_bounded_memory(saved, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", 1 << 17)
    path = saved("obs,action,reward,note\n" + f"0.5,1,2,{'x' * 400}\n" * 5000)
    tracemalloc.start()
    try:
        source = open_source(ImportData(file=str(path)), EnvSpec(), path.parent)
        assert source.check(source.infer_spaces(discrete=True)) == 4999
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 3


def controller_log(changes, header="time,r,y,u", episodes=2):
    """What a logger beside a controller would write, and what the simulator itself gave."""
    played = response(changes, lambda measured: np.float32(2 * measured["e"]))
    actions = [*played["measured.u"][1:], 0]
    rows = np.transpose([played["time"], played["measured.r"], played["measured.y"], actions]).tolist()
    return "\n".join([header, *[",".join(map(str, row)) for row in rows] * episodes]), played


QUIET = TRACKING | {"parameters.noise": 0}


@pytest.mark.parametrize(
    ("header", "columns"),
    [("time,r,y,u", {}), ("Time [s],goal,Y,volts", {"r": "goal", "u": "volts"}), ("t,r,y,action", {})],
)
def test_a_plant_makes_observations_and_rewards_of_its_logged_signals(saved, any_block_size, header, columns):
    text, played = controller_log(QUIET, header)
    found = read(saved(text), plant_spec(QUIET).env, columns=columns)
    np.testing.assert_allclose(found["observation"], [*played["observation"][:-1]] * 2, atol=1e-6)
    np.testing.assert_allclose(found["next_observation"], [*played["observation"][1:]] * 2, atol=1e-6)
    np.testing.assert_allclose(found["reward"], [*played["reward"]] * 2, rtol=1e-5, atol=1e-6)
    assert np.flatnonzero(found["first"]).tolist() == [0, 20]


def test_a_temperature_is_never_taken_for_the_time_nor_the_time_for_it(saved):
    assert read(saved("t,T,obs,action,reward\n0,30,1,0,0\n1,20,2,1,0\n"))["next_observation"] == [2]
    heater = LAG | {"states": {"T": 0}, "reward": {"weights": {"T": 1}}}
    with pytest.raises(InputError, match="no 'T' column"):
        read(saved("t,Celsius,u\n0,20,0\n0.1,21,0\n"), plant_spec(plant=heater).env)


def test_a_logged_failure_is_terminal(saved):
    changes = QUIET | {"fail": {"limits": {"y": {"max": 0.7}}, "reward": -50}}
    text, played = controller_log(changes, episodes=1)
    found = read(saved(text), plant_spec(changes).env)
    assert found["terminated"] == [0] * (len(played["reward"]) - 1) + [1]
    assert found["reward"][-1] == pytest.approx(played["reward"][-1])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,r,y,u\n0,1,0,0\n0.2,1,0,0\n", r"0\.2 s apart, but env.plant.sample_time is 0\.1 s"),
        ("r,y,u\n1,0,0\n1,0,5.5\n1,0,0\n", r"row 3 of column 'u' holds a value outside Box.* is 5\.5"),
        ("time,r,y,u\nnoon,1,0,0\nlater,1,0,0\n", "'time' must hold numbers, dates or times of day"),
        ("tout,r,y,u\n0,1,0,0\n1,1,0,0\n", "column 'tout'"),
        ("r,speed,u\n1,0,0\n1,0,0\n", "no 'y' column, a signal of env.plant. It has: r, speed, u"),
    ],
)
def test_a_log_that_does_not_fit_the_plant_is_refused(saved, text, message):
    with pytest.raises(InputError, match=message):
        read(saved(text), plant_spec(QUIET).env)


@pytest.mark.parametrize("as_stage", [False, True])
def test_a_run_learns_from_a_mapped_log(workspace, saved, monkeypatch, as_stage):
    text, played = controller_log(QUIET, "time,r,speed,u")
    monkeypatch.chdir(saved(text).parent)
    source = {"init.replay": "log.csv", "init.columns.y": "speed"}
    if as_stage:
        source = {"pipeline.log": {"task": "import_data", "with": {"file": "log.csv", "columns": {"y": "speed"}}}}
    batch = stored(train(workspace, plant_spec(QUIET).to_json(), SHORT | source | {"init.offline": True}))
    np.testing.assert_allclose(batch.next_observation["observation"][20:, 0], played["observation"][1:], atol=1e-6)


def test_a_plants_log_with_rewards_still_fails_and_a_noisy_input_is_clipped(saved):
    env = plant_spec({"fail": {"limits": {"y": {"max": 1}}, "reward": -9}}).env
    found = read(saved("time,y,u,reward\n0,0,5.02,7\n0.1,0.5,1,7\n0.2,1.5,,\n"), env)
    assert [np.ravel(found[role]).tolist() for role in ("action", "reward", "terminated")] == [[5, 1], [7, 7], [0, 1]]
