import io
import itertools
import os
import pickle
import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from image_files import chunk, lossless, noise, pillow, planes, png, pnm, run_length_bmp, tiff
from PIL import Image, ImageOps
from torch.utils.data import DataLoader

import torch_sciload as sl
from torch_sciload.transforms import convert_color

RGB = noise((19, 21, 3))


def decode(data, **options):
    return sl.decode_images([data], **options)[0].numpy()


def same(found, expected, note=""):
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), note, strict=True)


def save(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_bytes(data)
    return [folder / name for name in files]


@pytest.mark.parametrize("stored", [np.uint8, np.uint16])
@pytest.mark.parametrize("source", ["gray", "rgb"])
def test_every_lossless_format_gives_the_same_tensor(device, source, stored):
    pixels = noise((19, 21, 3)[: 2 + (source == "rgb")], stored)
    files, batch = lossless(pixels), torch.from_numpy(planes(pixels))[None]
    for color in "rgb", "bgr", "gray", "ycbcr":
        for dtype in None, torch.uint8, torch.uint16, torch.float32, torch.bfloat16:
            expected = convert_color(batch, source, color, dtype=dtype)[0].float()
            found = sl.decode_images(files.values(), color=color, dtype=dtype, device=device)
            assert (found.dtype, found.device.type) == (dtype or batch.dtype, device.type)
            for name, image in zip(files, found, strict=True):
                same(image.float().cpu(), expected, f"{name} {color} {dtype}")


def test_conversion_is_left_to_the_device():
    files = [pillow(RGB, "PNG")] * 6 + [pillow(RGB[:5, :, 0], "PNG"), pillow(RGB, "JPEG", "CMYK")]
    found = sl.decode_images(files, color="ycbcr", dtype="float16", device="meta")
    assert (found.device.type, found.dtype) == ("meta", torch.float16)
    assert found.shapes == [(3, 19, 21)] * 6 + [(3, 5, 21), (3, 19, 21)]


def test_alpha_is_dropped_and_palettes_are_expanded():
    rgba = noise((9, 8, 4))
    for kind, mode in itertools.product(["PNG", "TIFF"], ["RGBA", "LA", "P", "1"]):
        image = Image.fromarray(rgba[..., :3] if mode in "P1" else rgba).convert(mode)
        data = pillow(rgba[..., :3] if mode in "P1" else rgba, kind, mode)
        same(decode(data), planes(np.asarray(image.convert("RGB"))), f"{kind} {mode}")
    same(decode(pillow(rgba, "PNG"), color="any"), planes(rgba))
    cmyk = Image.fromarray(RGB).convert("CMYK")
    same(decode(pillow(RGB, "TIFF", "CMYK")), planes(np.asarray(cmyk.convert("RGB"))))


def test_a_dtype_rescales_by_the_true_bit_depth():
    pixels = np.array([[0, 1, 2048, 4095]] * 8, np.uint16)
    for data in pnm(pixels, 4095), imagecodecs.jpeg2k_encode(pixels, bitspersample=12):
        same(decode(data, color="any")[0], pixels)
        same(decode(data, color="gray", dtype="float32")[0], pixels / np.float32(4095))
        assert decode(data, color="gray", dtype="uint8")[0, 0].tolist() == [0, 0, 128, 255]
        same(decode(data, color="any", dtype="int64", rescale=False)[0], pixels.astype(np.int64))


def test_signed_and_float_samples_keep_their_values():
    for stored in np.int16, np.float32:
        pixels = noise((5, 6), stored)
        same(decode(tiff(pixels), color="gray", dtype="float64")[0], pixels.astype(np.float64))
        with pytest.raises(sl.DataError, match="Image 0.*uint8 cannot hold"):
            decode(tiff(pixels), dtype="uint8")


def test_two_depths_in_one_batch_name_the_remedy(tmp_path):
    files = {"a.png": pillow(RGB, "PNG"), "b.tif": tiff(RGB.astype(np.uint16) * 257)}
    with pytest.raises(sl.SciloadError, match="dtype="):
        sl.decode_images(files.values())
    with pytest.raises(sl.SciloadError, match="(?s)b.tif.*dtype="):
        next(iter(DataLoader(sl.ImageDataset(save(tmp_path, files)), 2)))
    same(*sl.decode_images(files.values(), dtype="float32"))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_unless_turned_off(orientation):
    image = Image.fromarray(RGB)
    (exif := image.getexif())[274] = orientation
    text = b"\nexif\n 9\n" + exif.tobytes().hex().encode()
    note = chunk(b"zTXt", b"Raw profile type exif\0\0" + zlib.compress(text))
    files = [
        pillow(RGB, "PNG", exif=exif),
        png(np.insert(RGB.reshape(19, -1), 0, 0, 1), 21, kind=2, extra=note),
        pillow(RGB, "WEBP", exif=exif, lossless=True),
        tiff(RGB, extratags=[(274, "H", 1, orientation)]),
    ]
    expected = planes(np.asarray(ImageOps.exif_transpose(image)))
    for data in files:
        for image in sl.decode_images([data] * 6):
            same(image, expected)
        same(decode(data, orient=False), planes(RGB))
    photo = pillow(RGB, "JPEG", exif=exif)
    flat = Image.fromarray(decode(photo, orient=False).transpose(1, 2, 0))
    flat.getexif()[274] = orientation
    same(decode(photo), planes(np.asarray(ImageOps.exif_transpose(flat))))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("kind", [0, 2, 4, 6])
def test_png_filters_are_undone_as_libpng_undoes_them(bits, kind):
    for seed, width in enumerate([1, 2, 3, 5, 17, 64] * 3):
        rows = noise((12, 1 + width * {0: 1, 2: 3, 4: 2, 6: 4}[kind] * bits // 8), seed=seed)
        rows[:, 0] = np.random.default_rng(seed).integers(0, 5, 12)
        data = png(rows, width, bits, kind)
        same(decode(data, color="any"), planes(imagecodecs.png_decode(data)))


def test_only_the_first_frame_of_an_animation_is_read_and_only_when_asked():
    more = {"save_all": True, "append_images": [Image.fromarray(255 - RGB)], "lossless": True}
    for data in pillow(RGB, "PNG", **more), pillow(RGB, "WEBP", **more), pnm(RGB) * 2:
        with pytest.raises(sl.DataError, match="2 frames"):
            decode(data)
        same(decode(data, pages=0), planes(RGB))


@pytest.mark.parametrize(
    "options", [{}, {"color": "bgr", "dtype": "float32"}, {"color": "any", "threads": 2}]
)
@pytest.mark.parametrize("shape", [(19, 21), (19, 21, 3), (150, 161, 3)])
def test_files_are_read_together_as_they_are_alone(tmp_path, shape, options):
    pictures = [noise(shape, seed=seed) for seed in range(6)]
    pictures.append(noise((shape[1], shape[0], *shape[2:])))  # as many bytes, in another shape
    *sets, odd = (lossless(pixels) | {"a.jpg": pillow(pixels, "JPEG")} for pixels in pictures)
    for name in odd:
        files = [files[name] for files in sets] + [odd[name], sets[0]["a.png"]]
        expected = [decode(data, **options) for data in files]
        paths = save(tmp_path, {f"{k}{name}": data for k, data in enumerate(files)})
        dataset = sl.ImageDataset(paths, **options)
        found = [sample["image"] for sample in dataset.__getitems__(range(8))]
        for images in found, sl.decode_images(files, **options):
            for image, pixels in zip(images, expected, strict=True):
                same(image, pixels, name)


@pytest.mark.parametrize("workers", [0, 2])
def test_class_folders_give_labels(tmp_path, workers):
    names = ["dog/1.PNG", "cat/deep/2.bmp", "cat/3.jpg", "cat/.hidden.png", "cat/notes.txt"]
    save(tmp_path, {name: pillow(RGB, "PNG") for name in names})  # the content decides
    dataset = pickle.loads(pickle.dumps(sl.ImageDataset(tmp_path, labels="folders")))
    (batch,) = DataLoader(dataset, 3, num_workers=workers)
    assert (dataset.classes, batch["label"].tolist()) == (["cat", "dog"], [0, 0, 1])
    same(batch["image"], np.stack([planes(RGB)] * 3))
    with pytest.raises(sl.UsageError, match="no class folder"):
        sl.ImageDataset(tmp_path / "cat", labels="folders")


def test_bytes_can_be_decoded_after_batching(tmp_path):
    dataset = sl.ImageDataset(save(tmp_path, lossless(RGB)), decode=False)
    (batch,) = DataLoader(dataset, 99, collate_fn=sl.Collate(ragged=["image"]))
    same(sl.decode_images(batch["image"]).stack(), np.stack([planes(RGB)] * len(dataset)))


def test_remote_files_match_local_ones(tmp_path):
    from servers import serving

    large = noise((3, 1200, 1200), np.uint16)
    files = lossless(RGB) | {"large.tif": tiff(large, photometric="minisblack", compression="lzw")}
    save(tmp_path, files)
    with serving(tmp_path) as server:
        urls = [f"{server.url}/{name}" for name in files]
        dataset = sl.ImageDataset(urls[:-1])
        for _ in range(2):
            (batch,) = DataLoader(dataset, 99)
            same(batch["image"], np.stack([planes(RGB)] * len(dataset)))
        same(sl.ImageDataset(urls[-1], color="any", pages=2)[0]["image"][0], large[2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"color": "hsv"}, "Choose from"),
        ({"pages": "first"}, "pages is"),
        ({"max_pixels": None}, "max_pixels is"),
        ({"pages": []}, "pages is"),
        ({"channels": 1.5}, "channels is"),
        ({"dtype": "int64"}, "rescale=False"),
        ({"dtype": "int32"}, "rescale=False"),
        ({"encoded": ["a.png"]}, "use ImageDataset"),
        ({"encoded": []}, "empty"),
        ({"encoded": [b""]}, "it is empty"),
        ({"encoded": [b"GIF89a"]}, "not an image"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(sl.SciloadError, match=message):
        sl.decode_images(**{"encoded": [pillow(RGB, "PNG")], **arguments})


@pytest.mark.parametrize("sampling", ["444", "422", "420", "440", "411"])
def test_jpeg_colours_are_libjpegs_at_every_size(sampling):
    sizes = [*itertools.product([1, 2, 7, 15, 16, 17, 33, 50], [1, 4, 5, 6, 17, 63, 64, 65, 130])]
    pictures = [noise((*size, 3), seed=seed) for seed, size in enumerate([*sizes, (700, 901)])]
    files = [imagecodecs.jpeg8_encode(pixels, 95, subsampling=sampling) for pixels in pictures]
    files += [pillow(pixels, "JPEG", progressive=True) for pixels in pictures]
    files += [pillow(pixels, "JPEG", keep_rgb=True) for pixels in pictures]
    for image, data in zip(sl.decode_images(files), files, strict=True):
        same(image, planes(np.asarray(Image.open(io.BytesIO(data)))))


def indexed(indices, kind, colours=200, **options):
    image = Image.fromarray(indices)
    image.putpalette(noise((colours, 3)).tobytes())
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("colours", [2, 4, 13, 200])
def test_a_mask_gives_its_indices_and_is_never_rescaled(colours):
    indices = noise((19, 21)) % colours
    files = [indexed(indices, kind, colours) for kind in ("PNG", "TIFF", "BMP")]
    files.append(indexed(indices, "PNG", colours, transparency=1))
    for data in files:
        same(decode(data), planes(np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))))
    files += [pillow(indices, kind) for kind in ("PNG", "BMP")]
    files += [pnm(indices, colours), tiff(indices, photometric="miniswhite")]
    files += [tiff(indices > 0), pillow(indices > 0, "PNG")] * (colours == 2)
    for dtype in "uint8", "int32", "int64", "float32":
        for mask in sl.decode_images(files, color="index", dtype=dtype):
            same(mask, indices[None].astype(dtype))
    with pytest.raises(sl.DataError, match="no indices"):
        decode(pillow(RGB, "PNG"), color="index")


@pytest.mark.parametrize("workers", [0, 2])
def test_each_image_is_paired_with_its_own_mask(tmp_path, workers):
    ids = {name: noise((19, 21), np.uint16, k) for k, name in enumerate(["c1", "c10", "c2"])}
    save(tmp_path, {f"{name}.png": pillow(RGB, "PNG") for name in ids})
    save(tmp_path, {f"{name}_mask.tif": tiff(mask) for name, mask in ids.items()})
    dtype = {"image": torch.float32, "mask": torch.int32}
    options = {"masks": lambda path: path.replace(".png", "_mask.tif"), "dtype": dtype}
    dataset = pickle.loads(pickle.dumps(sl.ImageDataset(tmp_path / "*.png", **options)))
    (batch,) = DataLoader(dataset, 3, num_workers=workers)
    same(batch["mask"][:, 0], np.stack([*ids.values()]).astype(np.int32))
    same(batch["image"][2], planes(RGB) / np.float32(255))

    save(tmp_path, {"c1_mask.tif": tiff(ids["c1"].T)})
    with pytest.raises(sl.DataError, match=r"c1_mask.tif.*\(21, 19\).*c1.png"):
        dataset[0]
    (tmp_path / "c10_mask.tif").unlink()
    (batch,) = DataLoader(sl.ImageDataset(tmp_path / "*.png", on_error="skip", **options), 3)
    same(batch["mask"][:, 0], ids["c2"][None].astype(np.int32))
    for masks, message in ("masks", "Give a function"), (str, "its own mask"):
        with pytest.raises(sl.UsageError, match=message):
            sl.ImageDataset(tmp_path, masks=masks)


def test_a_mask_takes_any_dtype_that_holds_it(tmp_path):
    inside = noise((19, 21)) > 99
    files = {
        "a.png": pillow(RGB, "PNG"),
        "bits.png": pillow(inside, "PNG"),
        "ids.png": pillow(RGB[..., 0], "PNG"),
    }
    image, bits, ids = save(tmp_path, files)
    same(
        sl.ImageDataset(image, masks=lambda _: bits, dtype={"mask": torch.bool})[0]["mask"],
        inside[None],
    )
    with pytest.raises(sl.DataError, match=r"'mask' to torch.bool.*not within 0 to 1"):
        sl.ImageDataset(image, masks=lambda _: ids, dtype={"mask": torch.bool})[0]


def test_a_bad_file_among_ragged_ones_leaves_the_others_whole(tmp_path):
    pictures = [noise((9 + k % 3, 20, 3), seed=k) for k in range(9)]
    files = {f"{k}.bmp": pillow(pixels, "BMP") for k, pixels in enumerate(pictures)}
    save(tmp_path, files | {"1.bmp": files["1.bmp"][:-9]})
    samples = sl.ImageDataset(tmp_path, on_error="skip").__getitems__(range(9))
    for sample, pixels in zip(samples, pictures[:1] + pictures[2:], strict=True):
        same(sample["image"], planes(pixels))


def test_run_lengths_in_a_bmp_are_followed():
    move = [0, 0, 0, 2, 1, 1]  # end the line, then go right and up
    wide = run_length_bmp(8, 5, 3, [2, 7, 0, 3, 1, 2, 3, 0, *move, 2, 9, 0, 1])
    narrow = run_length_bmp(4, 5, 3, [2, 0x77, 0, 3, 0x12, 0x30, *move, 2, 0x99, 0, 1])
    for data in wide, narrow:
        assert decode(data, color="index")[0].tolist() == [
            [0, 9, 9, 0, 0],
            [0] * 5,
            [7, 7, 1, 2, 3],
        ]
        with pytest.raises(sl.DataError, match="truncated"):
            decode(data[:-2])


def test_files_of_every_length_are_read_and_closed(tmp_path):
    pictures = [noise((side, side, 3), seed=side) for side in (9, 200, 1000)] * 3
    files = {f"{k}.tif": tiff(pixels) for k, pixels in enumerate(pictures)}
    files |= {f"{k}.bmp": pillow(pixels, "BMP") for k, pixels in enumerate(pictures)}
    paths, handles = save(tmp_path, files), len(os.listdir("/dev/fd"))
    samples = sl.ImageDataset(paths, threads=1).__getitems__(range(18))
    undecoded = sl.ImageDataset(paths, decode=False, threads=1).__getitems__(range(18))
    assert len(os.listdir("/dev/fd")) <= handles
    for sample, raw, pixels, data in zip(samples, undecoded, pictures * 2, files.values()):
        same(sample["image"], planes(pixels))
        assert raw["image"].numpy().tobytes() == data


def test_a_stack_has_a_stack_of_masks(tmp_path):
    stack = noise((5, 6, 7), np.uint16)
    image, mask = save(tmp_path, {"a.tif": tiff(stack), "b.tif": tiff(stack // 9)})
    options = {"masks": lambda _: mask, "pages": [3, 1], "dtype": "float32", "cache": True}
    dataset = sl.ImageDataset(image, **options)
    for sample in dataset[0], dataset[0]:
        same(sample["mask"], stack[None, [3, 1]] // 9)
        assert sample["image"].shape == (3, 2, 6, 7)


@pytest.mark.parametrize("dtype", [None, "uint16", "float16", "float32"])
def test_cmyk_is_converted_as_it_is_after_batching(dtype):
    inks = noise((40, 50, 4))
    for color in "rgb", "gray", "ycbcr":
        expected = convert_color(torch.from_numpy(planes(inks))[None], "cmyk", color, dtype=dtype)
        same(decode(tiff(inks, photometric="separated"), color=color, dtype=dtype), expected[0])
