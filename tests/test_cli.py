"""The ``sciload`` command and the demo."""

import os
import re
import subprocess
import sys

import h5py
import numpy as np
import pytest
from astropy.io import fits
from astropy.table import Table
from fault_formats import FORMATS, Archive
from PIL import Image

import torch_sciload as sl
from torch_sciload.explore.cli import main
from torch_sciload.explore.synthetic import write_mosaics, write_stamps
from torch_sciload.explore.synthetic_jag import write_bundles


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run the command in ``tmp_path``, check its exit code, and give what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words, code=0):
        try:
            found = main(list(map(str, words)))
        except SystemExit as stop:
            found = stop.code
        printed = "".join(capsys.readouterr())
        assert found == code, printed
        return printed

    return run


def dataset_of(printed):
    """What the Python in the command's output makes."""
    return eval(re.search(r"sl\.\w+Dataset.*", printed)[0], {"sl": sl})


@pytest.mark.parametrize("command", ["info", "check", "show", "index", "bench", "demo"])
def test_every_command_has_help(run, command):
    assert command in run("--help")
    assert "exit codes" in run(command, "--help")


@pytest.mark.parametrize("kind", [k for k in FORMATS if "cutouts" not in k and k != "jag"])
def test_every_command_finds_its_way_in_every_format(run, tmp_path, kind):
    archive = Archive(kind, tmp_path, 3, side=32)
    dataset = dataset_of(run("info", tmp_path))
    archive.verify(np.stack([sample["image"] for sample in dataset]).astype("u2"))
    assert f"Checked {len(dataset)} samples: all readable, alike." in run("check", tmp_path)
    assert "samples/s" in run("bench", tmp_path, "--seconds", 0)
    run("index", tmp_path)
    run("show", tmp_path, "-n", 2)
    assert Image.open("samples.png").format == "PNG"


@pytest.mark.parametrize("kind", ["fits", "hdf5 rows", "png"])
def test_a_file_is_known_by_its_content_too(run, tmp_path, kind):
    archive = Archive(kind, tmp_path, 1, side=16)
    archive.paths[0].rename("data.bin")
    archive.verify([sample["image"] for sample in dataset_of(run("info", "data.bin"))])


def test_info_lists_hdus_and_takes_selectors(run):
    write_stamps("survey", 2, size=8)
    Image.new("L", (4, 4)).save("survey/0_preview.png")
    printed = run("info", "survey", "--hdu", "SCI,1", "--hdu", 2, "--header", "REDSHIFT")
    assert re.search(r"1 SCI +image +\(8, 8\) +BITPIX -32", printed)
    assert dataset_of(printed).outputs == ("('SCI', 1)", "2", "REDSHIFT")
    assert "float64" in run("info", "survey", "--hdu", 1, "-O", "dtype=float64")


def test_a_table_beside_an_image_is_chosen_by_its_hdu(run):
    table = fits.BinTableHDU(Table({"a": [1, 2, 3], "b": [4, 5, 6]}), name="CAT")
    fits.HDUList([fits.PrimaryHDU(np.eye(2)), table]).writeto("a.fits")
    assert "FitsDataset: 1 sample" in run("info", "a.fits")
    for words in ["--hdu", "cat"], ["--hdu", 1], ["--column", "b"]:
        assert "FitsTableDataset: 3 samples" in run("info", "a.fits", *words)


def test_cutouts_by_catalogue_and_on_a_grid(run):
    write_mosaics("sky", 1, size=64, objects=4)
    words = ["sky", "--size", 16, "--bands", "g,r,i"]
    dataset = dataset_of(run("info", *words, "--catalog", "sky/catalog.csv", "--column", "kind"))
    assert len(dataset) == 4 and dataset[0]["image"].shape == (3, 16, 16)
    assert "Checked 16 samples" in run("check", *words)


def test_hdf5_fields_are_guessed_or_given(run):
    with h5py.File("rows.h5", "w") as file:
        file["train/x"], file["train/y"], file["wave"] = np.ones((5, 9)), np.ones(5), np.ones(9)
    with h5py.File("runs.h5", "w") as file:
        for name in "abcde":
            file[f"{name}/out/x"], file[f"{name}/t"] = np.ones((3, 3)), 1.0
    for words, outputs in [
        (["rows.h5"], {"train/x", "train/y"}),
        (["rows.h5", "--field", "image=train/x"], {"image"}),
        (["runs.h5"], {"out/x", "t"}),
        (["runs.h5", "--field", "t"], {"t"}),
    ]:
        dataset = dataset_of(run("info", *words))
        assert (len(dataset), set(dataset.outputs)) == (5, outputs)


def test_check_exit_codes_and_the_list_of_good_files(run):
    folder = write_stamps("survey", 4, size=8)
    good = sl.FitsDataset(folder).files
    run("check", folder)
    fits.writeto(folder / "large.fits", np.zeros((9, 9), "f4"))
    assert "large.fits" in run("check", folder, code=3)
    run("check", folder, "--ragged")
    (folder / "0.fits").write_text("not found")
    assert "0.fits" in run("check", folder, "--good", "good.txt", code=1)
    assert sl.FitsDataset("good.txt").files == good
    run("check", "good.txt")
    assert "inputs" in run("check", "good.txt", "--good", "good.txt", code=2)
    assert "0.fits" in run("info", folder, code=1)


@pytest.mark.parametrize("kind", ["hdf5 rows", "hdf5 groups", "table rows"])
def test_check_reports_every_file_whose_samples_cannot_be_counted(run, tmp_path, caplog, kind):
    archive = Archive(kind, tmp_path, 4, side=16)
    for path in archive.paths[::2]:
        os.truncate(path, 100)
    printed = run("check", tmp_path, code=1)
    assert "f0." in printed and "f2." in printed and "Checked 4 samples" in printed
    assert not caplog.text  # which would say it all twice


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        ([], 2, "usage"),
        (["info", "nowhere"], 1, "no such file"),
        (["info", "empty"], 1, "no FITS, HDF5 or image files"),
        (["info", "survey", "--hdu", "VAR"], 1, "SCI"),
        (["info", "survey", "--field", "x"], 2, "no argument 'fields'"),
        (["info", "survey", "-O", "threads"], 2, "NAME=VALUE"),
        (["info", "survey", "--format", "cutouts"], 2, "size"),
        (["show", "survey", "--index", 2], 2, "no sample 2"),
        (["show", "survey", "-o", "survey/stamp_00000.fits"], 2, ".png"),
        (["show", "survey", "-o", "nowhere/a.png"], 1, "nowhere"),
        (["bench", "survey", "--batch-size", 0], 2, "less than 1"),
        (["demo", "empty"], 1, "no FITS files"),
    ],
)
def test_mistakes_get_a_message_and_an_exit_code(run, words, code, message):
    write_stamps("survey", 2, size=8)
    os.mkdir("empty")
    assert message in run(*words, code=code)


def test_show_draws_what_it_can_and_says_what_it_cannot(run, caplog):
    (write_stamps("survey", 3, size=8) / "stamp_00001.fits").write_text("not found")
    assert "Wrote" in run("show", "survey", code=1) and "stamp_00001" in caplog.text
    assert "none can be read" in run("show", "survey", "--index", 1, code=1)


def test_info_prints_only_python_that_works_and_advises_its_own_flags(run):
    page = Image.new("L", (4, 4))
    page.save("stack.tif", save_all=True, append_images=[page])
    printed = run("info", "stack.tif", code=1)
    assert "--pages" in printed and "sl.ImageDataset" not in printed
    assert len(dataset_of(run("info", "stack.tif", "--pages", "all"))) == 1


def test_help_waits_for_no_slow_import():
    code = """if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys(["torch", "numpy", "numba"]))
        runpy.run_module("torch_sciload", run_name="__main__")
    """
    printed = subprocess.check_output([sys.executable, "-c", code, "check", "--help"], text=True)
    assert "--good" in printed


def test_show_never_writes_over_an_input(run):
    Image.new("L", (4, 4)).save("a.png")
    assert "inputs" in run("show", ".", "-o", "a.png", code=2)
    assert Image.open("a.png").size == (4, 4)


@pytest.mark.parametrize("listed", [False, True])
def test_ranks_share_the_indexing_and_training_then_needs_no_h5py(run, monkeypatch, listed):
    write_bundles("jag", 3, 4)
    sl.JagDataset("jag").write_sample_list("list.txt")
    monkeypatch.setenv("SCILOAD_CACHE_DIR", "fresh")
    monkeypatch.setenv("WORLD_SIZE", "4")
    counts = []
    for rank in range(4):
        monkeypatch.setenv("RANK", str(rank))
        printed = run("index", "list.txt" if listed else "jag")
        counts.append(int(re.search(r"Indexed (\d+)", printed)[1]))
    assert sum(counts) == 12 and max(counts) == 4

    dataset = dataset_of(printed)
    monkeypatch.setattr(h5py.h5f, "open", None)
    assert len(dataset.__getitems__(range(12))) == 12


def test_bench_compares_with_astropy_and_takes_unlike_files(run):
    folder = write_stamps("survey", 4, size=8)
    fits.writeto(folder / "large.fits", np.zeros((9, 9), "f4"))
    printed = run("bench", folder, "--seconds", 0.05, "--workers", 0, "--workers", 1)
    assert "timed as lists" in printed and len(re.findall(r"astropy .* sciload is", printed)) == 2


def assert_trains(printed):
    assert re.search(r"throughput: [\d,.]+ samples/s", printed)
    losses = [float(loss) for loss in re.findall(r"step .* loss (\S+)", printed)]
    assert len(losses) > 2 and losses[-1] < losses[0] / 2


def test_the_demo_trains_with_the_base_dependencies_alone(tmp_path):
    extras = "matplotlib fsspec pandas pyarrow google.protobuf hdf5plugin ray scipy IPython"
    code = f"""if True:
        import runpy, sys
        sys.modules.update(dict.fromkeys({extras.split()}))
        runpy.run_module("torch_sciload", run_name="__main__")
    """
    command = [sys.executable, "-c", code, "demo"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert_trains(done.stdout)
    assert not list(tmp_path.iterdir())


def test_the_demo_trains_on_an_untidy_folder(run, tmp_path):
    ramp = np.add.outer(np.arange(70.0), np.arange(50.0))
    images = [ramp * 1e300, ramp.astype("u2"), ramp[:9], ramp[0], np.stack([ramp, ramp * np.nan])]
    for k, image in enumerate(images):
        fits.writeto(f"{k}.fits", image)
    Table({"a": [1]}).write("catalog.fits")
    printed = run("demo", tmp_path)
    assert "catalog.fits" in printed
    assert_trains(printed)
