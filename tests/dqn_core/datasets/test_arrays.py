"""Files of arrays: `.npz`, HDF5 and `.mat`, with the layouts of other tools' buffers."""

import struct
import tracemalloc

import h5py
import numpy as np
import pytest
import scipy.io

from dqn_core.datasets import table
from dqn_core.datasets.sources import open_source
from dqn_core.errors import InputError
from dqn_core.spec.env import EnvSpec
from dqn_core.spec.init import ImportData
from tests.support.recorded import assert_is_walk, read, walk


def save_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def save_mat_7_3(path, arrays):
    """As MATLAB does: HDF5 behind a header, with the axes reversed and at least two of them."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in arrays.items():
            values = np.atleast_2d(values)
            file[name] = values.T.astype(np.uint8 if values.dtype == bool else float)
            file[name].attrs["MATLAB_class"] = np.bytes_("logical" if values.dtype == bool else "double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


WRITERS = {
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "zipped.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.hdf5": save_hdf5,
    "v6.mat": scipy.io.savemat,
    "v7.mat": lambda path, arrays: scipy.io.savemat(path, arrays, do_compression=True, oned_as="column"),
    "v73.mat": save_mat_7_3,
}


@pytest.fixture
def saved(tmp_path):
    def save(arrays, name="a.npz"):
        WRITERS[name](tmp_path / name, {key: values for key, values in arrays.items() if values is not None})
        return tmp_path / name

    return save


def padded(arrays, rows, value=0):
    return {name: np.concatenate([v, np.full((rows, *v.shape[1:]), value, v.dtype)]) for name, v in arrays.items()}


def side_by_side(arrays, count):
    return {name: values.reshape(count, -1, *values.shape[1:]).swapaxes(0, 1) for name, values in arrays.items()}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_transitions(saved, any_block_size, name):
    assert_is_walk(read(saved(walk() | {"other": np.ones(5), "gamma": 0.9}, name)))


@pytest.mark.parametrize("name", ["v6.mat", "v7.mat"])
def test_an_old_mat_file_is_in_memory_one_variable_at_a_time(saved, name):
    others = {f"signal{number}": np.ones(20_000) for number in range(30)}
    path = saved(walk() | others, name)
    tracemalloc.start()
    try:
        assert_is_walk(read(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * others["signal0"].nbytes


def test_a_mat_file_that_claims_a_huge_variable_is_refused(saved):
    path = saved(walk(), "v6.mat")
    with path.open("r+b") as file:
        file.seek(128 + 32)  # the shape of the first variable
        file.write(struct.pack("=ii", 1 << 20, 1 << 20))
    with pytest.raises(InputError, match=r"'observations' has more than 268,435,456 elements.*-v7\.3"):
        read(path)


def test_an_object_in_a_mat_file_hides_no_array(saved):
    def element(kind, content):
        return struct.pack("=II", kind, len(content)) + content + bytes(-len(content) % 8)

    names = b"".join(element(1, text) for text in (b"results", b"MCOS", b"table"))
    path = saved(walk(), "v6.mat")
    whole = path.read_bytes()
    opaque = element(14, element(6, struct.pack("=II", 17, 0)) + names + element(14, b""))
    path.write_bytes(whole[:128] + opaque + whole[128:])
    assert_is_walk(read(path))


@pytest.mark.parametrize("name", ["a.npz", "zipped.npz", "a.hdf5", "v73.mat"])
def test_a_file_is_read_in_bounded_memory(saved, monkeypatch, name):
    monkeypatch.setattr(table, "BLOCK_BYTES", 1 << 17)
    data = walk(4000) | {"observations": np.ones((4000, 200)), "next_observations": None}
    path = saved(data, name)
    tracemalloc.start()
    try:
        source = open_source(ImportData(file=str(path)), EnvSpec(), path.parent)
        assert source.check(source.infer_spaces(discrete=True)) == 3500
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < data["observations"].nbytes / 4


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_that_is_cut_short_is_refused(saved, name):
    path = saved(walk(), name)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"not a readable {path.suffix} file"):
        read(path)


@pytest.mark.parametrize(("name", "terminated"), [("dones", [0, 1, 0]), ("terminated", [0, 1, 1])])
def test_done_at_a_time_limit_is_not_terminal(saved, name, terminated):
    rows = dict.fromkeys(("obs", "next_obs", "actions", "rewards"), np.arange(3))
    assert read(saved(rows | {name: [0, 1, 1], "timeouts": [0, 0, 1]}))["terminated"] == terminated


def test_d4rl_without_next_observations_loses_only_the_steps_that_timed_out(saved, any_block_size):
    extras = {"next_observations": None, "infos/qpos": np.ones((10, 3)), "metadata/algorithm": "SAC"}
    found = read(saved(walk(10) | extras, "a.hdf5"))
    assert [seen for seen, _ in found["observation"]] == [10, 11, 12, 13, 20, 21, 22, 30]
    assert [seen for seen, _ in found["next_observation"]] == [11, 12, 13, 13, 21, 22, 23, 31]
    assert found["terminated"] == [0, 0, 0, 1, 0, 0, 0, 0]
    assert np.flatnonzero(found["first"]).tolist() == [0, 4, 7]


@pytest.mark.parametrize("name", ["a.npz", "a.hdf5", "v7.mat"])
@pytest.mark.parametrize(
    ("markers", "rest"),
    [({"pos": 12, "full": False}, 1), ({"ptr": 12, "size": 12}, 1), ({"size": 12}, 0), ({"pos": [12]}, 0)],
)
def test_only_the_filled_rows_of_a_buffer_are_read(saved, caplog, name, markers, rest):
    assert_is_walk(read(saved(padded(walk(), 20, rest) | markers, name)))
    assert not caplog.text


def test_a_buffer_of_one_environment_has_no_axis_for_it(saved):
    found = read(saved(side_by_side(padded(walk(), 20), 1) | {"pos": 12, "full": False}))
    assert found["observation"] == walk()["observations"].tolist()


@pytest.mark.parametrize("rows", [1, 20])
def test_rows_of_zeros_without_a_marker_are_refused_with_the_remedy(saved, any_block_size, rows):
    with pytest.raises(InputError, match=f"ends in {rows} rows? of zeros.*as 'size': 12, or {12 + rows} if they are"):
        read(saved(padded(walk(), rows)))
    assert len(read(saved(padded(walk(), rows) | {"size": 12 + rows}))["action"]) == 12 + rows


def test_a_grid_world_may_end_in_a_few_rows_of_zeros(saved):
    rows = dict.fromkeys(("obs", "next_obs", "actions", "rewards"), np.array([1, 2, 0, 0]))
    assert read(saved(rows))["action"] == [1, 2, 0, 0]


@pytest.mark.parametrize("markers", [{"pos": 5, "full": True}, {"ptr": 5, "size": 12}])
def test_a_wrapped_ring_buffer_is_read_oldest_first(saved, any_block_size, markers):
    assert_is_walk(read(saved({name: np.roll(values, 5, 0) for name, values in walk().items()} | markers)))


def test_a_wrapped_buffer_without_next_observations_joins_its_ends_but_not_its_seam(saved):
    data = {"obs": [4, 5, 6, 2, 3], "actions": [0, 1, 0, 1, 0], "rewards": np.ones(5), "dones": np.zeros(5)}
    found = read(saved(data | {"pos": 2, "full": True}))  # as Stable-Baselines3 leaves it, with 6 over the oldest
    assert (found["observation"], found["next_observation"]) == ([2, 3, 4], [3, 4, 5])


def test_a_number_that_marks_no_end_of_the_data_is_refused(saved):
    with pytest.raises(InputError, match=r"'size' is 8.*cut them off"):
        read(saved(walk() | {"size": 8}))
    with pytest.raises(InputError, match=r"'pos' is 5.*store 'full'"):
        read(saved(walk() | {"pos": 5, "next_observations": None}))


@pytest.mark.parametrize("name", ["zipped.npz", "a.hdf5", "v73.mat"])
@pytest.mark.parametrize("time_axis", [0, 1])
def test_several_environments_are_read_one_after_another(saved, any_block_size, name, time_axis):
    arrays = {key: values.swapaxes(0, time_axis) for key, values in side_by_side(walk(16), 2).items()}
    assert_is_walk(read(saved(arrays, name)), 16)


def test_environments_without_next_observations_need_a_sign_of_which_axis_is_time(saved):
    arrays = side_by_side(walk(6), 2) | {"next_observations": None}
    with pytest.raises(InputError, match="either of its first two axes could be time"):
        read(saved(arrays))
    found = read(saved(arrays | {"pos": 3, "full": False}))
    assert [seen for seen, _ in found["next_observation"]] == [11, 12, 13, 21]


def test_a_bad_value_is_named_with_its_row_column_and_environment(saved):
    arrays = side_by_side(walk(16), 2)
    arrays["observations"][3, 1, 1] = np.nan
    with pytest.raises(InputError, match=r"row 3 of 'observations' in environment 1 holds .*element \[1\] is nan"):
        read(saved(arrays))


@pytest.mark.parametrize("name", ["v7.mat", "v73.mat"])
def test_matlab_may_have_time_last_and_everything_in_a_struct(saved, any_block_size, name):
    arrays = {key: values.reshape(12, 1, -1).T for key, values in walk().items()}  # n × 1 × steps
    nested = {"log": arrays} if name == "v7.mat" else {f"log/{key}": values for key, values in arrays.items()}
    assert_is_walk(read(saved(nested, name)))


def test_whole_doubles_that_matlab_stores_as_bytes_are_no_pixels(saved):
    path = saved(walk() | {"observations": np.full((12, 2), 7, np.uint8)}, "v6.mat")
    with path.open("r+b") as file:
        file.seek(128 + 16)  # the class of the first variable
        file.write(struct.pack("=I", 6))
    assert read(path)["next_observation"][1] == [12, -1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observations": np.ones((12, 12))}, "time could run along its rows or its columns"),
        ({"rewards": np.array([[1.0]] * 12, object)}, "'rewards' holds object values.*save their columns as arrays"),
        ({"rewards": np.ones(12) * 1j}, "not numbers"),
    ],
)
def test_what_matlab_leaves_in_doubt_is_refused(saved, changes, message):
    with pytest.raises(InputError, match=message):
        read(saved(walk() | changes, "v6.mat"))


def test_a_mapping_picks_and_joins_arrays(saved):
    data = walk()
    parts = {"x": data["observations"][:, 0], "v": data["observations"][:, 1:], "observations": np.zeros((12, 5))}
    path, columns = saved(data | parts), {"observation": ["x", "v"]}
    assert_is_walk(read(path, columns=columns | {"next_observation": "next_observations"}))
    with pytest.raises(InputError, match="the order of 'next_observations' is in doubt"):
        read(path, columns=columns)


@pytest.mark.parametrize(
    ("name", "message"), [("log.pkl", "pickle can run any code"), ("log.parquet", "format is not")]
)
def test_other_formats_are_refused_as_formats(tmp_path, name, message):
    (tmp_path / name).write_bytes(b"cos\nabort\n(tR.")
    with pytest.raises(InputError, match=rf"{message}.*\.csv"):
        read(tmp_path / name)
