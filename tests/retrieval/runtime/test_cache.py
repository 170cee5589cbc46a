"""Damaged cache entries are detected and rebuilt, and results equal those of a clean cache."""

import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest

from congener import Collection, CongenerError
from congener.resume_log import ResumeLog
from datamodules.augmentation import Augmentation
from datamodules.records import Record
from retrieval.embedding import openvino_backend
from retrieval.runtime import cache, checksums
from retrieval.runtime.cache import (
    get_cache_directory,
    get_entry_directory,
    load_or_build_arrays,
    load_or_build_directory,
)
from retrieval.runtime.checksums import MANIFEST_NAME
from retrieval.search.features import color_names
from retrieval.search.ranking import vector_index
from retrieval.siamese.input_cache import InputCacheBuilder

FILE_CONTENTS = {"weights": b"\x01\x02\x03\x04" * 100, "nested/config": b"size: 96"}


def overwrite_file(path, content):
    """Change the content in place, and preserve the mtime."""
    status = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def flip_bit(path, offset=-1):
    content = bytearray(path.read_bytes())
    content[offset] ^= 0x40
    overwrite_file(path, content)


def zero_file(path):
    """Keep the header of an .npy file, so that it still loads."""
    content = path.read_bytes()
    header_size = 128 if path.suffix == ".npy" else 0
    overwrite_file(path, content[:header_size].ljust(len(content), b"\0"))


def truncate_file(path):
    overwrite_file(path, path.read_bytes()[: path.stat().st_size // 2])


parametrize_damage = pytest.mark.parametrize(
    "damage", [flip_bit, zero_file, truncate_file, Path.unlink]
)


def write_files(directory):
    (directory / "nested").mkdir()
    for name, content in FILE_CONTENTS.items():
        (directory / name).write_bytes(content)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def count_rebuilds(caplog):
    return sum(message.startswith("rebuilding") for message in caplog.messages)


@pytest.fixture
def cache_path(tmp_path, monkeypatch):
    """An empty cache, so that no other test reads what this one damages."""
    monkeypatch.setenv("CONGENER_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def isolated_cache_path(request):
    """Like `cache_path`, but with the shared compiled graphs. Do not damage those."""
    shared_graphs = get_cache_directory() / "graphs"
    shared_graphs.mkdir(exist_ok=True)
    cache_path = request.getfixturevalue("cache_path")
    cache_path.mkdir()
    (cache_path / "graphs").symlink_to(shared_graphs)
    return cache_path


@parametrize_damage
@pytest.mark.parametrize("name", [*FILE_CONTENTS, MANIFEST_NAME])
def test_damaged_entry_is_rebuilt_with_one_message(cache_path, caplog, damage, name):
    load_or_build_directory("models", "key", write_files)
    damage(load_or_build_directory("models", "key", write_files) / name)
    for _ in range(2):
        assert read_files(load_or_build_directory("models", "key", write_files)) == FILE_CONTENTS
    assert count_rebuilds(caplog) == 1


def test_extra_file_and_file_in_place_of_entry_are_removed(cache_path):
    directory = load_or_build_directory("models", "key", write_files)
    (directory / "nested" / "extra").touch()
    assert read_files(load_or_build_directory("models", "key", write_files)) == FILE_CONTENTS
    shutil.rmtree(directory)
    directory.touch()
    assert read_files(load_or_build_directory("models", "key", write_files)) == FILE_CONTENTS


def test_any_flipped_bit_of_an_array_entry_is_detected(cache_path, caplog):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(5, 7))
    load_or_build_arrays("arrays", "key", lambda: {"values": expected})
    for name in rng.choice(["values.npy", MANIFEST_NAME], 60):
        path = get_entry_directory("arrays", "key") / name
        flip_bit(path, rng.integers(path.stat().st_size))
        arrays = load_or_build_arrays("arrays", "key", lambda: {"values": expected})
        np.testing.assert_array_equal(arrays["values"], expected)
    assert count_rebuilds(caplog) == 60


def test_intact_entry_is_built_once_and_hashed_once(cache_path, caplog):
    load_or_build_directory("models", "key", write_files)
    hash_count = checksums._hash_file.cache_info().misses
    for _ in range(3):
        load_or_build_directory("models", "key", pytest.fail)
    assert checksums._hash_file.cache_info().misses == hash_count + len(FILE_CONTENTS)
    assert caplog.messages == []


def test_concurrent_threads_rebuild_with_one_message(cache_path, caplog):
    barrier = Barrier(8)

    def read_entry(_):
        barrier.wait()
        return read_files(load_or_build_directory("models", "key", write_files))

    with ThreadPoolExecutor(8) as pool:
        for _ in range(10):
            zero_file(load_or_build_directory("models", "key", write_files) / "weights")
            assert list(pool.map(read_entry, range(8))) == [FILE_CONTENTS] * 8
    assert count_rebuilds(caplog) == 10


def test_concurrent_processes_rebuild_with_one_message(cache_path):
    program = (
        "from retrieval.runtime.cache import load_or_build_arrays\n"
        "print(flush=True)\n"
        "input()\n"
        "arrays = load_or_build_arrays('arrays', 'key', lambda: {'values': range(101)})\n"
        "print(arrays['values'].sum())"
    )
    load_or_build_arrays("arrays", "key", lambda: {"values": range(101)})
    zero_file(get_entry_directory("arrays", "key") / "values.npy")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    processes = [subprocess.Popen([sys.executable, "-c", program], **pipes) for _ in range(3)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        os.write(process.stdin.fileno(), b"\n")
    outputs, errors = zip(*(process.communicate() for process in processes), strict=True)
    assert list(map(int, outputs)) == [5050] * 3
    assert b"".join(errors).count(b"rebuilding") == 1


def test_only_the_newest_entries_are_kept(cache_path):
    for index in range(4):
        directory = load_or_build_directory("models", str(index), write_files, max_entries=2)
        os.utime(directory, (index, index))
    expected = [get_entry_directory("models", key) for key in ("2", "3")]
    assert sorted((cache_path / "models").iterdir()) == expected


def test_entry_of_another_cache_version_is_not_used(cache_path, caplog, monkeypatch):
    key = cache.compute_cache_key("content")
    load_or_build_arrays("arrays", key, lambda: {"old_name": [1]})
    monkeypatch.setattr(cache, "CACHE_VERSION", cache.CACHE_VERSION + 1)
    assert cache.compute_cache_key("content") == key  # collections store such keys
    assert load_or_build_arrays("arrays", key, lambda: {"new_name": [1]}).keys() == {"new_name"}
    assert count_rebuilds(caplog) == 0


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_cache_is_private_but_a_chosen_directory_keeps_its_mode(cache_path):
    def get_mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    load_or_build_directory("collections/identity", "key", write_files)
    list(ResumeLog("job").replay_and_log([]))
    assert {get_mode(path) for path in (cache_path, *cache_path.iterdir())} == {0o700}

    for path in (cache_path, cache_path / "collections"):
        path.chmod(0o755)
    load_or_build_directory("collections/identity", "other", write_files)
    assert get_mode(cache_path) == 0o755
    assert get_mode(cache_path / "collections") == 0o700


def test_unwritable_cache_error_names_the_variable(cache_path):
    cache_path.touch()
    with pytest.raises(CongenerError, match="set CONGENER_CACHE"):
        load_or_build_directory("models", "key", write_files)


def test_identify_ignores_zeroed_classifier_arrays(
    run_cli, collection_path, get_leaf_path, isolated_cache_path
):
    command = "identify", collection_path, get_leaf_path(5), "--format=csv"
    expected = run_cli(*command)
    for path in isolated_cache_path.glob("collections/*/metrics/*/*.npy"):
        zero_file(path)
    result = run_cli(*command)
    assert result.exit_code == 0
    assert result.stdout == expected.stdout
    assert result.stderr.count("rebuilding") == 1


def test_open_collection_is_unaffected_by_later_damage(
    collection_path, get_leaf_path, isolated_cache_path
):
    collection = Collection(collection_path)
    expected = collection.identify(get_leaf_path(5))[0].candidates
    for path in isolated_cache_path.glob("collections/*/*/*/*.npy"):
        zero_file(path)
    assert collection.identify(get_leaf_path(5))[0].candidates == expected


def test_damaged_graph_is_rebuilt(collection_path, cache_path, caplog):
    config = Collection(collection_path)._context.get_embedder().recipe.views["whole"]
    images = np.random.default_rng(0).integers(256, size=(1, 96, 96, 3), dtype=np.uint8)
    expected = openvino_backend.load_openvino_backend(config)(images)["top"]
    (directory,) = cache_path.glob("graphs/[!.]*")

    backend = openvino_backend.load_openvino_backend(config)  # reads the graph at its first call
    zero_file(directory / "graph.bin")
    np.testing.assert_array_equal(backend(images)["top"], expected)

    (directory / "graph.xml").unlink()
    np.testing.assert_array_equal(
        openvino_backend.load_openvino_backend(config)(images)["top"], expected
    )
    assert count_rebuilds(caplog) == 2


def test_search_ignores_damage_to_any_file(
    get_leaf_path, small_search_recipe_path, tmp_path, isolated_cache_path
):
    path = tmp_path / "small.congener"
    Collection(path).add(
        [get_leaf_path(index) for index in (1, 2, 3)], config=small_search_recipe_path
    )

    def search_hits(collection):
        hits = collection.search(get_leaf_path(5), [(100, 100, 120, 120)])
        return [(hit.specimen.id, hit.score, hit.boxes) for hit in hits]

    open_collection = Collection(path)
    expected = search_hits(open_collection)
    patterns = "planes/*/[!.]*/*", "collections/*/*/[!.]*/*", "backgrounds/[!.]*/*"
    files = [file for pattern in patterns for file in sorted(isolated_cache_path.glob(pattern))]
    assert {"arrays", "checksums", "keys", "vectors", "mean.npy"} <= {file.name for file in files}
    for file in files:
        for damage in (flip_bit, zero_file, truncate_file, Path.unlink):
            damage(file)
            assert search_hits(open_collection) == expected, (file, damage)
            assert search_hits(Collection(path)) == expected, (file, damage)


def test_only_the_damaged_feature_row_is_recomputed(
    get_leaf_path, small_search_recipe_path, tmp_path, isolated_cache_path, caplog
):
    collection = Collection(tmp_path / "small.congener")
    collection.add([get_leaf_path(index) for index in (1, 2, 3)], config=small_search_recipe_path)
    feature_store = collection._searcher.get_index().matcher.feature_store
    expected = feature_store[np.arange(3)]
    recomputed_images = []
    compute_features = feature_store._compute_features

    def record_computation(image):
        recomputed_images.append(image)
        return compute_features(image)

    feature_store._compute_features = record_computation
    flip_bit(*isolated_cache_path.glob("planes/*/*/arrays"))
    for _ in range(2):
        np.testing.assert_array_equal(feature_store[np.arange(3)], expected)
    assert len(recomputed_images) == 1
    assert count_rebuilds(caplog) == 1


@pytest.fixture
def vectors(monkeypatch):
    """Enough unit vectors for a faiss index."""
    monkeypatch.setattr(vector_index, "_MAX_ROWS_FOR_EXACT_SEARCH", 100)
    vectors = np.random.default_rng(0).normal(size=(3001, 24)).astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@parametrize_damage
@pytest.mark.parametrize("name", ["vectors", "index", "checksums.npy", "width.npy"])
@pytest.mark.parametrize("reopen", [False, True])
def test_damaged_vectors_and_index_are_rebuilt(cache_path, caplog, vectors, damage, name, reopen):
    index = vector_index.VectorIndex("vectors", "key", len(vectors), vectors.__getitem__)
    damage(get_entry_directory("vectors", "key") / name)
    if reopen:
        index = vector_index.VectorIndex("vectors", "key", len(vectors), vectors.__getitem__)
    assert index.find_nearest(vectors[-1], 1).tolist() == [3000]
    np.testing.assert_array_equal(index[:], vectors)
    assert count_rebuilds(caplog) == 1


def test_vector_blocks_are_verified_only_when_used(cache_path, caplog, vectors):
    vector_index.VectorIndex("vectors", "key", len(vectors), vectors.__getitem__)
    flip_bit(get_entry_directory("vectors", "key") / "vectors")
    index = vector_index.VectorIndex("vectors", "key", len(vectors), vectors.__getitem__)
    np.testing.assert_array_equal(index[np.array([0, 2000])], vectors[[0, 2000]])
    assert count_rebuilds(caplog) == 0
    np.testing.assert_array_equal(index[np.array([3000])], vectors[[3000]])
    assert count_rebuilds(caplog) == 1


def test_zeroed_color_table_is_rebuilt(cache_path):
    color_names._load_survey_table.__wrapped__()
    zero_file(*cache_path.glob("colours/*/table.npy"))
    assert color_names._load_survey_table.__wrapped__().sum(1) == pytest.approx(1, abs=1e-5)


def test_zeroed_training_inputs_are_rebuilt(collection_path, get_leaf_path, cache_path):
    embedder = Collection(collection_path)._context.get_embedder()
    builder = InputCacheBuilder(embedder, {}, Augmentation({}), copies=0, seed=0)
    records = [Record(get_leaf_path(1), "first")]
    expected = builder.load_inputs(records).load_frozen_embeddings(0)["whole"].copy()
    zero_file(*cache_path.glob("training/*/frozen.whole.npy"))
    rebuilt = builder.load_inputs(records).load_frozen_embeddings(0)["whole"]
    assert expected.any()
    np.testing.assert_array_equal(rebuilt, expected)


STEPS = [([index], [{"species": f"Species {index}"}]) for index in range(6)]


@pytest.fixture
def resume_log_path(cache_path):
    """The resume log of a job that was interrupted after the last of `STEPS`."""
    rows = ResumeLog("job").replay_and_log(STEPS)
    for _ in STEPS:
        next(rows)
    rows.close()
    (path,) = cache_path.glob("unfinished/*")
    return path


def test_resume_log_resumes_up_to_any_flipped_bit(resume_log_path):
    content = resume_log_path.read_bytes()
    for offset in range(len(content)):
        resume_log_path.write_bytes(content)
        flip_bit(resume_log_path, offset)
        resume_log = ResumeLog("job")
        step_count = content[:offset].count(b"\n")
        assert resume_log.completed_indices == set(range(step_count))
        assert list(resume_log.replay_and_log(STEPS[step_count:])) == [row for _, (row,) in STEPS]


def test_resume_log_resumes_up_to_a_lost_line(resume_log_path, caplog):
    lines = resume_log_path.read_bytes().splitlines(keepends=True)
    resume_log_path.write_bytes(b"".join(lines[:2] + lines[3:]))
    assert ResumeLog("job").completed_indices == {0, 1}
    assert len(caplog.messages) == 1


def test_resume_log_without_checksums_is_ignored(resume_log_path):
    resume_log_path.write_text('[[0], [{"species": "Species 0"}]]\n')
    assert ResumeLog("job").completed_indices == set()


@parametrize_damage
def test_resume_log_damaged_while_in_use_raises_instead_of_omitting_rows(resume_log_path, damage):
    resume_log = ResumeLog("job")
    damage(resume_log_path)
    with pytest.raises(CongenerError, match="run the command again"):
        list(resume_log.replay_and_log([]))
