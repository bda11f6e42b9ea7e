import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from patchbench.leaderboard.comparison import published
from patchbench.leaderboard.formats import render
from tests.helpers import record

HOSTILE = "<script>document.title='$x_'</script>"
QUIET = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking "
    "disable-component-update disable-sync"
)


@pytest.fixture
def browser(tmp_path):
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [
        *QUIET.split(),
        f"user-data-dir={tmp_path / 'profile'}",
        *["no-sandbox"] * as_root,
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def test_the_page_stands_alone_sorts_and_keeps_names_as_text(browser, tmp_path):
    records = published("inria-b16643da")
    mine = record(HOSTILE, "noise", 9, board=records[0].protocol.id)
    (tmp_path / "page.html").write_text(render([*records, mine], "html"), "utf-8")
    browser.get((tmp_path / "page.html").as_uri())
    table = browser.find_element(By.CSS_SELECTOR, "table.main")

    def column(number):
        return [
            cell.text
            for cell in table.find_elements(By.CSS_SELECTOR, f"td:nth-child({number}) span")
        ]

    assert (browser.title, HOSTILE in column(2)) == ("patchbench leaderboard", True)
    for descending in (True, False):
        table.find_element(By.XPATH, ".//button[.='whitebox']").click()
        figures = [float(text) for text in column(8) if text != "-"]
        assert (figures, column(8)[-1]) == (sorted(figures, reverse=descending), "-")
    pictures = browser.execute_script(
        "return [...document.images].map(i => [i.src.slice(0, 5), i.naturalWidth > 0])"
    )
    assert len(pictures) > 5
    assert all(picture == ["data:", True] for picture in pictures)
    assert not browser.execute_script("return performance.getEntriesByType('resource')")


@pytest.mark.parametrize("width", [360, 1280])
def test_it_opens_on_the_ranking_and_fits_any_screen(browser, tmp_path, width):
    records = published("inria-f3a16c43")
    first = next(r for r in records if r.split == "I1")
    long = {"defense": "x" * 200, "defense_fingerprint": "x", "description": HOSTILE * 3}
    (tmp_path / "page.html").write_text(
        render([*records, first.model_copy(update=long)], "html"), "utf-8"
    )
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    browser.get((tmp_path / "page.html").as_uri())
    row = browser.find_element(By.XPATH, "//details[summary/b='sac']")
    assert browser.find_element(By.TAG_NAME, "details").location["y"] < 400
    assert width < 1000 or browser.find_element(By.CLASS_NAME, "plot").location["y"] < 400
    assert all(text in row.text for text in ("Segment and complete", "Liu", "our variant"))

    def shown():
        return [part.is_displayed() for part in row.find_elements(By.CSS_SELECTOR, "img, svg")]

    assert not any(shown())
    row.find_element(By.TAG_NAME, "b").click()
    assert shown() == [True] * 5
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.title == "patchbench leaderboard"
