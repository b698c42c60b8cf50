"""The study report and the pages of `size` and `plan`, in a real browser."""

import csv
import io
import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from cachecliff.files import sha256_file
from cachecliff.report.figures import axes, picture
from cachecliff.runner.home import HOME
from cachecliff.studies.overview import write_report
from cachecliff.units import show_bytes, show_seconds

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
        assert len(widths) >= least_figures and min(widths, default=301) > 300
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


def readouts(page):
    names, values = (page.locator(f".explorer {tag}").all_inner_texts() for tag in ("dt", "dd"))
    return dict(zip(names, values, strict=True))


def test_the_study_report(opened, study):
    results = study.root / "results" / "local"
    page = opened(results / "report.html", least_figures=6)
    assert page.locator("tr[id]").count() == len(json.loads((results / "claims.json").read_text()))


def test_the_published_report_shows_every_figure(opened):
    results = HOME / "results" / "published"
    page = opened(results / "report.html", least_figures=len(list(results.rglob("*.svg"))))
    assert "anchors are reconstructed" in page.inner_text("main")


def test_a_headline_number_leads_to_its_id_file_and_digest_by_visible_text(opened, cli):
    results = HOME / "results" / "published"
    page = opened(results / "report.html", least_figures=6)
    page.get_by_role("link", name="13.004").first.click()
    row = page.locator(":target")
    box = row.bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= 390 and -1 <= box["y"] < 400
    assert "reproduced" in row.inner_text()
    name, file, digest = re.search(r"Id (\S+), in the file (\S+), .* with (\w+)", row.inner_text()).groups()
    assert sha256_file(results / file).startswith(digest)
    sums = re.search(r"receipts/RUN/SHA256SUMS", page.inner_text("main"))[0].replace("RUN", "published")
    assert f"{sha256_file(results / file)}  results/published/{file}" in (HOME / sums).read_text()
    for subject in (name, "13.004", digest):
        assert f"{file}  {digest}" in cli("explain", subject, "--dir", HOME).out
    assert (
        page.evaluate(
            "[...document.links].filter(a => a.hash && !document.getElementById(a.hash.slice(1))).length"
        )
        == 0
    )


def test_a_traces_title_stays_text_in_the_study_report(opened, tmp_path):
    results = shutil.copytree(HOME / "results" / "published", tmp_path / "results")
    trace = results / "headroom" / "traces" / "weka.json"
    trace.write_text(json.dumps(json.loads(trace.read_text()) | {"title": HOSTILE}))
    files = [path for path in results.rglob("*") if path.is_file()]
    write_report(
        results=files, names=[str(path.relative_to(results)) for path in files], page=tmp_path / "page.html"
    )
    assert HOSTILE in opened(tmp_path / "page.html", least_figures=6).inner_text("main")


def test_the_size_page_agrees_with_the_command_line(opened, cli, log, tmp_path):
    made = cli("size", "--trace", log, *SERVER, "--tier", "ddr=256GB", "--report", tmp_path / "page.html")
    assert made.code == 0
    page = opened(tmp_path / "page.html", least_figures=2)
    assert HOSTILE in page.inner_text("main") and str(tmp_path) not in page.content()
    rates = set()
    for positions in [(0, 3), (1, 7)]:
        for name, position in zip(("GPU cache", "ddr"), positions, strict=True):
            page.get_by_role("slider", name=name).fill(str(position))
        gpu, tier = (stop.partition(" (")[0] for stop in page.locator(".explorer output").all_inner_texts())
        given = ("--gpu-cache", gpu, "--tier", f"ddr={tier}")
        outcome = json.loads(cli("size", "--trace", log, *SERVER, *given, "--json").out)["outcome"]
        assert readouts(page)["Hit rate"] == f"{outcome['reuse']:.1%}"
        assert readouts(page)["p99 TTFT"] == show_seconds(outcome["ttft_p99_s"])
        rates.add(readouts(page)["Hit rate"])
    assert len(rates) == 2


def test_no_position_on_the_size_page_beats_the_recommendation(opened, cli, tmp_path):
    chat = HOME / "resources/scenarios/chat.yaml"
    answer = json.loads(cli("size", chat, "--report", tmp_path / "page.html", "--json").out)
    page, cost = opened(tmp_path / "page.html", least_figures=2), round(answer["recommended"]["cost"])
    assert (readouts(page)["Target"], readouts(page)["Cost"]) == ("met", f"{cost:,}")
    cheapest = page.evaluate("""() => {
        const [gpu, ddr, storage] = document.querySelectorAll("[type=range]");
        const [cost, target] = document.querySelectorAll(".explorer dd");
        const positions = (slider) => Array.from({length: +slider.max + 1}, (_, at) => at);
        const met = [];
        for (const a of positions(gpu)) for (const b of positions(ddr)) for (const c of positions(storage)) {
            [gpu.value, ddr.value, storage.value] = [a, b, c];
            gpu.dispatchEvent(new Event("input", {bubbles: true}));
            if (target.textContent === "met") met.push(+cost.textContent.replaceAll(",", ""));
        }
        return Math.min(...met);
    }""")
    assert cheapest == cost
    page.get_by_role("spinbutton", name="GPU cache").fill("500")
    assert (
        page.locator(".explorer output")
        .first.inner_text()
        .startswith(show_bytes(answer["tiers"][0]["capacity_bytes"]))
    )
    page.get_by_role("spinbutton", name="ddr").fill("0")
    page.get_by_role("spinbutton", name="storage").fill("333")
    assert page.get_by_role("slider", name="storage").get_attribute("aria-valuetext") == "333 GB"
    typed = ("--tier=ddr=0", "--tier=storage=333GB,bandwidth=28GB/s", "--json")
    low, high = (float(share.strip("%")) for share in readouts(page)["Hit rate"].split(" to "))
    assert low <= 100 * json.loads(cli("size", chat, *typed).out)["outcome"]["reuse"] <= high
    assert (readouts(page)["Target"], readouts(page)["Cost"]) == ("not met", "33")


def test_the_plan_page_shows_the_deciding_columns_on_a_phone(opened, cli, log, tmp_path):
    offers = ("--gpu", "l4=0.8/h", "--gpu", "h100=2.5/h", "--tier", "ddr=256GB,price=4/GB", "--tp", 1)
    asked = ("plan", log, "--model", "llama-3.1-8b", *offers, "--rate-scale", 20, "--target-p99", "8s")
    answer = json.loads(cli(*asked, "--report", tmp_path / "page.html", "--json").out)
    page = opened(tmp_path / "page.html", least_figures=1)
    assert answer["answer"][0] in page.inner_text("main") and str(tmp_path) not in page.content()
    for heading in ("Fleet", "Cost/h", "p99 TTFT", "TPOT"):
        box = page.get_by_role("columnheader", name=heading, exact=True).bounding_box()
        assert box["x"] + box["width"] <= 390


def test_a_figure_is_the_same_bytes_each_time_and_its_table_holds_no_formula():
    def draw():
        with axes() as (plot,):
            plot.plot([0, 1], label=HOSTILE)
            plot.legend()
            return picture(plot, [{"name": "=1+1", "value": -0.5}])

    assert draw() == draw()
    assert list(csv.reader(io.StringIO(draw().csv.decode()))) == [["name", "value"], ["'=1+1", "-0.5"]]


def test_the_last_digits_of_a_layout_do_not_change_a_figure():
    def draw(nudge):
        with axes(panels=2) as plots:
            plots[0].figure.get_layout_engine().set(w_pad=0.05 + nudge, h_pad=0.05 + nudge)
            for plot in plots:
                plot.plot([0, 1], "o-")
            return picture(plots[0], [{"value": 1}])

    assert draw(0) == draw(1e-12) == draw(-1e-12)
    assert draw(0).svg != draw(0.01).svg
