"""What all pictures of slides share."""

import io
import math

from PIL import Image


def scale_bar(width_um: float) -> tuple[float, str]:
    """A round length for a picture of this width: its share of the width, which is at most a quarter, and its name."""
    power = 10 ** math.floor(math.log10(width_um / 4))
    length = max(step * power for step in (1, 2, 5) if step == 1 or step * power <= width_um / 4)
    return length / width_um, f"{length / 1000:g} mm" if length >= 1000 else f"{length:g} µm"


def jpeg(picture: Image.Image) -> bytes:
    """A picture's JPEG file."""
    file = io.BytesIO()
    picture.save(file, "JPEG", quality=80)
    return file.getvalue()
