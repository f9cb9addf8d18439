"""Remote bytes, whatever the format."""

import multiprocessing
import os
import traceback
import zipfile

import numpy as np
import pytest
from servers import bucket, serving

import torch_sciload as sl
from torch_sciload.core import remote, stores, threads
from torch_sciload.core.files import FileKind, find_files
from torch_sciload.core.source import address

pytest.importorskip("aiohttp")

KIND = FileKind("test", (".bin",))
DATA = np.random.default_rng(0).integers(0, 256, 5_000_000, np.uint8)


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(stores, "_FIRST_PAUSE_SECONDS", 0.001)


@pytest.fixture
def server(tmp_path):
    DATA.tofile(tmp_path / "a.bin")
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def s3():
    with bucket("bytes") as made:
        yield made


def opened(url, **options):
    return find_files(url, KIND, options).open(0)


def check_runs(source, offsets, sizes):
    offsets, sizes = (np.array(values) for values in np.broadcast_arrays(offsets, sizes))
    out = np.zeros(sizes.sum(), np.uint8)
    source.read_runs(offsets, sizes, address(out) + sizes.cumsum() - sizes)
    expected = np.concatenate([DATA[at : at + size] for at, size in zip(offsets, sizes)])
    np.testing.assert_array_equal(out, expected)


def check_random_reads(url, **options):
    rng = np.random.default_rng(1)
    with opened(url, **options) as source:

        def read(seed):
            rng = np.random.default_rng(seed)
            sizes = rng.integers(0, 10 ** rng.integers(1, 6), rng.integers(1, 12))
            check_runs(source, rng.integers(0, len(DATA) - sizes), sizes)
            at = int(rng.integers(len(DATA) - sizes[0]))
            assert source.read(at, int(sizes[0])).tobytes() == DATA[at : at + sizes[0]].tobytes()

        threads.run(read, rng.integers(1000, size=12), 3)
        assert source.file().read() == DATA.tobytes()


@pytest.mark.parametrize("spare", [100_000, remote._SPARE_BYTES])
def test_random_reads_from_several_threads_are_exact(server, monkeypatch, spare):
    monkeypatch.setattr(remote, "_SPARE_BYTES", spare)
    check_random_reads(f"{server.url}/a.bin")


def test_other_stores_and_chains_are_read(server, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(tmp_path / "a.bin", "in/a.bin")
    check_random_reads(f"file://{tmp_path}/*.bin")
    check_random_reads(f"zip://in/*.bin::{tmp_path}/all.zip")
    check_random_reads(f"zip://::{tmp_path}/all.zip")
    cache = {"cache_storage": str(tmp_path / "cache")}
    check_random_reads(f"simplecache::{server.url}/a.bin", simplecache=cache)


def test_reads_are_ranged_merged_and_concurrent(server):
    with opened(f"{server.url}/a.bin") as source:
        assert len(server.requests) == 1
        server.reset()
        server.delay = 0.2
        offsets = np.add.outer(np.arange(1, 11) * 400_000, np.arange(50) * 200).ravel()
        source.prefetch(offsets, np.full(500, 100))
        check_runs(source, offsets[::-3], 100)
    assert len(server.requests) == 10
    assert server.most_waiting > 3
    assert server.sent < 100_000


def test_many_close_runs_do_not_make_a_queue(server):
    with opened(f"{server.url}/a.bin") as source:
        check_runs(source, np.arange(1000) * 4096, 16)
    assert len(server.requests) <= stores.REQUESTS + 2


def test_small_unannounced_reads_share_requests(server):
    with opened(f"{server.url}/a.bin") as source:
        for at in range(0, len(DATA) - 2880, 2880):
            source.read(at, 2880)
    assert len(server.requests) < 12


FAULTS = [429, 500, 503, "hang up", "cut", "short", "wrong range"]


@pytest.mark.parametrize("fault", FAULTS)
def test_passing_faults_are_retried(server, fault):
    server.faults = [fault, fault, None, fault, fault]
    with opened(f"{server.url}/a.bin") as source:
        check_runs(source, [1_000_000], 5000)
    assert not server.faults


@pytest.mark.parametrize("fault", FAULTS)
def test_lasting_faults_raise_after_a_few_tries(server, fault):
    with opened(f"{server.url}/a.bin") as source:
        server.always = fault
        with pytest.raises(sl.DataError, match=r"a\.bin: the store failed 5 times"):
            source.read(1_000_000, 5000)
    assert len(server.requests) <= 1 + 2 * stores.ATTEMPTS  # aiohttp reconnects once itself


@pytest.mark.parametrize(("status", "message"), [(403, "denied"), (404, "no such"), (400, "400")])
def test_a_refusal_is_not_retried(server, status, message):
    server.always = status
    with pytest.raises(sl.DataError, match=message):
        opened(f"{server.url}/a.bin")
    assert len(server.requests) == 1


@pytest.mark.parametrize("at_first", [[], [None]])
def test_a_server_that_ignores_range_gives_the_right_bytes(server, monkeypatch, at_first):
    server.faults, server.always = at_first, "ignore range"
    with opened(f"{server.url}/a.bin") as source:
        check_runs(source, [1_000_000, 17, 4_000_000], 5000)
    monkeypatch.setattr(stores, "_MOST_UNRANGED_BYTES", 1_000_000)
    with pytest.raises(sl.DataError, match="ignores Range.*simplecache"):
        opened(f"{server.url}/a.bin")


@pytest.mark.parametrize("etags", [True, False])
@pytest.mark.parametrize("new", [DATA[::-1], DATA[:2_000_000], DATA[:10]], ids=len)
def test_a_file_that_changes_is_noticed(server, tmp_path, etags, new):
    server.etags = etags
    with pytest.raises(sl.DataError, match="changed"), opened(f"{server.url}/a.bin") as source:
        new.tofile(tmp_path / "new")
        os.replace(tmp_path / "new", tmp_path / "a.bin")
        source.read(1_000_000, 10)
    with opened(f"{server.url}/a.bin") as later:
        assert later.stamp != source.stamp
        assert bool(later.stamp[1]) == etags


def test_reading_past_the_end_raises(server, tmp_path):
    (tmp_path / "empty.bin").touch()
    for name in "a.bin", "empty.bin":
        with opened(f"{server.url}/{name}") as it, pytest.raises(sl.DataError, match="truncated"):
            check_runs(it, [it.size], 1)


@pytest.mark.parametrize("fault", [403, 404, 500, "hang up", "cut"])
@pytest.mark.parametrize("path", ["a.bin?token=hunter2", "folder/"])
def test_credentials_are_in_no_error(server, fault, path):
    url = f"{server.url}/{path}".replace("://", "://me:hunter2@")
    server.always, options = fault, {"headers": {"X-Key": "hunter2"}}
    with pytest.raises(sl.DataError) as caught:
        opened(url, **options)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    assert caught.value.__context__ is None
    assert server.requests[0][2]["X-Key"] == "hunter2"


def test_directories_and_globs_are_searched(server, tmp_path):
    names = ["d/b c.bin", "d/e/a.bin", "d/z.bin"]
    for name in [*names, "d/notes.md", "d/.hidden.bin", "d/.git/x.bin"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)

    def found(url):
        files, texts = find_files(url, KIND), []
        for k in range(len(files)):
            with files.open(k) as source:
                texts.append(source.file().read().decode())
        return texts

    for root in server.url, f"file://{tmp_path}":
        assert found(f"{root}/d") == found(f"{root}/d/") == names
        assert found(f"{root}/d/*.bin") == found(f"{root}/d/*") == names[::2]
        assert found(f"{root}/d/b *") == found(f"{root}/[a-d]/b*") == names[:1]
        assert found(f"{root}/d/*/*.bin") == names[1:2]
        assert found([f"{root}/d/notes.md"]) == ["d/notes.md"]
        with pytest.raises(sl.DataError, match="no such file"):
            found(f"{root}/missing")
        with pytest.raises(sl.DataError, match="no test files"):
            found(f"{root}/d/*.none")


@pytest.mark.parametrize("fault", [503, "hang up"])
def test_a_listing_that_fails_part_way_drops_no_files(server, tmp_path, fault):
    (tmp_path / "d").mkdir()
    (tmp_path / "d/b.bin").touch()
    for url in f"{server.url}/", f"{server.url}/**/*.bin":
        for good in range(5):
            server.faults = [None] * good + [fault] * 3
            assert len(find_files(url, KIND)) == 2
    server.faults, server.always = [None], fault
    with pytest.raises(sl.DataError, match="the store failed"):
        find_files(f"{server.url}/**/*.bin", KIND)


def test_an_index_page_may_have_other_links(server, tmp_path):
    (tmp_path / "d").mkdir()
    links = "./", "../", "/", "?C=N;O=D", "#top", "b.bin", "/d/b.bin", "./c.bin", "/a.bin"
    (tmp_path / "d/index.html").write_text("".join(f'<a href="{it}">x</a>' for it in links))
    for end in "", "*":
        found = find_files(f"{server.url}/d/{end}", KIND)
        assert found == [f"{server.url}/d/b.bin", f"{server.url}/d/c.bin"]


def test_an_unknown_protocol_is_a_usage_error():
    with pytest.raises(sl.UsageError, match="protocol"):
        opened("nonesuch://bucket/a.bin")


def test_a_forked_process_makes_its_own_connections(server):
    url = f"{server.url}/a.bin"
    check_random_reads(url)
    child = multiprocessing.get_context("fork").Process(target=check_random_reads, args=[url])
    child.start()
    child.join()
    assert child.exitcode == 0
    check_random_reads(url)


def test_s3_objects_are_listed_and_read(s3):
    s3.put("d/a.bin", DATA.tobytes())
    s3.put("d/e/empty.bin", b"")
    s3.put("d/notes.md", b"notes")
    both = [f"{s3.url}/d/a.bin", f"{s3.url}/d/e/empty.bin"]
    for url in s3.url, f"{s3.url}/d/", f"{s3.url}/**/*.bin":
        assert find_files(url, KIND, s3.options) == both
    assert find_files(f"{s3.url}/*/a*", KIND, s3.options) == both[:1]
    check_random_reads(both[0], **s3.options)
    with opened(both[1], **s3.options) as source:
        assert source.size == 0
    with pytest.raises(sl.DataError, match="changed"), opened(both[0], **s3.options) as source:
        s3.put("d/a.bin", DATA[::-1].tobytes())
        source.read(1_000_000, 10)
    with pytest.raises(sl.DataError, match="no such file"):
        opened(f"{s3.url}/missing.bin", **s3.options)


@pytest.mark.parametrize("fault", [*FAULTS, "ignore range"])
def test_s3_faults_never_give_wrong_bytes(server, s3, tmp_path, fault):
    (tmp_path / "bucket").mkdir()
    DATA.tofile(tmp_path / "bucket/a.bin")
    server.faults = [fault, None, fault] if fault != "ignore range" else [None, fault]
    with opened("s3://bucket/a.bin", **s3.options | {"endpoint_url": server.url}) as source:
        check_runs(source, [1_000_000], 5000)
    assert not server.faults


def test_denied_s3_credentials_are_in_no_error(server, s3):
    server.always = 403
    with pytest.raises(sl.DataError, match="denied") as caught:
        opened("s3://bucket/a.bin", **s3.options | {"endpoint_url": server.url})
    assert "dummy-" not in "".join(traceback.format_exception(caught.value))
