"""The three pages, in a real browser."""

import csv
import io
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from cachecliff.report.figures import axes, picture
from cachecliff.runner.home import HOME
from cachecliff.studies.overview import write_report

HOSTILE = "<script>window.hacked=1<\\script><img src=x onerror='window.hacked=1'>$x^$"
SERVER = ("--model", "llama-3.1-8b", "--gpu", "h100")


@pytest.fixture(scope="module")
def browser(unavailable):
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        unavailable("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def opened(browser):
    """Open a page on a phone's screen, and hold it to what every page must do."""

    def open_page(path, least_figures):
        page = browser.new_page(viewport={"width": 390, "height": 800})
        faults = []
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", faults.append)
        page.on("request", lambda request: request.url == path.as_uri() or faults.append(request.url))
        page.goto(path.as_uri())
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth && image.width)")
        assert len(widths) >= least_figures and min(widths) > 300
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.evaluate("window.hacked") is None
        assert not {"None", "nan", "inf"} & set(page.inner_text("main").split())
        papers = []
        for media in ({"color_scheme": "light"}, {"color_scheme": "dark"}, {"media": "print"}):
            page.emulate_media(**media)
            papers.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        page.emulate_media(media="screen")
        assert papers[0] == papers[2] != papers[1]
        assert faults == []
        return page

    return open_page


@pytest.fixture
def log(tmp_path):
    return shutil.copy(HOME / "resources" / "examples" / "chat.jsonl", tmp_path / f"{HOSTILE}.jsonl")


def slide(page, *positions):
    """Move the sliders. Gives their labels and the readouts."""
    for slider, position in zip(page.locator(".explorer input").all(), positions, strict=True):
        slider.fill(str(position))
    names, values = (page.locator(f".explorer {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return page.locator(".explorer output").all_inner_texts(), dict(zip(names, values, strict=True))


def test_the_study_report(opened, study):
    results = study.root / "results" / "local"
    page = opened(results / "report.html", least_figures=6)
    assert page.locator("tr[id]").count() == len(json.loads((results / "claims.json").read_text()))


def test_the_published_report_shows_every_figure(opened):
    results = HOME / "results" / "published"
    page = opened(results / "report.html", least_figures=len(list(results.rglob("*.svg"))))
    assert "anchors are reconstructed" in page.inner_text("main")


def test_a_traces_title_stays_text_in_the_study_report(opened, tmp_path):
    results = shutil.copytree(HOME / "results" / "published", tmp_path / "results")
    trace = results / "headroom" / "traces" / "weka.json"
    trace.write_text(json.dumps(json.loads(trace.read_text()) | {"title": HOSTILE}))
    files = [path for path in results.rglob("*") if path.is_file()]
    write_report(
        results=files, names=[str(path.relative_to(results)) for path in files], page=tmp_path / "page.html"
    )
    assert HOSTILE in opened(tmp_path / "page.html", least_figures=6).inner_text("main")


def test_the_headroom_page_agrees_with_the_command_line(opened, cli, log, tmp_path):
    assert cli("headroom", log, "--report", tmp_path / "page.html").code == 0
    page = opened(tmp_path / "page.html", least_figures=2)
    assert HOSTILE in page.inner_text("main")
    for positions in [(3, 5), (6, 7)]:
        stops, shown = slide(page, *positions)
        gpu, tier = (stop.split()[0].replace(",", "") for stop in stops)
        answer = json.loads(cli("headroom", log, "--gpu-tokens", gpu, "--tier-tokens", tier, "--json").out)
        assert shown["GPU hit rate"] == f"{answer['engine']['gpu_hit_rate']:.2%}"
        assert shown["With the tier"] == f"{answer['engine']['tier_hit_rate']:.2%}"
        assert shown["Headroom, points"] == f"{answer['engine']['headroom_pp']:.3f}"
        assert shown["Flat headroom"] == f"{answer['flat']['headroom_pp']:.3f}"


def test_the_size_page_agrees_with_the_command_line(opened, cli, log, tmp_path):
    made = cli("size", "--trace", log, *SERVER, "--tier", "ddr=256GB", "--report", tmp_path / "page.html")
    assert made.code == 0
    page = opened(tmp_path / "page.html", least_figures=2)
    assert HOSTILE in page.inner_text("main")
    rates = set()
    for positions in [(1, 1), (2, 4)]:
        (gpu, tier), shown = slide(page, *positions)
        answer = json.loads(
            cli("size", "--trace", log, *SERVER, "--gpu-cache", gpu, "--tier", f"ddr={tier}", "--json").out
        )
        assert shown["Hit rate"] == f"{answer['outcome']['reuse']:.1%}"
        rates.add(shown["Hit rate"])
    assert len(rates) == 2


def test_a_figure_is_the_same_bytes_each_time_and_its_table_holds_no_formula():
    def draw():
        with axes() as (plot,):
            plot.plot([0, 1], label=HOSTILE)
            plot.legend()
            return picture(plot, [{"name": "=1+1", "value": -0.5}])

    assert draw() == draw()
    assert list(csv.reader(io.StringIO(draw().csv.decode()))) == [["name", "value"], ["'=1+1", "-0.5"]]
