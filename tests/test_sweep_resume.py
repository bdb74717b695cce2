"""However a sweep stops, running it again gives every pair once, as an unbroken run does."""

import errno
import os
import shutil

import numpy as np
import oracle
import pyarrow.parquet as pq
import pytest
from test_sweep import forest

import jaxbellman as jb
from jaxbellman.sweep import load_results, run, store


def rows(folder):
    return pq.read_table(folder / "results").to_pylist()


def files(folder):
    return {path: (path.stat().st_ino, path.read_bytes()) for path in folder.glob("results/*")}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return rows(run(forest(), tmp_path_factory.mktemp("unbroken")).folder)


def test_from_the_state_before_and_after_every_step_of_every_write(tmp_path, monkeypatch, unbroken):
    """Each copy of the folder is what kill -9 would have left at that moment."""
    copies = []

    def copy():
        copies.append(shutil.copytree(tmp_path / "live", tmp_path / str(len(copies))))

    def publish(folder, path, write, real=store.publish):
        def in_two_steps(scratch):
            write(scratch)
            whole = scratch.read_bytes()
            scratch.write_bytes(whole[: len(whole) // 2])
            copy()
            scratch.write_bytes(whole)
            copy()

        copy()
        real(folder, path, in_two_steps)
        copy()

    with monkeypatch.context() as patch:
        patch.setattr(store, "publish", publish)
        patch.setattr("jaxbellman.sweep.plan.Plan.n_writers", lambda plan, variants: 1)
        run(forest(), tmp_path / "live")
    resumed = set()
    for folder in copies:
        before = files(folder)
        resumed.add(run(forest(), folder).n_resumed)
        assert rows(folder) == unbroken
        assert before.items() <= files(folder).items()
        assert sorted(os.listdir(folder)) == [".lock", "manifest.json", "results"]
    assert resumed == {0, 8, 16, 20}


def test_a_file_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    path, flushed = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: flushed.append((os.read(fd, 9), path.exists())))
    store.publish(tmp_path, path, lambda scratch: scratch.write_bytes(b"whole"))
    assert flushed == [(b"whole", False)]


def test_after_a_failed_write(tmp_path, monkeypatch, unbroken):
    def write(writer, table, real=pq.ParquetWriter.write_table):
        real(writer, table.slice(0, 1) if table["policy"][0].as_py() == 4 else table)
        if table["policy"][0].as_py() == 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetWriter, "write_table", write)
        with pytest.raises(OSError, match=r"cannot write .*04.parquet.*No space.*run again"):
            run(forest(), tmp_path)
    assert {0, 1, 2, 3} <= {row["policy"] for row in rows(tmp_path)} <= {0, 1, 2, 3, 8, 9}
    with pytest.raises(jb.InvalidInputError, match=r"is missing\. Run the sweep again"):
        load_results(tmp_path)
    assert load_results(tmp_path, partial=True).table().to_pylist() == rows(tmp_path)
    run(forest(), tmp_path)
    assert rows(tmp_path) == unbroken


def flip_a_return(path):
    stored = np.float64(pq.read_table(path)["expected_return"][3].as_py()).tobytes()
    path.write_bytes(path.read_bytes().replace(stored, bytes(8)))


def cut_to_two_policies(path):
    shorter = run(forest(), path.parents[1] / "shorter", overrides={"policies.count": 6})
    shutil.copy(shorter.folder / "results" / path.name, path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: os.truncate(path, path.stat().st_size - 1),
        lambda path: shutil.copy(min(path.parent.iterdir()), path),
        flip_a_return,
        lambda path: path.write_bytes(path.read_bytes().replace(b"gamma", b"gamme", 1)),
        lambda path: path.write_bytes(path.read_bytes().replace(b"ARROW:", b"ARROW;")),
        cut_to_two_policies,
    ],
    ids=["empty", "half", "one byte short", "another chunk", "number", "name", "schema", "rows"],
)
def test_a_damaged_chunk_is_never_read_and_is_made_again(tmp_path, unbroken, damage):
    run(forest(), tmp_path)
    damage(sorted(files(tmp_path))[1])
    with pytest.raises(jb.InvalidInputError, match=r"04\.parquet is damaged"):
        load_results(tmp_path).table()
    assert run(forest(), tmp_path).n_resumed == 12
    assert rows(tmp_path) == unbroken


def test_no_zeroed_byte_in_the_pages_changes_what_is_read(tmp_path):
    results = run(forest(), tmp_path)
    intact, path = next(results.chunks()), min(files(tmp_path))
    whole = path.read_bytes()
    for place in range(len(whole) - pq.read_metadata(path).serialized_size):
        path.write_bytes(whole[:place] + b"\0" + whole[place + 1 :])
        if stored := store.read_chunk(tmp_path, results.manifest, intact.chunk):
            assert stored.table.to_pylist() == intact.table.to_pylist()


def test_a_chunk_of_another_variant_is_made_again(tmp_path):
    config = forest(grid={"policies.seed": [1, 2]})
    before = rows(run(config, tmp_path).folder)
    shutil.copy(*sorted(files(tmp_path))[::3])
    assert run(config, tmp_path).n_resumed == 32
    assert rows(tmp_path) == before


def test_a_finished_sweep_is_left_alone(tmp_path):
    first = run(forest(), tmp_path)
    before = files(tmp_path)
    again = run(forest(), tmp_path)
    assert files(tmp_path) == before
    assert (again.n_resumed, len(again.manifest.runs)) == (20, 1)
    np.testing.assert_equal(vars(again.summaries[0]), vars(first.summaries[0]))


def test_stored_boundaries_outlast_another_chunk_size(tmp_path, unbroken):
    run(forest(), tmp_path)
    names = sorted(files(tmp_path))
    names[1].unlink()
    assert len(run(forest(output={"chunk": None}), tmp_path).manifest.runs) == 2
    assert sorted(files(tmp_path)) == names
    assert rows(tmp_path) == unbroken


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"policies.seed": 4}, "policies.seed was 3 and is now 4"),
        ({"gammas.values": [0.5]}, r"gammas.values was \[0.5, 0.95\] and is now \[0.5\]"),
        ({"model.options.fire": 0.2}, "model.options.fire was not set and is now 0.2"),
        ({"solver.rtol": 1e-6}, "solver.rtol"),
        ({"output.values": True}, "output.values"),
    ],
)
def test_another_config_in_the_same_folder_is_refused(tmp_path, overrides, message):
    run(forest(), tmp_path)
    before = files(tmp_path), (tmp_path / "manifest.json").read_bytes()
    with pytest.raises(jb.InvalidInputError, match=f"holds a different sweep: {message}"):
        run(forest(), tmp_path, overrides=overrides)
    assert (files(tmp_path), (tmp_path / "manifest.json").read_bytes()) == before


def test_a_grid_in_another_order_is_refused(tmp_path):
    grid = {"policies.seed": [1, 2], "policies.count": [4, 8]}
    run(forest(grid=grid), tmp_path)
    with pytest.raises(jb.InvalidInputError, match="grid are in another order"):
        run(forest(grid=dict(reversed(grid.items()))), tmp_path)


def test_a_folder_that_was_moved_finds_its_inputs_once_it_is_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("policies.npy", policies := oracle.random_policies((4,), 3, 2))
    run(config := forest({"file": "policies.npy"}), "out")
    os.renames("out", "deeper/out")
    run(config, "deeper/out")
    np.testing.assert_array_equal(load_results("deeper/out").policy(3), policies[3])


def test_a_changed_input_file_is_refused(tmp_path):
    config = forest({"file": tmp_path / "policies.npy"})
    np.save(tmp_path / "policies.npy", oracle.random_policies((4,), 3, 2))
    results = run(config, tmp_path / "out")
    np.save(tmp_path / "policies.npy", oracle.random_policies((4,), 3, 2, seed=1))
    for use in (lambda: run(config, tmp_path / "out"), lambda: results.policy(0)):
        with pytest.raises(jb.InvalidInputError, match=r"policies.npy has changed"):
            use()


@pytest.mark.parametrize(("fire", "initial"), [(0.11, None), (0.1, [1, 0, 0])])
def test_a_model_that_is_now_built_differently_is_refused(tmp_path, monkeypatch, fire, initial):
    results = run(forest(), tmp_path)
    other = jb.MDP.from_transitions(*jb.problems.forest(3, fire).transitions()[:5], initial=initial)
    monkeypatch.setattr(jb.problems, "forest", lambda: other)
    for use in (lambda: run(forest(), tmp_path), results.model):
        with pytest.raises(jb.InvalidInputError, match="now builds a different model"):
            use()


def test_results_without_a_manifest_are_not_mixed_with_new_ones(tmp_path):
    (tmp_path / "results").mkdir()
    (tmp_path / "results/mine.parquet").write_text("mine")
    with pytest.raises(jb.InvalidInputError, match=r"there is no manifest\.json"):
        run(forest(), tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["results", "mine.parquet"]


def test_a_second_run_is_refused_while_the_first_is_live(tmp_path, unbroken):
    refusals = []

    def collide(done, total):
        with pytest.raises(jb.InvalidInputError, match="another sweep is running"):
            run(forest(), tmp_path)
        refusals.append((done, total))

    run(forest(), tmp_path, progress=collide)
    assert refusals == [(0, 20), (8, 20), (16, 20), (20, 20)]
    assert rows(tmp_path) == unbroken


def test_a_refusal_frees_the_folder_only_if_nothing_is_stored(tmp_path, monkeypatch):
    def refuse(*given, **options):
        raise jb.InvalidInputError("this model is too large for that method")

    def run_refused(config):
        with monkeypatch.context() as patch, pytest.raises(jb.InvalidInputError, match="too large"):
            patch.setattr(jb, "evaluate", refuse)
            run(config, tmp_path)

    run_refused(forest(solver={"method": "lu"}))
    assert run(forest(), tmp_path).n_stored == 20
    max(files(tmp_path)).unlink()
    run_refused(forest())
    assert run(forest(), tmp_path).n_resumed == 16
