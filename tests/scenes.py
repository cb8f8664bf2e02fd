"""Small annotated images: coloured rectangles on gray."""

import json

import keras
import numpy as np
from keras import layers
from PIL import Image

NAMES = ["<b>red</b>", "=green"]
HEIGHT, WIDTH = 32, 48


def strided_encoder(widths=(16, 32)):
    steps = [keras.Input((16, 16, 3)), layers.Rescaling(1 / 255)]
    for width in widths:
        steps += [layers.ZeroPadding2D(1), layers.Conv2D(width, 3, 2, use_bias=False)]
        steps += [layers.BatchNormalization(momentum=0.9), layers.ReLU()]
    return keras.Sequential([*steps, layers.GlobalAveragePooling2D()])


def scene(seed):
    """Returns the pixels, the mask, millimetres, and (left, top, right, bottom, class) rows."""
    rng = np.random.default_rng(seed)
    image = rng.integers(90, 110, (HEIGHT, WIDTH, 3), np.uint8)
    mask, boxes = np.zeros((HEIGHT, WIDTH), np.uint8), []
    for half, label in enumerate(rng.permutation(2).tolist()):
        left, top, width, height = rng.integers((1, 1, 12, 12), (6, 12, 18, 20)).tolist()
        left += 24 * half
        image[top : top + height, left : left + width, label] = 250
        mask[top : top + height, left : left + width] = label + 1
        boxes.append((left, top, left + width, top + height, label))
    return image, mask, np.uint16([3000, 2000, 1500])[mask], boxes


def voc_xml(boxes, size=(WIDTH, HEIGHT), extra=""):
    objects = "".join(
        f"<object><name>{NAMES[label].replace('<', '&lt;')}</name>{extra}<bndbox>"
        f"<xmin>{left + 1}</xmin><ymin>{top + 1}</ymin><xmax>{right}</xmax><ymax>{bottom}</ymax>"
        "</bndbox></object>"
        for left, top, right, bottom, label in boxes
    )
    declared = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{declared}{objects}</annotation>"


def coco_json(seeds, prefix=""):
    images = [
        {"id": i, "file_name": f"{prefix}{i}.png", "width": WIDTH, "height": HEIGHT} for i in seeds
    ]
    annotations = [
        {"image_id": i, "category_id": 7 * label + 1, "bbox": [x, y, right - x, bottom - y]}
        for i in seeds
        for x, y, right, bottom, label in scene(i)[3]
    ]
    categories = [{"id": 7 * i + 1, "name": name} for i, name in enumerate(NAMES)]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def put(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        path.write_text(content)
    else:
        (Image.fromarray(content) if isinstance(content, np.ndarray) else content).save(
            path, **options
        )
    return path


def write_scenes(folder, seeds):
    """Writes the annotations of all three tasks."""
    for seed in seeds:
        image, mask, depth, boxes = scene(seed)
        for name, content in (("images", image), ("masks", mask), ("depth", depth)):
            put(folder / name / f"{seed}.png", content)
        put(folder / "annotations" / f"{seed}.xml", voc_xml(boxes))
    return folder
