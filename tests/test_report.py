"""The report, in a browser."""

import shutil

import pytest
from helpers import CLASSES, browser_page
from playwright.sync_api import sync_playwright

from tf_ssl import evaluate
from tf_ssl.report.page import _TEMPLATES

SCRIPT = "<script>alert(1)</script>"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_is_whole_offline_and_keeps_names_as_text(byol_run, colours, tmp_path):
    names = dict(zip(CLASSES, [SCRIPT, "=1+1", "$x^$ 猫"], strict=True))
    rows = (f"{path},{names[path.parent.name]}" for path in colours.glob("*/*/[0-9]*.png"))
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]), "utf-8")
    evaluate.main([f"--run_dir={byol_run}", f"--data={tmp_path / 'labels.csv'}", "--per_class=1"])

    with sync_playwright() as driver:
        page, events = browser_page(driver)
        page.goto(address := (byol_run / "report.html").as_uri())
        assert [each for each in events if not str(each).startswith("data:")] == [address]

        text = page.inner_text("body")
        for name in (*names.values(), CLASSES[0], "<img src=x onerror=alert(2)>.png", "knn-1"):
            assert name in text
        assert page.locator("script").count() == 0
        assert text.index("Verdict") < text.index("Training")
        assert page.locator("h2").all_inner_texts() == [
            "Training", "What the model is shown", "Nearest neighbours", "Map", "Classes",
            "Mistakes", "Evaluations", "Skipped files", "To repeat the run",
        ]  # fmt: skip
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        for width in (1400, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_setting_is_shown_as_code_and_all_else_stays_text():
    shown = _TEMPLATES.from_string("{{ text | with_code }}").render(text="<b> `a<`")
    assert shown == "&lt;b&gt; <code>a&lt;</code>"
