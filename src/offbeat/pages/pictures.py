"""Images embedded in a page."""

import base64
import io

import numpy as np
from markupsafe import Markup


def image_tag(pixels: np.ndarray, description: str) -> Markup:
    """An <img> element that embeds a (height, width, 3) uint8 array as a PNG."""
    from PIL import Image  # few pages have an image

    png = io.BytesIO()
    Image.fromarray(pixels).save(png, format="PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    return Markup('<img alt="{}" src="data:image/png;base64,{}">').format(description, encoded)
