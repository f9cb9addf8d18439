"""An index that is cut short or cannot be written, and file systems with no room."""

import os
import shutil
import signal
import subprocess

import pytest
from fault_formats import FORMATS, Archive, epoch, output_of, python
from torch.utils.data import DataLoader

INDEXED = [kind for kind in FORMATS if kind.startswith(("hdf5", "jag"))]


def stored(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_process_killed_while_it_writes_the_index(tmp_path, monkeypatch):
    """Each child is killed in the middle of a write."""
    code = """
        import os, pathlib, signal
        from fault_formats import Archive
        for limit in 1, 30, 60, 120:
            folder = pathlib.Path(sys.argv[1], str(limit))
            folder.mkdir()
            archive = Archive("jag", folder, 2, side=16)
            archive.open().index()  # compiles, so that the child has only the index to write
            if (child := os.fork()) == 0:
                os.environ["SCILOAD_CACHE_DIR"] = str(folder / "cache")
                write = os.write

                def write_then_die(handle, data):
                    if len(data) > limit:
                        write(handle, data[:limit])
                        os.kill(os.getpid(), signal.SIGKILL)
                    return write(handle, data)

                os.write = write_then_die
                archive.open(threads=1).index(workers=0)
                os._exit(0)
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    assert output_of(python(code, tmp_path)).split() == [str(-signal.SIGKILL)] * 4
    for folder in tmp_path.iterdir():
        assert stored(folder / "cache")
        monkeypatch.setenv("SCILOAD_CACHE_DIR", str(folder / "cache"))
        archive = Archive("jag", folder, 2, side=16, write=False)
        for _ in range(2):
            archive.verify(epoch(DataLoader(archive.open(), 4)))


@pytest.mark.parametrize("kind", INDEXED)
def test_an_index_cut_at_any_byte_is_rebuilt(tmp_path, cache_dir, kind):
    archive = Archive(kind, tmp_path, 1, side=16)
    archive.open().index()
    whole = {path: path.read_bytes() for path in stored(cache_dir)}
    assert whole
    for size in range(0, max(map(len, whole.values())), 17):
        for path, data in whole.items():
            path.write_bytes(data[:size])
        for _ in range(2):
            archive.verify(epoch(DataLoader(archive.open(), 2)))


@pytest.mark.parametrize("kind", INDEXED)
def test_a_cache_folder_that_cannot_be_made(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("SCILOAD_CACHE_DIR", os.devnull)
    archive = Archive(kind, tmp_path, 2, side=16)
    dataset = archive.open()
    dataset.index()
    archive.verify(epoch(DataLoader(dataset, 3)))
    assert sorted(tmp_path.iterdir()) == archive.paths


def test_a_small_dev_shm_a_full_cache_and_read_only_folders(tmp_path):
    """On real file systems, which the program mounts where only it can see them."""
    private = ["unshare", "--map-root-user", "--mount"]
    probe = [*private, "mount", "-t", "tmpfs", "none", tmp_path]
    if not shutil.which("unshare") or subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("this system gives no private mounts")
    code = """
        import os, pathlib, subprocess
        from fault_formats import FORMATS, MAIN, Archive, epoch
        from torch.utils.data import DataLoader

        def mount(options, folder):
            subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)

        data, full, locked = folders = [pathlib.Path(sys.argv[1], name) for name in "abc"]
        for folder, options in zip(folders, ["size=64m", "size=4k", "ro"]):
            folder.mkdir()
            mount(options, folder)
        mount("size=128k", "/dev/shm")  # room for multiprocessing's locks, and not for one batch
        (full / "filler").write_bytes(bytes(4096))
        for kind in FORMATS:
            (data / kind).mkdir()
        archives = [Archive(kind, data / kind, 4) for kind in FORMATS]
        mount("remount,ro", data)
        for archive in archives:
            for cache in full, locked:
                os.environ["SCILOAD_CACHE_DIR"] = str(cache)
                archive.verify(epoch(DataLoader(archive.open(), 4)))
            if archive.kind in MAIN:
                for options in {}, {"transform": dict, "cache": True, "on_error": "skip"}:
                    loader = DataLoader(archive.open(**options), 8, num_workers=1, timeout=100)
                    archive.verify(epoch(loader))
            print(archive.kind)
    """
    assert output_of(python(code, tmp_path, before=private)).splitlines() == FORMATS
