"""Decoding each image format, and loading folders of images, beside the usual libraries."""

import functools
import io
import itertools

import imagecodecs
import numpy as np
import tifffile
import torch
from PIL import Image

import torch_sciload as sl
from torch_sciload import transforms as T

from .harness import Race, epoch, once, row


def scene(seed, height, width, channels=3, bits=8):
    """Detail at every scale and a little noise, which compress about as a photograph does."""
    generator = torch.Generator().manual_seed(seed)
    total = torch.randn(channels, height, width, generator=generator) * 0.006 + 0.5
    for size, weight in (3, 0.02), (10, 0.05), (40, 0.15):
        coarse = (1, channels, height // size + 2, width // size + 2)
        noise = torch.randn(coarse, generator=generator)
        noise = weight * (0.8 * noise[:, :1] + 0.2 * noise)
        total += torch.nn.functional.interpolate(noise, (height, width), mode="bicubic")[0]
    pixels = (total.clamp(0, 1) * (2**bits - 1)).permute(1, 2, 0).squeeze(2).numpy()
    return np.ascontiguousarray(pixels, np.min_scalar_type(2**bits - 1))


def pillow_file(kind, **options):
    def encode(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    return encode


def tiff_file(**options):
    def encode(pixels):
        tifffile.imwrite(file := io.BytesIO(), pixels, **options)
        return file.getvalue()

    return encode


# Each form's suffix, writer, and bare codec.
FORMS = {
    "JPEG": ("jpg", pillow_file("JPEG", quality=90), imagecodecs.jpeg8_decode),
    "PNG": ("png", pillow_file("PNG"), None),
    "TIFF": ("tif", tiff_file(), None),
    "LZW TIFF": ("tif", pillow_file("TIFF", compression="tiff_lzw"), None),
    "deflate TIFF": ("tif", tiff_file(compression="zlib", predictor=True), None),
    "tiled TIFF": ("tif", tiff_file(compression="zlib", predictor=True, tile=(256, 256)), None),
    "JPEG in TIFF": ("tif", pillow_file("TIFF", compression="jpeg"), None),
    "JPEG 2000": ("jp2", pillow_file("JPEG2000"), imagecodecs.jpeg2k_decode),
    "BMP": ("bmp", pillow_file("BMP"), None),
    "PNM": ("pnm", pillow_file("PPM"), None),
    "WebP": ("webp", pillow_file("WEBP", quality=90), imagecodecs.webp_decode),
}


def pictures(folder, forms, count, *shape):
    """``count`` files in two class folders, of which up to 16 differ."""

    def write(folder):
        @functools.cache
        def contents(seed):
            return FORMS[forms[seed % len(forms)]][1](scene(seed, *shape))

        for k in range(count):
            (group := folder / "ab"[k % 4 // 2]).mkdir(exist_ok=True)
            (group / f"{k:05}.{FORMS[forms[k % len(forms)]][0]}").write_bytes(contents(k % 16))

    return sorted(once(folder, write).glob("?/*"))


def planes(pixels):
    """Channels first, as a view: no peer is charged for reordering."""
    pixels = torch.from_numpy(pixels)
    return pixels[None] if pixels.ndim == 2 else pixels.permute(2, 0, 1)


def decoders(form, gray, threads=1):
    """Each library's way from a file's bytes to a tensor."""
    import cv2
    import torchvision

    cv2.setNumThreads(threads)
    mode = cv2.IMREAD_UNCHANGED if gray else cv2.IMREAD_COLOR_RGB
    peers = {
        "Pillow": lambda data: planes(np.asarray(Image.open(io.BytesIO(data)))),
        "OpenCV": lambda data: planes(cv2.imdecode(np.frombuffer(data, np.uint8), mode)),
    }
    if "TIFF" in form:
        read = functools.partial(tifffile.imread, maxworkers=threads)
        peers["tifffile"] = lambda data: planes(read(io.BytesIO(data)))
    if form in ("JPEG", "PNG", "WebP"):
        decode = torchvision.io.decode_image
        peers["torchvision"] = lambda data: decode(torch.frombuffer(data, dtype=torch.uint8))
    return peers


def dali(source, batches, size, shape, threads=1):
    """DALI's CPU decoder. It keeps its own channels-last output."""
    from nvidia.dali import Pipeline, fn, types

    synchronous = {"exec_async": False, "exec_pipelined": False, "prefetch_queue_depth": 1}
    color = types.GRAY if shape[2] == 1 else types.RGB
    dtype = types.UINT16 if shape[3] > 8 else types.UINT8

    @functools.cache
    def pipeline():
        with Pipeline(size, threads, device_id=None, **synchronous) as made:
            made.set_outputs(fn.decoders.image(source(fn), output_type=color, dtype=dtype))
        return made

    return lambda: (pipeline().run()[0] for _ in range(batches))


def label(form, height, width, channels, bits):
    return f"{height}x{width} {'16-bit ' * (bits > 8)}{'gray ' * (channels == 1)}{form}"


def decoding(form, count, *shape):
    """Files in memory to tensors, on one thread."""

    @row("images", f"decode {label(form, *shape)}", loading=False)
    def make(folder):
        files = [path.read_bytes() for path in pictures(folder, [form], count, *shape)]
        arrays = [np.frombuffer(data, np.uint8) for data in files]
        color, codec = "gray" if shape[2] == 1 else "rgb", FORMS[form][2]
        peers = {
            name: lambda decode=decode: [list(map(decode, files))]
            for name, decode in decoders(form, color == "gray").items()
        }
        feed = itertools.repeat(arrays)
        run = dali(lambda fn: fn.external_source(feed, no_copy=True), 1, count, shape)
        peers["DALI"] = lambda: ([planes(np.asarray(image)) for image in out] for out in run())
        return Race(
            lambda: [sl.decode_images(files, color=color, threads=1)],
            peers,
            codec and (lambda: map(codec, files)),
            count,
        )


class Files(torch.utils.data.Dataset):
    def __init__(self, paths, decode):
        self.paths, self.decode = paths, decode

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with open(self.paths[index], "rb", buffering=0) as file:
            return self.decode(file.read())


def loading(form, count, size, *shape, wall=False):
    """Files on disk to batches, through a stock DataLoader."""
    cores = ", all cores" * wall

    @row("images", f"load {label(form, *shape)}, batches of {size}{cores}", wall=wall)
    def make(folder):
        paths, threads = pictures(folder, [form], count, *shape), torch.get_num_threads()
        color = "gray" if shape[2] == 1 else "rgb"
        peers = {
            name: epoch(Files(paths, decode), size)
            for name, decode in decoders(form, color == "gray", threads).items()
        }
        order = [str(paths[k]) for chosen in epoch(range(count), size)() for k in chosen]
        run = dali(lambda fn: fn.readers.file(files=order)[0], count // size, size, shape, threads)
        peers["DALI"] = lambda: (np.asarray(o.as_tensor()).transpose(0, 3, 1, 2) for o in run())
        ours = sl.ImageDataset(paths, color=color, threads=threads)
        codec = FORMS[form][2] or (len if form == "TIFF" else None)
        # A Python loop is no limit for tiny files, nor one thread for all the cores.
        limit = (
            (lambda: iter(Files(paths, codec))) if codec and shape[0] > 99 and not wall else None
        )
        return Race(epoch(ours, size), peers, limit, count)


PHOTO, TINY, FRAME = (375, 500, 3, 8), (32, 32, 3, 8), (512, 512, 1, 16)
for form in "JPEG", "PNG", "TIFF", "LZW TIFF", "deflate TIFF", "JPEG 2000", "BMP", "PNM", "WebP":
    decoding(form, 4 if form == "JPEG 2000" else 32, *PHOTO)
decoding("PNG", 32, *FRAME)
decoding("JPEG in TIFF", 32, *PHOTO)
loading("JPEG", 2048, 256, *TINY)
loading("PNG", 2048, 256, *TINY)
loading("PNG", 2048, 256, 28, 28, 1, 8)
loading("TIFF", 1024, 256, 64, 64, 1, 16)
loading("JPEG", 64, 1, *PHOTO)
loading("PNG", 512, 1, *TINY)
loading("TIFF", 128, 1, *FRAME)
for form in "TIFF", "LZW TIFF", "deflate TIFF":
    loading(form, 64, 32, *FRAME)
loading("JPEG", 2, 1, 3000, 4000, 3, 8)
loading("TIFF", 2, 1, 4096, 4096, 1, 16, wall=True)
loading("tiled TIFF", 1, 1, 4096, 4096, 1, 16, wall=True)


def ragged(form, folder):
    suffix, encode, _ = FORMS[form]

    def write(folder):
        for k, size in enumerate(np.random.default_rng(0).integers(30, 91, (1024, 2)).tolist()):
            (folder / f"{k:04}.{suffix}").write_bytes(encode(scene(k, *size)))

    paths = sorted(once(folder, write).glob(f"*.{suffix}"))
    peers = {
        name: epoch(Files(paths, decode), 256, collate_fn=list)
        for name, decode in decoders(form, gray=False).items()
    }
    ours = epoch(sl.ImageDataset(paths, threads=1), 256, collate_fn=sl.Collate(ragged=["image"]))
    return Race(ours, peers, samples=len(paths))


for form in "JPEG", "TIFF", "BMP":
    name = f"load {form}s of 30 to 90 pixels a side, ragged batches of 256"
    row("images", name)(functools.partial(ragged, form))


@row("images", "load 375x500 palette PNG masks as indices, batches of 16")
def masks(folder):
    def write(folder):
        for k in range(32):
            mask = Image.fromarray(scene(k, 47, 63, 1) // 40).resize((500, 375), Image.NEAREST)
            mask.putpalette(bytes(range(256)) * 3)
            mask.save(folder / f"{k:02}.png")

    paths = sorted(once(folder, write).glob("*.png"))
    pillow = epoch(Files(paths, decoders("PNG", gray=True)["Pillow"]), 16)
    return Race(epoch(sl.ImageDataset(paths, color="index", threads=1), 16), {"Pillow": pillow})


@row("images", "load a 16-bit TIFF stack, 200x256x256")
def stack(folder):
    import cv2

    volume = np.stack([scene(k, 256, 256, 1, 16) for k in range(8)] * 25)
    path = once(folder, lambda folder: tifffile.imwrite(folder / "a.tif", volume)) / "a.tif"
    ours = sl.ImageDataset(path, color="gray", pages="all", threads=1)
    peers = {
        "tifffile": lambda: [tifffile.imread(path, maxworkers=1)],
        "OpenCV": lambda: [np.stack(cv2.imreadmulti(path, flags=cv2.IMREAD_UNCHANGED)[1])],
    }
    return Race(lambda: [ours[0]["image"][0]], peers, lambda: [np.fromfile(path, "u1")], 1)


def image_folder(workers, folder):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import ToTensor

    folder = folder.parent / "classes"
    pictures(folder, ["JPEG", "PNG"], 512, 224, 224)
    ours = sl.ImageDataset(folder, labels="folders", dtype=torch.float32)
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    theirs = ImageFolder(folder, ToTensor())
    return Race(epoch(ours, 64), {"ImageFolder": epoch(theirs, 64, **options)}, samples=512)


for workers, target in (0, 2), (2, 1):
    name = f"224x224 JPEGs and PNGs to float, against {workers} workers"
    row("images", name, target=target, wall=True)(functools.partial(image_folder, workers))


@row("images", "convert_color, 64x3x224x224 uint8 to float gray", loading=False)
def gray(_):
    import kornia
    from torchvision.transforms.v2 import functional as v2

    batch = torch.stack([planes(scene(k, 224, 224)) for k in range(64)]).contiguous()
    peers = {
        "kornia": lambda: [kornia.color.rgb_to_grayscale(batch / 255)],
        "torchvision": lambda: [v2.rgb_to_grayscale(v2.to_dtype(batch, scale=True))],
    }
    return Race(
        lambda: [T.convert_color(batch, "rgb", "gray", dtype="float32")], peers, tolerance=1e-3
    )
