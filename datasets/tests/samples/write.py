"""Write the sample arrays and images. Needs the packages in tests/interop/requirements.txt."""

import os
from pathlib import Path

import numpy as np
from PIL import Image
from torchvision import transforms

os.chdir(Path(__file__).parent)

array = np.arange(24).reshape(2, 3, 4)
np.save("c.npy", array.astype("<f4"))
np.save("fortran.npy", np.asfortranarray(array))
np.save("big.npy", np.asfortranarray(array.astype(">f8")))
np.save("scalar.npy", np.array(True))
with open("version3.npy", "wb") as file:
    np.lib.format.write_array(file, array.astype("f2"), (3, 0))


def halves(left: list[int] | int, right: list[int] | int, dtype: str = "u1") -> Image.Image:
    return Image.fromarray(np.array([[left] * 8 + [right] * 8] * 8, dtype))


plain = halves([255, 0, 0], [0, 0, 255])
plain.save("palette.gif")
plain.save("plain.bmp")
plain.save("plain.webp", lossless=True)
plain.convert("CMYK").save("cmyk.jpg", quality=100)
exif = Image.Exif()
exif[0x0112] = 6  # A viewer turns it clockwise.
plain.rotate(90, expand=True).save("turned.jpg", quality=100, subsampling=0, exif=exif)
halves([255, 0, 0, 255], [0, 99, 0, 0]).save("transparent.png")
halves(51, 255).save("grey.jpg", quality=100)
halves(51 * 257, 65535, "u2").save("grey16.png")

noise = Image.fromarray(np.random.default_rng(0).integers(40, 216, (19, 26, 3), "u1"))
noise.save("noise.png")
scaled = transforms.Resize(13, transforms.InterpolationMode.BICUBIC)(noise)
np.save("scaled.npy", np.asarray(transforms.CenterCrop(12)(scaled), "f4") / 255)
