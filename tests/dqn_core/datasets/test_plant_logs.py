"""A plant's log as loggers and spreadsheets save it: headers, units, times, rates and gaps."""

from datetime import datetime, timedelta

import h5py
import numpy as np
import openpyxl
import pytest

from dqn_core.datasets import table
from dqn_core.errors import InputError
from tests.support.plant_models import LAG, plant_spec
from tests.support.recorded import read

ENV = plant_spec({"units": {"y": "rad/s", "u": "V"}}).env
TIMES = np.arange(12) / 10
WHOLE = [(y, y + 1) for y in range(11)]
START = datetime(2026, 3, 12, 23, 59, 59, 500_000)


def rows(times=TIMES):
    """`y` counts the rows, so a transition shows which two it joins."""
    return [f"{time if isinstance(time, str) else round(time, 6)},{y:.2f},0.50" for y, time in enumerate(times)]


def dates(pattern):
    return [(START + timedelta(seconds=time)).strftime(pattern) for time in TIMES]


def without(*lost):
    return [pair for pair in WHOLE if not set(pair) & set(lost)]


def pairs_in(found):
    return list(zip(np.ravel(found["observation"]), np.ravel(found["next_observation"]), strict=True))


@pytest.fixture
def load(tmp_path):
    def load(lines, header="time,y,u", env=ENV, end="\n", name="log.csv", **options):
        (tmp_path / name).write_text("\n".join([header, *lines]) + end, "utf-8")
        return read(tmp_path / name, env, **options)

    return load


@pytest.fixture(params=[1500, table.BLOCK_BYTES], ids=["few", "all"])
def in_blocks(request, monkeypatch):
    monkeypatch.setattr(table, "BLOCK_BYTES", request.param)


@pytest.mark.parametrize(
    "header",
    [
        "# motor 7, bench B, kp=0.1, ki=1, kd=0, warm\ntime,y,u",
        "Elapsed,Encoder,Drive\ntime,y,u",
        "time,y,u\nElapsed,Encoder,Drive",
        "Time,12:00\nSupply,V\nu,5\n\ntime,y,u",
        "# time, y, u\ntime,y,u",
        "s,rad/s,V\ntime,y,u",
        "time,y,u\n[sec],[rad/sec],[Volts]",
        "time,y,u\ns,-,1",
        "% Time (s),Y [rad·s⁻¹],u (measured)",
        '"time\n[s]",y,u',
        "time,y,u,Comment",
    ],
)
def test_the_header_is_the_row_with_the_needed_names(load, caplog, header):
    assert pairs_in(load(rows(), header)) == WHOLE
    assert not caplog.text


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("time,y [rpm],u", {}),
        ("time,y (RPM),u", {}),
        ("time,y,u\ns,rpm,V", {}),
        ("s,rpm,V\ntime,y,u", {}),
        ("Elapsed,Encoder [rpm],Drive\ntime,y,u", {}),
        ("time,shaft_rpm,u", {"y": "shaft_rpm"}),
    ],
)
def test_another_unit_than_the_plants_is_refused(load, header, columns):
    with pytest.raises(InputError, match=r"(?i)is in rpm, but env\.plant\.units has 'y' in rad/s"):
        load(rows(), header, columns=columns)


@pytest.mark.parametrize(
    ("first", "second", "cell"),
    [
        ("time,y,u", "time,u,y", "u"),
        ("# time,y,u", "# time,u,y", "u"),
        ("time,y [rad/s],u", "time,y [rpm],u", r"y \[rpm\]"),
        ("time,y,u\ns,rad/s,V", "time,y,u\ns,rpm,V", "rpm"),
    ],
)
def test_joined_logs_must_have_the_same_columns_and_units(load, first, second, cell):
    assert pairs_in(load([*rows(), "Restarted, after 5 min", first, *rows()], first)) == WHOLE * 2
    with pytest.raises(InputError, match=f"has '{cell}', so the columns or units below it differ"):
        load([*rows(), second, *rows()], first)


def test_sums_beside_a_log_are_passed_over(load, tmp_path):
    lines = [line + (",,mean,5.5" if at == 1 else ",,,") for at, line in enumerate(rows())]
    assert pairs_in(load(lines, "time,y,u,,,")) == WHOLE
    book = openpyxl.Workbook()
    for line in ["time,y,u", *lines]:
        book.active.append(line.rstrip(",").split(","))
    book.save(tmp_path / "log.xlsx")
    assert pairs_in(read(tmp_path / "log.xlsx", ENV)) == WHOLE


def test_a_workbooks_percentages_are_not_taken_for_percent(tmp_path):
    book, path, env = openpyxl.Workbook(), tmp_path / "log.xlsx", plant_spec({"units": {"u": "%"}}).env
    for row in (["time", "y", "u"], *([time, y, 0.5] for y, time in enumerate(TIMES))):
        book.active.append(row)
    book.active["C2"].number_format = '0.0"%"'
    book.save(path)
    assert pairs_in(read(path, env)) == WHOLE
    book.active["C2"].number_format = "0.0%"
    book.save(path)
    assert read(path, ENV)["action"][0] == [0.5]
    with pytest.raises(InputError, match="'u' is formatted as percentages"):
        read(path, env)


def test_an_inputs_unit_is_checked_and_so_are_those_of_hdf5(load, tmp_path):
    with pytest.raises(InputError, match=r"'u \[mV\]' is in mV"):
        load(rows(), "time,y,u [mV]")
    with h5py.File(tmp_path / "log.h5", "w") as file:
        file.update({"time": TIMES, "y": TIMES, "u": TIMES})
        file["y"].attrs["units"] = "rpm"
    with pytest.raises(InputError, match="is in rpm"):
        read(tmp_path / "log.h5", ENV)


@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("time [ms],y,u", TIMES * 1000),
        ("time_ms,y,u", TIMES * 1000),
        ("millis,y,u", TIMES * 1000),
        ("Zeit [ms],y,u", TIMES * 1000),
        ("Seconds,y,u", TIMES),
        ("time,y,u\nµs,rad/s,V", TIMES * 1e6),
        ("time (min),y,u", [repr(time / 60) for time in TIMES.tolist()]),
        ("timestamp,y,u", 1772366400 + TIMES),
        ("timestamp,y,u", 1772366400_000 + TIMES * 1000),
        ("time,y,u", dates("%Y-%m-%dT%H:%M:%S.%f+01:00")),
        ("Uhrzeit,y,u", dates("%Y-%m-%d %H:%M:%S.%f")),
        ("Date Time,y,u", dates("%d.%m.%Y %H:%M:%S.%f")),
        ("time,y,u", dates("%d/%m/%Y %H:%M:%S.%f")),
        ("time,y,u", dates("%m/%d/%Y %I:%M:%S.%f %p")),
        ("time,y,u", [f'"12:00:{time:06.3f}"'.replace(".", ",") for time in TIMES]),
        ("time,y,u", [f"30:{time:04.1f}" for time in TIMES]),
    ],
)
def test_times_may_have_any_unit_or_be_dates(load, in_blocks, caplog, header, times):
    assert pairs_in(load(rows(times), header)) == WHOLE
    assert not caplog.text


def test_numpys_dates_are_times_too(tmp_path):
    times = np.datetime64("2026-03-01") + np.delete(np.arange(13), 5) * np.timedelta64(100, "ms")
    np.savez(tmp_path / "log.npz", time=times, y=np.arange(12), u=np.ones(12))
    assert pairs_in(read(tmp_path / "log.npz", ENV)) == [pair for pair in WHOLE if pair != (4, 5)]


@pytest.mark.parametrize("period", [0.01, 0.05, 0.08, 0.095, 0.105, 0.124, 0.15, 0.2, 100])
def test_a_wrong_rate_is_refused_with_both_rates(load, period):
    with pytest.raises(InputError, match=rf"are {period:g} s apart, but env\.plant\.sample_time is 0\.1 s"):
        load(rows(np.arange(12) * period))


def test_a_wrong_rate_in_one_episode_is_refused_at_that_episode(load, in_blocks):
    with pytest.raises(InputError, match=r"row 27 of column 'time' begins rows that are 0\.08 s apart"):
        load(rows([*TIMES, *TIMES, *TIMES * 0.8, *TIMES * 1.2]))


@pytest.mark.parametrize(("row", "delay"), [(5, 0.04), (5, 0.08), (5, -0.07), (11, 0.04), (0, 0.04)])
def test_a_late_sample_is_jitter(load, in_blocks, caplog, row, delay):
    assert pairs_in(load(rows(TIMES + delay * (np.arange(12) == row)))) == WHOLE
    assert not caplog.text


@pytest.mark.parametrize("seed", range(4))
def test_jitter_hides_neither_a_gap_nor_a_wrong_rate(load, seed):
    rng = np.random.default_rng(seed)
    samples = np.delete(np.arange(300), rng.choice(np.arange(5, 295, 5), 6, replace=False))
    times = samples / 10 + rng.uniform(-0.02, 0.02, len(samples))
    assert pairs_in(load(rows(times))) == [(y, y + 1) for y in np.flatnonzero(np.diff(samples) == 1)]
    with pytest.raises(InputError, match="s apart"):
        load(rows(times * 0.9))


def test_times_that_have_lost_their_fractions_are_refused(load):
    with pytest.raises(InputError, match="save the times with all their digits"):
        load(rows(TIMES.round()))


@pytest.mark.parametrize(
    ("line", "notice"),
    [
        (None, "An episode ends at 1 gap, with 1 sample missing (first: before row 7 of column 'time')."),
        ("time,y,u", "An episode ends at 1 gap"),
        ("0.5,NaN,0.50", "Left out 1 row with a value that is missing or cut off (first: row 7 of column 'y')."),
        ("0.5,#N/A,0.50", "Left out 1 row"),
        (",5,0.50", "Left out 1 row"),
    ],
)
def test_an_episode_ends_at_a_gap(load, any_block_size, caplog, line, notice):
    found = load([*rows()[:5], *filter(None, [line]), *rows()[6:]])
    assert pairs_in(found) == without(5)
    assert np.flatnonzero(found["first"]).tolist() == [0, 4]
    assert not any(found["terminated"])
    assert notice in caplog.text


@pytest.mark.parametrize("line", ["NaN,0.5", "sensor timed out"])
def test_without_times_a_row_that_lacks_a_value_is_a_gap(load, in_blocks, line):
    assert pairs_in(load(["0,1", "1,1", line, "3,1", "4,1"], "y,u")) == [(0, 1), (3, 4)]


def test_a_row_without_its_action_still_ends_the_step_before(load, in_blocks, caplog):
    assert pairs_in(load([*rows()[:5], "0.5,5,", *rows()[6:]])) == [pair for pair in WHOLE if pair != (5, 6)]
    assert "row 7 of column 'u'" in caplog.text


def test_rows_out_of_order_are_never_joined(load):
    lines = rows()
    lines[5:7] = lines[6], lines[5]
    assert pairs_in(load(lines)) == without(5, 6)


def test_a_column_that_is_mostly_empty_is_refused(load):
    with pytest.raises(InputError, match="row 3 of column 'y' is empty, or NaN, and 8 of 12 rows lack a value"):
        load([f"{time},{'' if row % 3 else 1},0" for row, time in enumerate(TIMES)])


@pytest.mark.parametrize(
    "last", ["1.", "1.1,1", "1.1,11.00,0.", "1.1,11.00,-", '1.1,11.00,"0.5', "1.1,1\0\0", "1.1,1\n"]
)
def test_a_last_line_that_is_cut_off_is_left_out(load, in_blocks, caplog, last):
    assert pairs_in(load([*rows()[:-1], last], end="")) == without(11)
    assert "Left out 1 row" in caplog.text


def test_a_last_line_needs_no_line_break(load):
    assert pairs_in(load(rows(), end="")) == WHOLE


def test_of_a_time_that_comes_twice_the_later_row_counts(load, any_block_size, caplog):
    found = load(["0,0,0", "0,0,3", "0.1,1,3", "0.1,1,4", "0.2,2,4"])
    assert (pairs_in(found), found["action"]) == ([(0, 1), (1, 2)], [[3], [4]])
    assert "Left out 2 rows whose time the next row repeats" in caplog.text


def test_a_log_that_is_no_plants_shows_its_own_period(load, in_blocks):
    def pairs(times):
        return pairs_in(load([f"{line},1" for line in rows(times)], "time,obs,action,reward", None, discrete=False))

    assert pairs(TIMES + (TIMES > 0.45)) == [pair for pair in WHOLE if pair != (4, 5)]
    assert pairs(TIMES**2) == WHOLE
    assert pairs(1772366400 + TIMES.round()) == WHOLE


def test_a_reference_that_the_spec_fixes_needs_no_column(load, in_blocks, caplog):
    def references(waveform, lines, header="time,y,u"):
        env = plant_spec({"references.r": waveform, "parameters.goal": {"min": 1, "max": 2}}).env
        return [r for _, r in load(lines, header, env)["observation"]]

    assert references("gain", rows()[:3]) == [2, 2]
    assert "no column for r, so env.plant.references gives it" in caplog.text
    assert references(7, ["0,0,0,5", "0.1,0,0,5"], "time,y,u,r") == [5]
    ramp = {"ramp": {"slope": 10}}
    assert references(ramp, rows([5, 5.1, 5.2, 5.5, 5.6, 5.7, 5.8, 60, 60.1, 60.2])) == [0, 1, 5, 6, 7, 0, 1]
    with pytest.raises(InputError, match="no 'r' column"):
        references("goal", rows())


def test_a_limit_is_checked_where_its_signal_is_logged_and_passed_over_where_not(load, caplog):
    limits = {"y": {"max": 2.5}, "level": {"max": 20}}
    plant = LAG | {"states": {"y": 0, "level": 0}, "outputs": ["y"], "fail": {"limits": limits, "reward": -100}}
    env = plant_spec(plant=plant).env
    found = load(["0,0,0,5", "0.1,1,0,21", "0.2,2,0,", "0.3,3,0,5"], "time,y,u,level", env)
    assert (found["terminated"], found["reward"], caplog.text) == ([1, 0, 1], [-101, -4, -109], "")
    found = load(rows()[:4], env=env)
    assert (found["terminated"], found["reward"]) == ([0, 0, 1], [-1, -4, -109])
    assert "passed over: env.plant.fail.limits.level." in caplog.text


@pytest.mark.parametrize("delimiter", ["\t", "   ", ";"])
def test_a_text_file_is_read_as_a_csv(load, delimiter):
    header, *lines = (line.replace(",", delimiter) for line in ["time [s],y,u (V)", *rows()])
    assert pairs_in(load(lines, header, name="log.txt")) == WHOLE


def test_a_workbook_is_read_from_the_sheet_that_has_the_log(tmp_path, in_blocks):
    book, path = openpyxl.Workbook(), tmp_path / "log.xlsx"
    book.active.append(["time", "of the test", 3])
    sheet = book.create_sheet("Data")
    for row in (["Bench 3"], [], [None, "time", "y", "u"], [None, None, "rad/s", "V"]):
        sheet.append(row)
    for y, time in enumerate(TIMES):
        sheet.append([None, START + timedelta(seconds=time), y, "1,5" if y == 1 else 1.125])
    book.save(path)
    found = read(path, ENV)
    assert (pairs_in(found), found["action"][:3]) == (WHOLE, [[1.125], [1.5], [1.125]])
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(InputError, match="a log in both 'Data' and 'Data Copy'"):
        read(path, ENV)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"not a readable \.xlsx file"):
        read(path, ENV)
