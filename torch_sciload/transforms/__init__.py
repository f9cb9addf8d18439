"""Transforms of whole batches, on whatever device holds them.

A function applies the parameters that it is given. A module holds or draws them, and also takes
dicts and lone samples.
"""

from .adapters import ToTVTensors
from .color import ConvertColor, convert_color
from .crops import CenterCrop, RandomCrop, crop
from .erasing import Erase, RandomErase, erase
from .flips import RandomFlip, RandomRot90, flip, rot90
from .nans import FillNaN, fill_nan
from .normalizing import Normalize, normalize
from .resizing import RandomResizedCrop, Resize, resize
from .statistics import sample_statistics
from .stretching import Stretch, stretch
from .warps import RandomAffine, RandomRotation, warp_affine

__all__ = [
    "CenterCrop",
    "ConvertColor",
    "Erase",
    "FillNaN",
    "Normalize",
    "RandomAffine",
    "RandomCrop",
    "RandomErase",
    "RandomFlip",
    "RandomResizedCrop",
    "RandomRot90",
    "RandomRotation",
    "Resize",
    "Stretch",
    "ToTVTensors",
    "convert_color",
    "crop",
    "erase",
    "fill_nan",
    "flip",
    "normalize",
    "resize",
    "rot90",
    "sample_statistics",
    "stretch",
    "warp_affine",
]
