"""Which files a stage's result is found to depend on."""

import importlib.util
import os
import subprocess
import sys

import h5py
import pytest

from dqn_core.stages.data_files import are_unchanged, noting_data_files


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("1")
    return tmp_path


def test_a_new_file_in_a_folder_that_was_read_through_is_a_change(home):
    with noting_data_files(home) as files:
        assert [path.read_text() for path in home.glob("*.csv")] == ["1"]
    (home / "notes.txt").write_text("another kind")
    assert are_unchanged(files, home)
    (home / "b.csv").write_text("2")
    assert not are_unchanged(files, home)


def test_the_search_for_a_module_is_no_listing(home, monkeypatch):
    monkeypatch.syspath_prepend(home)
    with noting_data_files(home) as files:
        assert importlib.util.find_spec("no_such_module") is None
        (home / "a.csv").read_text()
    assert list(files) == ["a.csv"]


def test_a_program_depends_on_its_arguments_but_not_on_what_it_writes(home):
    (home / "solve.py").write_text("open('out.csv', 'w').write(open('a.csv').read())")
    (home / "out.csv").write_text("old")
    with noting_data_files(home) as files:
        subprocess.run([sys.executable, "-S", "solve.py", "a.csv"], check=True)
        assert (home / "out.csv").read_text() == "1"
    assert list(files) == ["a.csv", "solve.py"]


def test_files_that_are_replaced_or_written_by_a_library_are_outputs(home):
    (home / "out.h5").write_text("old")
    with noting_data_files(home, named=["out.h5"]) as files:
        h5py.File("out.h5", "w").close()
        (home / "next").write_text((home / "a.csv").read_text() + "1")
        os.replace("next", "a.csv")
    assert files == {}
