"""Each transform on a batch in memory, beside the libraries that have one like it."""

import functools
import itertools

import numpy as np
import torch

import torch_sciload as sl
from torch_sciload import transforms as T

from .harness import Race, row

STAMPS, PHOTOS = (256, 4, 64, 64), (64, 3, 224, 224)


def declare(name, make, *args, **options):
    row("transforms", name, loading=False, **options)(lambda _: make(*args))


def label(shape):
    return "x".join(map(str, shape))


def sky(shape, device="cpu", blanks=0, dtype=torch.float32):
    torch.manual_seed(0)
    data = torch.randn(shape) * 12 + 100
    return data.masked_fill(torch.rand(shape) < blanks, torch.nan).to(device, dtype)


def race(data, ours, peers, tolerance=None, limit=None, least=1):
    """A race of functions of ``data``, repeated so that a round is long enough to time."""
    repeats = 20 if data.is_cuda else max(least, min(200, 2**23 // data.numel()))

    def contender(function):
        return lambda: (function(data) for _ in range(repeats))

    peers = {name: contender(function) for name, function in peers.items()}
    return Race(contender(ours), peers, limit and contender(limit), repeats * len(data), tolerance)


def bare_copy(data):
    return torch.empty_like(data).copy_


def singly(function):
    """torchvision draws once a call, so a draw for each sample takes a call for each."""
    return lambda data: torch.stack([function(sample) for sample in data])


def dali(data, operator, layout="CHW", **arguments):
    """One DALI operator on one thread. It reads ``data`` uncopied and keeps its own output."""
    from nvidia.dali import Pipeline, fn

    def source(tensor, **options):
        return fn.external_source(itertools.repeat(tensor.numpy()), no_copy=True, **options)

    synchronous = {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1}

    @functools.cache
    def pipeline():
        with Pipeline(len(data), 1, device_id=None, **synchronous) as made:
            fed = {name: source(value) for name, value in arguments.items()}
            made.set_outputs(operator(fn, source(data, layout=layout), **fed))
        return made

    return lambda _: pipeline().run()[0].as_tensor()


def regions(shape, count):
    """Boxes with sides from an eighth to a half of the sample's."""
    rng, side = np.random.default_rng(0), shape[-1]
    extent = rng.integers(side // 8, side // 2 + 1, (shape[0], count, 2))
    return (torch.from_numpy(a).float() for a in (rng.integers(0, side - extent + 1), extent))


def erase_beside_dali(shape, count, inplace):
    """Ten calls a round: the first meets a cache that the other contender has emptied."""
    data, (anchor, extent) = sky(shape), regions(shape, count)

    def operator(fn, images, **boxes):
        return fn.erase(images, axis_names="HW", **boxes)

    peers = {"DALI": dali(data.clone(), operator, anchor=anchor, shape=extent)}
    limit = None if inplace else bare_copy(data)
    return race(
        data, lambda x: T.erase(x, anchor, extent, inplace=inplace), peers, 0, limit, least=10
    )


def erase_channels_last():
    data, fill = sky(PHOTOS, dtype=torch.uint8).movedim(1, 3).contiguous(), [118, 185, 0]
    anchor, extent = regions(PHOTOS, 1)

    def operator(fn, images, **boxes):
        return fn.erase(images, axis_names="HW", fill_value=fill, **boxes)

    peers = {"DALI": dali(data, operator, "HWC", anchor=anchor, shape=extent)}
    return race(
        data,
        lambda x: T.erase(x, anchor, extent, layout="HWC", fill_value=fill),
        peers,
        0,
        least=10,
    )


def erase_beside_clone(shape, count):
    anchor, extent = regions(shape, count)
    return race(sky(shape, "cuda"), lambda x: T.erase(x, anchor, extent), {"clone": torch.clone})


def augmentation(name, shape, device="cpu", dtype=torch.float32):
    import kornia.augmentation as K
    from torchvision.transforms import v2

    data, side = sky(shape, device, dtype=dtype), shape[-1] * 3 // 4
    size, turn = (side, side), {"translate": (0.1, 0.1), "scale": (0.8, 1.2)}
    smooth = {"interpolation": v2.InterpolationMode.BILINEAR}

    def dali_flip(fn, x):
        return fn.flip(x, horizontal=fn.random.coin_flip(), vertical=fn.random.coin_flip())

    def dali_crop(fn, x):
        y0, x0 = (fn.random.uniform(range=(0, 1)) for _ in "yx")
        return fn.crop(x, crop=size, crop_pos_x=x0, crop_pos_y=y0)

    def dali_rotate(fn, x):
        return fn.rotate(
            x, angle=fn.random.uniform(range=(-180, 180)), keep_size=True, fill_value=0
        )

    def dali_affine(fn, x):
        center = [(shape[-1] - 1) / 2] * 2
        m = fn.transforms.rotation(angle=fn.random.uniform(range=(-30, 30)), center=center)
        m = fn.transforms.scale(
            m, scale=fn.random.uniform(range=(0.8, 1.2), shape=2), center=center
        )
        m = fn.transforms.translation(m, offset=fn.random.uniform(range=(-6, 6), shape=2))
        return fn.warp_affine(x, matrix=m, fill_value=0)

    ours, kornia, vision, *operator = {
        "RandomErase": lambda: (T.RandomErase(p=1), K.RandomErasing(p=1), v2.RandomErasing(p=1)),
        "RandomFlip": lambda: (
            T.RandomFlip(),
            torch.nn.Sequential(K.RandomHorizontalFlip(), K.RandomVerticalFlip()),
            v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()]),
            dali_flip,
        ),
        "RandomRot90": lambda: (
            T.RandomRot90(),
            K.RandomRotation90((0, 3), p=1),
            lambda x: x.rot90(np.random.randint(4), (1, 2)),
        ),
        "RandomCrop": lambda: (
            T.RandomCrop(side), K.RandomCrop(size), v2.RandomCrop(side), dali_crop
        ),
        "RandomRotation": lambda: (
            T.RandomRotation(),
            K.RandomRotation(180, p=1),
            v2.RandomRotation(180, **smooth),
            dali_rotate,
            "HWC",  # the only layout that DALI warps
        ),
        "RandomAffine": lambda: (
            T.RandomAffine(30, **turn),
            K.RandomAffine(30, p=1, **turn),
            v2.RandomAffine(30, **turn, **smooth),
            dali_affine,
            "HWC",
        ),
        "RandomResizedCrop": lambda: (
            T.RandomResizedCrop(side),
            K.RandomResizedCrop(size),
            v2.RandomResizedCrop(side),
            lambda fn, x: fn.random_resized_crop(x, size=size),
        ),
    }[name]()  # fmt: skip
    peers = {"torchvision": singly(vision)} | (
        {"kornia": kornia} if dtype.is_floating_point else {}
    )
    if operator and data.is_cpu:
        peers["DALI"] = dali(data.movedim(1, 3).contiguous() if operator[1:] else data, *operator)
    return race(data, ours, peers, limit=bare_copy(data))


def resize(shape, side, dtype=torch.float32):
    from torchvision.transforms import v2

    data = sky(shape, dtype=dtype)
    peers = {
        "torchvision": v2.Resize((side, side)),
        "DALI": dali(data, lambda fn, x: fn.resize(x, size=(side, side))),
    }
    return race(
        data, T.Resize(side, mode="bilinear"), peers
    )  # DALI weighs the edge pixels differently


def normalize_by_constants(shape):
    from torchvision.transforms import v2

    data, mean, std = sky(shape), [100.0] * shape[1], [12.0] * shape[1]

    def operator(fn, x):
        return fn.normalize(x, mean=100.0, stddev=12.0)

    peers = {"torchvision": v2.Normalize(mean, std), "DALI": dali(data, operator)}
    return race(data, T.Normalize(mean, std), peers, 1e-5, bare_copy(data))


def normalize_each_sample(method, shape=STAMPS):
    """On data without NaN, which lets the peers use their quickest functions."""
    data, over = sky(shape), {"axis": tuple(range(1, len(shape))), "keepdims": True}

    def by_numpy(x):
        x = x.numpy()
        if method == "mean_std":
            return (x - x.mean(**over)) / x.std(**over)
        if method == "percentile":
            low, high = np.percentile(x, np.float32([1, 99]), **over)
            return (x - low) / (high - low)
        x = x - np.median(x, **over)
        return x / (1.4826022 * np.median(abs(x), **over))

    peers = {"NumPy": by_numpy}
    if method == "mean_std":
        peers["torch"] = lambda x: torch.layer_norm(x, x.shape[1:], eps=0)
        peers["DALI"] = dali(data, lambda fn, x: fn.normalize(x), "CHW"[1 - data.ndim :])
    return race(data, T.Normalize(method=method), peers, 1e-3, bare_copy(data))


def stretch(kind, dtype=torch.float32):
    from astropy import visualization

    data, curve = (
        sky(STAMPS, dtype=dtype).abs() / 200,
        getattr(visualization, f"{kind.title()}Stretch")(),
    )
    by_torch = {
        "asinh": lambda x: (x * 10).asinh_().div_(np.arcsinh(10)),
        "log": lambda x: (x * 1000).log1p_().div_(np.log1p(1000)),
        "sqrt": torch.sqrt,
    }
    peers = {"astropy": lambda x: curve(x.numpy(), clip=False), "torch": by_torch[kind]}
    return race(data, T.Stretch(kind), peers, 1e-5, bare_copy(data))


def fill_nan():
    def by_numpy(x):
        blank = np.isnan(x.numpy())
        return np.where(blank, 0, x.numpy()), blank

    data = sky(STAMPS, blanks=0.01)
    peers = {"NumPy": by_numpy, "torch": lambda x: (x.nan_to_num(0), x.isnan())}
    return race(data, T.FillNaN(mask_key="blank"), peers, 0, bare_copy(data))


def beside_vision(name, kind):
    """A module beside torchvision's, on an input that kornia and DALI do not take."""
    from torchvision.transforms import v2

    flip = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip()])
    mean, layout = [100.0] * 3, "CDHW" if kind == "volumes" else None
    ours, peer = {
        "RandomErase": (T.RandomErase(p=1, layout=layout), v2.RandomErasing(p=1)),
        "RandomFlip": (T.RandomFlip(layout=layout), flip),
        "RandomCrop": (T.RandomCrop(96), v2.RandomCrop(96)),
        "RandomResizedCrop": (T.RandomResizedCrop(96), v2.RandomResizedCrop(96)),
        "Normalize": (T.Normalize(mean, mean), v2.Normalize(mean, mean)),
    }[name]
    if kind == "volumes":
        return race(sky((4, 1, 96, 96, 96)), ours, {"torchvision": singly(peer)})
    if kind == "strided":
        return race(
            sky((64, 3, 160, 160))[..., 16:-16, 16:-16], ours, {"torchvision": singly(peer)}
        )
    if kind == "ragged":
        sides = np.random.default_rng(0).integers(100, 300, (64, 2)).tolist()
        items = sl.RaggedBatch(torch.rand(3, *side) for side in sides)
        join = torch.stack if "Crop" in name else list
        mine, theirs = lambda: [ours(items)], lambda: [join([peer(item) for item in items])]
    else:  # what a dataset's transform= does
        items = [{"image": sky((3, 128, 128)), "label": torch.tensor(1)}] * 64
        mine, theirs = lambda: map(ours.per_sample, items), lambda: map(peer, items)
    return Race(mine, {"torchvision": theirs}, samples=64, tolerance=None)


def center_crop():
    from torchvision.transforms import v2

    data, view = sky(STAMPS), v2.CenterCrop(48)
    peers = {
        "torchvision": lambda x: view(x).contiguous(),
        "DALI": dali(data, lambda fn, x: fn.crop(x, crop=(48, 48))),
    }
    return race(data, T.CenterCrop(48), peers, 0)


MOVERS = "Flip", "Rot90", "Crop", "Rotation", "Affine", "ResizedCrop"
for shape in STAMPS, PHOTOS:
    size = label(shape)
    for count, target in (1, 5), (8, 2):
        work = f"{size}, {count} region{'s' * (count > 1)}"
        declare(f"erase in place, {work}", erase_beside_dali, shape, count, True, target=target)
        declare(f"erase a copy, {work}", erase_beside_dali, shape, count, False)
        declare(f"CUDA erase, {work}", erase_beside_clone, shape, count, target=0.67, cuda=True)
    declare(f"RandomErase, {size}", augmentation, "RandomErase", shape, target=2)
    declare(
        f"CUDA RandomErase, {size}", augmentation, "RandomErase", shape, "cuda", target=2, cuda=True
    )
for name in (f"Random{name}" for name in MOVERS):
    declare(f"{name}, {label(STAMPS)}", augmentation, name, STAMPS)
    declare(f"CUDA {name}, {label(STAMPS)}", augmentation, name, STAMPS, "cuda", cuda=True)
for name in "RandomErase", "RandomFlip", "RandomRotation":
    declare(f"{name}, one 3x64x64 sample", augmentation, name, (1, 3, 64, 64))
declare(f"Resize, {label(PHOTOS)} to 96", resize, PHOTOS, 96)
declare(f"Resize, {label(STAMPS)} to 128", resize, STAMPS, 128)
declare(f"Normalize by constants, {label(STAMPS)}", normalize_by_constants, STAMPS)
for method in "mean_std", "median_mad", "percentile":
    declare(f"Normalize by {method}, {label(STAMPS)}", normalize_each_sample, method)
for kind in "asinh", "log", "sqrt":
    declare(f"Stretch {kind}, {label(STAMPS)}", stretch, kind)
declare(f"FillNaN with a mask, {label(STAMPS)}", fill_nan)

# Inputs other than a dense batch of float32.
for name in "RandomErase", "RandomCrop", "RandomResizedCrop", "Normalize":
    declare(f"{name}, 64 ragged photographs", beside_vision, name, "ragged")
    declare(f"{name}, a dict of one 3x128x128 sample", beside_vision, name, "sample")
declare("RandomFlip, 4x1x96x96x96 volumes", beside_vision, "RandomFlip", "volumes")
declare("RandomFlip, 64x3x128x128, not contiguous", beside_vision, "RandomFlip", "strided")
declare("RandomRotation, 256x1x16x16", augmentation, "RandomRotation", (256, 1, 16, 16))
declare(
    f"RandomFlip, {label(STAMPS)} uint8", augmentation, "RandomFlip", STAMPS, "cpu", torch.uint8
)
declare(
    f"RandomCrop, {label(STAMPS)} float16", augmentation, "RandomCrop", STAMPS, "cpu", torch.half
)
declare(f"CenterCrop, {label(STAMPS)}", center_crop)
declare(f"Resize, {label(PHOTOS)} uint8 to 96", resize, PHOTOS, 96, torch.uint8)
declare(
    "Normalize by mean_std, 256 spectra of 4,000", normalize_each_sample, "mean_std", (256, 4000)
)
declare(
    "Normalize by mean_std, one 3x64x64 sample", normalize_each_sample, "mean_std", (1, 3, 64, 64)
)
declare(f"Stretch asinh, {label(STAMPS)} float64", stretch, "asinh", torch.float64)
declare("erase a copy, 64x224x224x3 uint8, a fill for each channel", erase_channels_last)
