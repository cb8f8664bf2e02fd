"""Cuts the boxes of a Pascal VOC data set, such as BCCD's blood cells, into class folders.

Boxes of the photos in ImageSets/Main/test.txt go to OUT/test, and the others to OUT/train.
"""

import argparse
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--size", type=int, default=32)
    options = parser.parse_args()
    test_photos = set((options.voc / "ImageSets" / "Main" / "test.txt").read_text().split())

    for annotation in sorted((options.voc / "Annotations").glob("*.xml")):
        photo = Image.open(options.voc / "JPEGImages" / f"{annotation.stem}.jpg")
        split = options.out / ("test" if annotation.stem in test_photos else "train")
        for i, box in enumerate(ElementTree.parse(annotation).iter("object")):
            left, top, right, bottom = (float(box.findtext(f"bndbox/{c}", "")) for c in CORNERS)
            if right > left and bottom > top:
                folder = split / Path(box.findtext("name", "")).name
                folder.mkdir(parents=True, exist_ok=True)
                crop = photo.crop((left, top, right, bottom)).resize((options.size, options.size))
                crop.save(folder / f"{annotation.stem}_{i}.png")


if __name__ == "__main__":
    main()
