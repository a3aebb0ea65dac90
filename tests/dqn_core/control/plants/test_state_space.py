import h5py
import numpy as np
import pytest
from scipy import io, signal, sparse

from dqn_core.errors import InputError
from tests.support.plant_models import make, response

A, B, C, D = np.array([[0, 1], [-2, -3]]), np.array([[0, 0], [2, 4]]), np.array([[1, 0]]), np.array([[0.5, 0]])
PLANT = {
    "sample_time": 0.1,
    "duration": 2,
    "inputs": {"u": {"min": -5, "max": 5}},
    "disturbances": {"d": 0.25},
    "outputs": ["y"],
    "reward": {"weights": {"y": 1}},
}


def save(path, **arrays):
    if path.name == "v73.mat":
        with h5py.File(path, "w", userblock_size=512) as file:
            for name, value in arrays.items():
                file[name] = np.atleast_2d(value).T
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    elif path.suffix == ".mat":
        io.savemat(path, arrays)
    else:
        np.savez(path, **arrays)
    return {**PLANT, "state_space": str(path)}


def closed_form(t):
    return 1.5 * (1 - 2 * np.exp(-t) + np.exp(-2 * t)) + 0.5 * (t > 0)


@pytest.mark.parametrize("name", ["plant.npz", "plant.mat", "v73.mat"])
@pytest.mark.parametrize(("period", "stated"), [(0, 0), (0.1, 0.1), (0.025, 0.025), (0.1, -1)])
def test_every_form_gives_the_exact_response(tmp_path, name, period, stated):
    a, b = signal.cont2discrete((A, B, C, D), period)[:2] if period else (A, B)
    found = response(plant=save(tmp_path / name, A=a, B=b, C=C, D=D, Ts=stated))
    assert found["y"] == pytest.approx(closed_form(found["time"]), abs=1e-12)
    assert found["x2"][1] == pytest.approx(3 * (np.exp(-0.1) - np.exp(-0.2)))


def test_what_matlab_and_scipy_users_write_is_understood(tmp_path):
    t = np.arange(21) / 10
    plant = save(tmp_path / "a.mat", a=sparse.csc_matrix(A.astype(float)), b=B, c=C, d=0)
    assert response(plant=plant)["y"] == pytest.approx(closed_form(t) - 0.5 * (t > 0))
    plant = save(tmp_path / "b.npz", A=0.5, B=[1, 4], dt=0.1)
    assert response({"states.y": 8}, plant=plant)["y"][:3].tolist() == [8, 6, 5]


def test_a_stiff_system_is_exact_and_linearises_to_itself(tmp_path):
    plant = save(tmp_path / "p.npz", A=[[-1e9]], B=[[1e9, 0]], C=[[3]])
    assert response(plant=plant)["y"][1:] == pytest.approx(3)
    assert np.ravel(make(plant=plant).unwrapped.linearize()) == pytest.approx([0, 1, 3, 0])


@pytest.mark.parametrize(
    ("arrays", "changes", "message"),
    [
        ({"sys": {"A": A}}, {}, r"no arrays A and B.*ssdata\(sys\)"),
        ({"A": A, "B": B[:, :1], "C": C}, {}, r"B is 2×1, but must be 2×2.*\['u', 'd'\]"),
        ({"A": A, "B": B, "C": C.T}, {}, "C is 2×1, but must be 1×2"),
        ({"A": A, "B": B, "C": C}, {"states": ["p"]}, "A is 2×2, but must be 1×1"),
        ({"A": A, "B": B}, {}, "no C"),
        ({"A": A, "B": B, "C": A}, {"outputs": [], "states": ["y", "v"]}, "name the rows of its C"),
        ({"A": A * 1j, "B": B}, {}, "A must hold finite real numbers"),
        ({"A": A, "B": B, "C": C, "E": 2 * np.eye(2)}, {}, "descriptor"),
        ({"A": A, "B": B, "C": C, "Ts": 0.03}, {}, r"not a whole multiple of its Ts \(0.03\)"),
        ({"A": A, "B": B, "C": C}, {"parameters.mass": 2}, "nothing uses 'mass'"),
        ({}, {"state_space": "absent.mat"}, "cannot use absent.mat.*No such file"),
        ({}, {"state_space": "plant.slx"}, r"must be a \.mat or a \.npz"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, arrays, changes, message):
    with pytest.raises(InputError, match=message):
        make(changes, plant=save(tmp_path / "plant.mat", **arrays))


def test_a_pickle_is_not_loaded(tmp_path):
    with pytest.raises(InputError, match=r"cannot use .*allow_pickle"):
        make(plant=save(tmp_path / "plant.npz", A=np.array([{}]), B=B))


def test_other_variables_of_a_saved_workspace_are_no_matrices(tmp_path):
    found = response(plant=save(tmp_path / "p.mat", A=A, B=B, C=C, d=1.2, e=3))
    assert found["y"] == pytest.approx(closed_form(found["time"]) - 0.5 * (found["time"] > 0))
    for name in ("ts", "dt"):
        with pytest.raises(InputError, match=f"its {name} may be a sample time or not"):
            make(plant=save(tmp_path / "p.mat", A=A, B=B, C=C, **{name: 0.1}))


def test_an_output_with_a_states_name_must_measure_that_state(tmp_path):
    with pytest.raises(InputError, match=r"output 'v' measures \['y'\]"):
        make({"states": ["y", "v"], "outputs": ["v", "y"]}, plant=save(tmp_path / "p.mat", A=A, B=B, C=np.eye(2)))


@pytest.mark.parametrize(
    ("arrays", "stated"),
    [
        ({"InputDelay": [0.3, 0]}, {"inputs.u.delay": 0.3}),
        ({"OutputDelay": 2, "Ts": 0.1}, {"outputs": {"y": {"delay": 0.2}}}),
        ({"InternalDelay": 0.3, "InputDelay": [0, 0]}, {"outputs": {"y": {"delay": 0.3}}}),
    ],
)
def test_a_dead_time_beside_the_matrices_is_not_dropped(tmp_path, arrays, stated):
    plant = save(tmp_path / "plant.mat", A=A, B=B, C=C, **arrays)
    with pytest.raises(
        InputError, match=rf"its {next(iter(arrays))} is not in the matrices.*c2d\(sys, 0.1\).*absorbDelay"
    ):
        make({"inputs.u.delay": 0.1}, plant=plant)
    make(stated, plant=plant).close()
