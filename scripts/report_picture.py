"""Compare an ImageNet classifier, and photograph the top of its report for the README.

Run it on an idle machine, since the picture shows speeds. It needs Chromium.
"""

import argparse
import io
import shutil
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

import calib

PICTURE = Path(__file__).parents[1] / "docs" / "report.png"
BACKENDS = ["tvm", "onnxruntime", "openvino"]
WIDTH = 1200


def photograph(report: calib.Report) -> Image.Image:
    """The page down to the end of its first table."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": WIDTH, "height": 800}, device_scale_factor=1.5)
        page.set_content(report.to_html())
        table = page.locator("table").first.bounding_box()
        top = {"x": 0, "y": 0, "width": WIDTH, "height": table["y"] + table["height"] + 8}
        picture = Image.open(io.BytesIO(page.screenshot(clip=top, full_page=True)))
    # A palette makes the file much smaller.
    return picture.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file")
    parser.add_argument("images", type=Path, help="holds calibration/ and labelled evaluation/")
    parser.add_argument("--limit", type=int, default=400, help="the images to evaluate")
    parser.add_argument("--json", type=Path, help="also keep the report")
    arguments = parser.parse_args()

    calibration = calib.calibrate(arguments.model, arguments.images / "calibration")
    images = calib.image_folder(arguments.images / "evaluation", limit=arguments.limit)
    report = calib.compare(arguments.model, calibration, images, backends=BACKENDS)
    print(report)
    if arguments.json:
        report.save(arguments.json)
    if not all(row.ran for row in report.rows):
        raise SystemExit("A row did not run, so the picture is left as it was.")
    photograph(report).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()
