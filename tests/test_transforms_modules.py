"""What all the modules promise: the device path, containers, other pipelines, and randomness."""

import copy
import io
import pickle

import kornia.augmentation as K
import numpy as np
import pytest
import torch
from astropy.io import fits
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import torch_sciload as sl
from torch_sciload import transforms as T

FIXED = {
    "Erase": lambda: T.Erase([0.1, 0.2], [0.5, 0.5], normalized=True, fill_value=[1, 2, 3]),
    "Normalize": lambda: T.Normalize([1, 2, 3], 2),
    "mean_std": lambda: T.Normalize(),
    "median_mad": lambda: T.Normalize(method="median_mad", per_channel=True),
    "percentile": lambda: T.Normalize(method="percentile"),
    "Stretch": T.Stretch,
    "FillNaN": T.FillNaN,
    "CenterCrop": lambda: T.CenterCrop(5),
    "Resize": lambda: T.Resize((5, 20)),
}
RANDOM = {
    "RandomErase": lambda seed=0: T.RandomErase(p=1, count=2, seed=seed),
    "noise": lambda seed=0: T.RandomErase(p=1, fill_value="noise", seed=seed),
    "RandomFlip": lambda seed=0: T.RandomFlip(seed=seed),
    "RandomRot90": lambda seed=0: T.RandomRot90(seed=seed),
    "RandomCrop": lambda seed=0: T.RandomCrop(5, seed=seed),
    "RandomRotation": lambda seed=0: T.RandomRotation(seed=seed),
    "RandomAffine": lambda seed=0: T.RandomAffine(20, scale=(0.5, 2), seed=seed),
    "RandomResizedCrop": lambda seed=0: T.RandomResizedCrop(9, seed=seed),
}
ALL = FIXED | RANDOM
# Functions, with parameters for four samples.
APPLIED = {
    "erase": (
        lambda x, a, s, f: T.erase(x, a, s, fill_value=f, normalized=True, centered_anchor=True),
        lambda: (torch.rand(4, 9, 2), torch.rand(4, 9, 2) / 3, torch.rand(4, 3)),
    ),
    "erase in place": (
        lambda x, a: T.erase(x.clone(), a, [3, 3], fill_value=2, inplace=True),
        lambda: (torch.randint(9, (4, 1, 2)),),
    ),
    "erase uint16": (
        lambda x, f: T.erase(x.nan_to_num().to(torch.uint16), [1, 1], [3, 3], fill_value=f),
        lambda: (torch.tensor([1.5, 60000, 3]),),
    ),
    "normalize": (T.normalize, lambda: (torch.rand(4, 3), torch.rand(3) + 1)),
    "fill_nan": (lambda x, f: T.fill_nan(x, f)[0], lambda: (torch.rand(4, 1),)),
    "flip": (T.flip, lambda: (torch.rand(4, 2) < 0.5,)),
    "rot90": (T.rot90, lambda: (torch.arange(4),)),
    "crop": (lambda x, at: T.crop(x, at, 5), lambda: (torch.randint(5, (4, 2)),)),
    "warp_affine": (T.warp_affine, lambda: (torch.eye(2, 3) + torch.rand(4, 2, 3) / 3,)),
    "resize": (lambda x, box: T.resize(x, 5, box=box), lambda: (torch.randint(1, 7, (4, 4)),)),
}


def images(count=4):
    torch.manual_seed(0)
    data = torch.rand(count, 3, 12, 12) * 9
    return data.masked_fill(data < 0.5, torch.nan)


def same(a, b):
    torch.testing.assert_close(a.cpu(), b.cpu(), equal_nan=True, atol=1e-5, rtol=1e-5)


class Count(TorchDispatchMode):
    """Counts ops, and refuses the uploads for which CUDA would first finish all queued work."""

    ops = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.ops += 1
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_meta:
            assert function is not torch.ops.aten.lift_fresh.default  # torch.tensor(..., device=)
            sent = [it for it in args if isinstance(it, torch.Tensor) and it.is_cpu and it.ndim]
            assert not sent or kwargs.get("non_blocking"), function
        return result


@pytest.mark.parametrize("name", ALL)
def test_no_read_back_and_no_loop_over_samples(name):
    """The meta device holds no values, so any read-back would raise."""
    ops = []
    for count in 4, 64:
        data, module = torch.empty(count, 3, 12, 12, device="meta"), ALL[name]()
        with Count() as counter:
            out = module({"image": data})["image"]
        assert out.is_meta and out.shape == ALL[name]()(images(count)).shape
        ops.append(counter.ops)
    assert ops[1] <= ops[0] + 10  # the filter's length follows the largest box


@pytest.mark.parametrize("name", APPLIED)
def test_parameters_may_live_on_the_host_or_the_device(name):
    function, draw = APPLIED[name]
    data, values = images().to("meta"), draw()
    for where in values, [value.to("meta") for value in values]:
        with Count():
            assert function(data, *where).is_meta


@pytest.mark.parametrize("name", [*APPLIED, *FIXED])
def test_compiles_as_one_graph(device, name):
    torch.compiler.reset()
    function, draw = APPLIED.get(name) or (FIXED[name](), tuple)
    inputs = images(), *draw()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    same(compiled(*(value.to(device) for value in inputs)), function(*inputs))


@pytest.mark.parametrize("name", [name for name in RANDOM if name != "noise"])
def test_a_compiled_random_module_goes_on_drawing(device, name):
    torch.compiler.reset()
    compiled, eager = torch.compile(RANDOM[name](), backend="aot_eager"), RANDOM[name]()
    for _ in range(3):
        same(compiled({"image": images().to(device)})["image"], eager(images()))


@pytest.mark.parametrize("name", [name for name in ALL if name != "noise"])
def test_every_container_and_device_gives_the_same(device, name):
    data, want = images().to(device), ALL[name]()(images())
    same(ALL[name]()(data), want)
    same(torch.stack(list(ALL[name]()(sl.RaggedBatch(data)))), want)
    same(ALL[name]()({"label": torch.ones(4), "flux": data})["flux"], want)
    same(ALL[name]()([data, torch.ones(4)])[0], want)
    same(nn.Sequential(nn.Identity(), pickle.loads(pickle.dumps(ALL[name]())))(data), want)
    same(
        K.AugmentationSequential(K.RandomInvert(p=0), ALL[name](), data_keys=["input"])(data), want
    )
    marked = v2.Compose([v2.Identity(), ALL[name]()])(tv_tensors.Image(data))
    assert type(marked) is tv_tensors.Image
    same(marked, want)
    same(data, images())


@pytest.mark.parametrize("name", ALL)
def test_a_datasets_transform_sees_one_sample(tmp_path, name):
    fits.writeto(tmp_path / "cube.fits", images()[0].numpy())
    want, module = ALL[name]()(images()[:1])[0], ALL[name]()
    ways = [
        ALL[name](),
        v2.Compose([T.ToTVTensors(), v2.RandomHorizontalFlip(0), ALL[name]()]),
        lambda sample: {"image": module(sample["image"])},
    ]
    for transform in ways:
        dataset = sl.FitsDataset(tmp_path, transform=transform)
        same(next(iter(DataLoader(dataset)))["image"][0], want)
    same(ALL[name]()(sl.FitsDataset(tmp_path)[0])["image"], want)
    same(ALL[name]().per_sample(images()[0]), want)


def test_a_layout_tells_a_stray_sample_from_a_batch():
    module = T.RandomFlip(p=1, layout="CHW")
    with pytest.raises(sl.UsageError, match="a batch has one more axis"):
        module(images()[0])
    same(module.per_sample(images()), images().flip(2, 3))  # a batch axis added by hand


def test_keys_are_never_guessed():
    batch = {"g": images(), "r": images(), "z": torch.ones(4)}
    with pytest.raises(sl.UsageError, match=r"which of \['g', 'r'\]"):
        T.Stretch()(batch)
    with pytest.raises(
        sl.UsageError, match=r"'i', but the outputs that hold arrays are \['g', 'r'"
    ):
        T.Stretch(keys="i")(batch)
    with pytest.raises(sl.UsageError, match="keys="):
        T.RandomFlip()({"flux": torch.ones(2, 9), "position": torch.ones(2, 2)})
    with pytest.raises(sl.UsageError, match="by name"):
        T.RandomFlip(0.5)
    padded = {"flux": torch.full((2, 9), 4.0), "flux_valid": torch.ones(2, 9, dtype=torch.bool)}
    assert T.Stretch("sqrt")(padded)["flux"].eq(2).all()
    masked = T.Stretch("sqrt")({"flux": padded["flux"], "mask": torch.full((2, 3, 9), 4)})
    assert masked["flux"].eq(2).all() and masked["mask"].eq(4).all()
    with pytest.raises(sl.UsageError, match="ndarray"):
        T.Stretch()(np.ones((2, 2)))


def test_v2_keeps_image_and_mask_aligned_once_marked(device):
    image = torch.rand(4, 1, 12, 12, device=device)
    batch = {"image": image, "variance": image * 2, "mask": image[:, 0] > 0.5, "z": torch.ones(4)}
    steps = [v2.RandomHorizontalFlip(1), T.RandomRot90(), v2.RandomCrop(9), T.RandomFlip()]
    out = v2.Compose([T.ToTVTensors(), *steps])(batch)
    assert [type(v).__name__ for v in out.values()] == ["Image", "Image", "Mask", "Tensor"]
    assert torch.equal(out["mask"], out["image"][:, 0] > 0.5)
    assert torch.equal(out["variance"], out["image"] * 2)


def test_v2_style_arguments_keep_their_roles():
    image, mask = tv_tensors.Image(images()), tv_tensors.Mask(torch.rand(4, 12, 12).round())
    out = v2.Compose([T.RandomRotation(), T.Normalize(5, 2)])(image, mask)
    assert type(out[1]) is tv_tensors.Mask and out[1].unique().tolist() == [0, 1]
    boxes = tv_tensors.BoundingBoxes([[0, 0, 1, 1]], format="XYXY", canvas_size=(12, 12))
    with pytest.raises(sl.UsageError, match="cannot move boxes"):
        T.RandomFlip()(image, boxes)


@pytest.mark.parametrize("name", RANDOM)
def test_draws_repeat_from_a_seed_and_stop_in_eval(name):
    data, module = images(32).nan_to_num(), RANDOM[name]()
    first = module(data)
    assert not torch.equal(module(data), first)
    assert torch.equal(RANDOM[name]()(data), first)
    assert not torch.equal(RANDOM[name](1)(data), first)
    assert module.eval()(data) is data
    unseeded, runs = RANDOM[name](None), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        runs.append(unseeded(data))
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])


def test_modules_with_one_seed_are_independent():
    data = torch.arange(4).view(1, 2, 2).expand(400, 2, 2)
    both = nn.Sequential(T.RandomFlip(axis_names="W", seed=0), T.RandomRot90(seed=0))
    assert len(both(data).unique(dim=0)) == 8
    flips = nn.Sequential(*(T.RandomFlip(axis_names=name, seed=0) for name in "HW"))
    assert len(flips(data).unique(dim=0)) == 4


class Places(Dataset):
    """Each sample is where a crop of a long ramp fell."""

    def __init__(self, seed):
        self.crop = T.RandomCrop(1, seed=seed)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.crop.per_sample(torch.arange(10**6)).item()


def epochs(dataset, count=2, **options):
    loader = DataLoader(dataset, None, num_workers=2, **options)
    return [place for _ in range(count) for place in loader]


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("seed", [None, 3])
def test_each_rank_worker_and_epoch_draws_anew(monkeypatch, seed, persistent):
    runs = []
    for rank in "001":
        monkeypatch.setenv("RANK", rank)
        torch.manual_seed(0 if seed is None else len(runs))  # a seed of its own is enough
        dataset = copy.deepcopy(Places(seed))
        runs.append(epochs(dataset, persistent_workers=persistent, multiprocessing_context="fork"))
    assert runs[0] == runs[1] and len({*runs[0], *runs[2]}) == 16


def test_a_checkpoint_resumes_the_draws():
    dataset, resumed, file = Places(0), Places(0), io.BytesIO()
    before = [dataset[0], *epochs(dataset, 1, multiprocessing_context="fork")]
    torch.save(dataset.crop.state_dict(), file)
    resumed.crop.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    after = [[it[0], *epochs(it, 1, multiprocessing_context="fork")] for it in (dataset, resumed)]
    assert after[0] == after[1] and not {*before} & {*after[0]}


def test_spawned_workers_draw_anew_each_epoch(tmp_path):
    fits.writeto(tmp_path / "ramp.fits", np.arange(10**5, dtype=np.int32))
    dataset = sl.FitsDataset(tmp_path, transform=T.RandomCrop(1, seed=0))
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="spawn")
    assert len({batch["image"].item() for _ in range(2) for batch in loader}) == 2


def test_function_transforms_of_torch_see_through():
    data = images().nan_to_num()
    slope = torch.func.grad(lambda x: T.erase(x, [0, 0], [2, 2]).sum())(data)
    same(slope, T.erase(torch.ones_like(data), [0, 0], [2, 2]))
    same(torch.vmap(T.stretch)(data), T.stretch(data))


def test_repr_shows_what_was_set():
    assert repr(T.RandomFlip("image", p=1, seed=3)) == "RandomFlip(keys=['image'], p=1, seed=3)"
