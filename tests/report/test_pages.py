"""The study's report and each command's page, in a real browser on a phone's screen."""

import csv
import io
import json
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright

from cachecliff import InputError
from cachecliff.files import sha256_file
from cachecliff.receipts.verify import verified
from cachecliff.report.figures import axes, picture
from cachecliff.report.plan.text import verdict_in_words
from cachecliff.report.sizing.text import ttft_in_words
from cachecliff.runner.explain import explain
from cachecliff.runner.home import HOME
from cachecliff.studies.audit import CHECKS
from cachecliff.studies.overview import write_report
from cachecliff.units import count, show_bytes, show_seconds, show_span, size_bytes
from reuse.planted import clock, traffic, write_tokenizer
from servers import written
from servers.test_check import benchmark
from traces.logs import write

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
        if page.locator(".chart").count():
            page.wait_for_selector("body.drawn", timeout=120_000)
        fold = "open => document.querySelectorAll('details').forEach(one => one.open = open)"
        page.evaluate(fold, True)
        widths = page.evaluate("[...document.images].map(image => image.naturalWidth && image.width)")
        widths += page.evaluate(
            "[...document.querySelectorAll('.chart svg:first-child')].map(one => one.clientWidth)"
        )
        assert len(widths) >= least_figures and min(widths, default=301) > 300
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert page.evaluate("window.hacked") is None
        text = page.inner_text("main")
        assert not {"None", "nan", "inf"} & set(text.split())
        page.evaluate(fold, False)
        papers = []
        for media in ({"color_scheme": "light"}, {"color_scheme": "dark"}, {"media": "print"}):
            page.emulate_media(**media)
            papers.append(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        page.emulate_media(media="screen")
        assert papers[0] == papers[2] != papers[1]
        assert faults == []
        page.all_text = text
        return page

    yield open_page
    for context in browser.contexts:
        context.close()


@pytest.fixture
def published(browser):
    """The published report, which one test holds to what every page must do."""
    with browser.new_context(viewport={"width": 390, "height": 800}) as context:
        page = context.new_page()
        page.goto((HOME / "results" / "published" / "report.html").as_uri())
        yield page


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
    assert "anchors are reconstructed" in page.all_text


def test_a_headline_number_leads_to_its_id_file_and_digest_by_visible_text(published, cli):
    results, page = HOME / "results" / "published", published
    page.get_by_role("link", name="13.004").first.click()
    row = page.locator(":target")
    row.wait_for()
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


def test_the_study_report_keeps_a_title_as_text_and_marks_the_misses_of_our_model(opened, tmp_path):
    results = shutil.copytree(HOME / "results" / "published", tmp_path / "results")
    trace = results / "headroom" / "traces" / "weka.json"
    trace.write_text(json.dumps(json.loads(trace.read_text()) | {"title": HOSTILE}))
    files = [path for path in results.rglob("*") if path.is_file()]
    write_report(
        results=files, names=[str(path.relative_to(results)) for path in files], page=tmp_path / "page.html"
    )
    page = opened(tmp_path / "page.html", least_figures=6)
    assert HOSTILE in page.all_text
    ours = [one for one in json.loads((results / "claims.json").read_text()) if one.get("tests_us")]
    marked = page.locator("tr[id]:has(.differs)").evaluate_all("all => all.map(row => row.id)")
    assert ours and marked == [one["id"] for one in ours if one["status"] == "differs"]


def test_the_first_screen_says_what_was_measured_and_what_was_not(published):
    page = published
    box = page.get_by_text("Nothing in this run was measured on a GPU.").bounding_box()
    assert box["y"] + box["height"] < 800
    assert all(row.locator(".tag").count() for row in page.locator("main > .figures tr").all())
    page.get_by_role("link", name="sealed experiments wait").click()
    page.get_by_text("Does a set-aside reserve").wait_for()


def test_explain_takes_any_number_of_the_findings(published):
    links = published.locator(".finding a[href^='#']").evaluate_all(
        "all => all.map(a => [a.textContent, a.hash])"
    )
    numbers = {text: anchor[1:] for text, anchor in links if re.fullmatch(r"[\d,]+\.\d\d+", text)}
    assert len(numbers) > 10
    with verified(HOME, "published", CHECKS) as history:
        for text, claim in numbers.items():
            try:
                assert explain(history, text).claim.id == claim
            except InputError as several:
                assert claim in str(several)


def test_the_size_page_agrees_with_the_command_line(opened, cli, log, tmp_path):
    server = ("--model", "llama-3.1-8b", "--gpu", "l4", "--target-p99", "1h", "--rate-scale", 0.5)
    made = cli("size", "--trace", log, *server, "--tier", "ddr=256GB", "--report", tmp_path / "page.html")
    assert made.code == 0
    page = opened(tmp_path / "page.html", least_figures=2)
    assert HOSTILE in page.all_text and str(tmp_path) not in page.content()
    slider, rates = page.get_by_role("slider", name="ddr"), set()
    for position in ("0", slider.get_attribute("max")):
        slider.fill(position)
        size = page.get_by_role("textbox", name="ddr").input_value()
        given = json.loads(cli("size", "--trace", log, *server, "--tier", f"ddr={size}", "--json").out)[
            "given"
        ]
        outcome, worst_s = given["outcome"], given["simulated"]["worst_ttft_p99_s"]
        assert readouts(page)["p99, worst window"] == show_seconds(worst_s)
        assert readouts(page)["Hit rate"] == f"{outcome['reuse']:.1%}"
        assert readouts(page)["p99 TTFT"] == ttft_in_words(outcome["ttft_p99_s"])
        shown = f"{show_bytes(size_bytes(size))} of ddr" if size_bytes(size) else "HBM alone"
        assert page.inner_text("output").startswith(f"Shown: {shown}.")
        rates.add(readouts(page)["Hit rate"])
    assert len(rates) == 2


def test_no_position_on_the_size_page_beats_the_recommendation(opened, cli, tmp_path):
    chat = HOME / "resources/scenarios/chat.yaml"
    answer = json.loads(cli("size", chat, "--report", tmp_path / "page.html", "--json").out)
    page, cost = opened(tmp_path / "page.html", least_figures=2), round(answer["recommended"]["cost"])
    assert (readouts(page)["Target"], readouts(page)["Cost"]) == ("met", f"{cost:,}")
    assert readouts(page)["TTFT, closed form"] == show_seconds(answer["recommended"]["outcome"]["ttft_s"])
    cheapest = page.evaluate("""() => {
        const [ddr, storage] = document.querySelectorAll("[type=range]");
        const [cost, target] = document.querySelectorAll(".explorer dd");
        const positions = (slider) => Array.from({length: +slider.max + 1}, (_, at) => at);
        const move = (slider, to) => { slider.value = to; slider.dispatchEvent(new Event("input", {bubbles: true})); };
        const met = [];
        for (const a of positions(ddr)) for (const b of positions(storage)) {
            move(ddr, a);
            move(storage, b);
            if (target.textContent === "met") met.push(+cost.textContent.replaceAll(",", ""));
        }
        return Math.min(...met);
    }""")
    assert cheapest == cost
    ddr, storage = (page.get_by_role("textbox", name=name) for name in ("ddr", "storage"))
    ddr.fill("0")
    storage.fill("333 GB")
    typed = ("--tier=ddr=0", "--tier=storage=333GB,bandwidth=28GB/s", "--json")
    low, high = (float(share.strip("%")) for share in readouts(page)["Hit rate"].split(" to "))
    assert low <= 100 * json.loads(cli("size", chat, *typed).out)["outcome"]["reuse"] <= high
    assert (readouts(page)["Target"], readouts(page)["Cost"]) == ("not met", "33")
    storage.fill("2TB")
    assert readouts(page)["Cost"] == "200"
    storage.fill("5e6")
    assert readouts(page)["Cost"] == "–" and "has no unit" in page.inner_text(".explorer")

    spellings = "5,5m 5e6 2TB 2tb 2Tb 1.5TiB 0 30.000 30,000 1,00 -3 +3k 1.2345k 2_000 1e30 .5M x 7"
    for kind, read in (("count", count), ("size", size_bytes)):
        for spelling in ["", "64k tokens", "512 GB", *spellings.split()]:
            try:
                expected = read(spelling)
            except InputError as error:
                expected = str(error).removeprefix(repr(spelling))[:8]
            script = """([kind, typed]) => {
                try { return readQuantity(kind, typed) } catch (no) { return no.message.split("”")[1].slice(0, 8) }
            }"""
            assert page.evaluate(script, [kind, spelling]) == expected, spelling


def test_the_simulation_page_leads_to_the_worst_moment(opened, cli, tmp_path):
    times_s = sorted([*range(3000), *(2000 + at / 100 for at in range(120)), 30_000])
    rows = "".join(f"{time_s},4000,4\n" for time_s in times_s)
    (log := tmp_path / "log.csv").write_text(f"timestamp_s,input_tokens,output_tokens\n{rows}")
    answer = json.loads(cli("simulate", log, *SERVER, "--report", tmp_path / "page.html", "--json").out)
    page, worst = opened(tmp_path / "page.html", least_figures=5), answer["worst_window"]
    assert worst["start_s"] <= 2000 <= worst["end_s"]
    said = page.inner_text("#worst")
    assert (
        f"from {show_span(worst['start_s'])} to {show_span(worst['end_s'])}" in said
        and "in the queue" in said
    )
    spans = page.evaluate("[...document.querySelectorAll('.chart')].map(one => one.layout.xaxis.range)")
    assert all(span == spans[0] for span in spans) and spans[0][1] < 3001
    chart = page.locator(".chart").first
    times, values = chart.evaluate("one => [one.data[1].x, one.data[1].y]")
    peak = values.index(max(values))
    assert times[peak] == pytest.approx(2000, abs=40)
    chart.focus()
    for key in ["ArrowDown", *["ArrowRight"] * peak]:
        page.keyboard.press(key)
    assert (
        page.locator(".said").first.inner_text()
        == f"p99: {show_seconds(max(values))} at {show_span(times[peak])}"
    )
    page.locator(".hovertext").first.wait_for()
    page.emulate_media(color_scheme="light")
    page.wait_for_function("() => document.querySelector('.chart').data[0].line.color === '#00629b'")
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.querySelector('.chart').data[0].line.color === '#6cbcf0'")


def test_a_cheaper_fleet_can_be_picked_and_shows_its_true_figures(opened, cli, log, tmp_path):
    asked = ("plan", log, "--model", "llama-3.1-8b", "--gpu=l4=0.8/h", "--tp=1", "--routing=round-robin")
    asked += ("--rate-scale", 20, "--target-p99", "8s", "--report", tmp_path / "page.html", "--json")
    answer = json.loads(cli(*asked).out)
    page = opened(tmp_path / "page.html", least_figures=1)
    assert answer["answer"][0] in page.inner_text("main") and str(tmp_path) not in page.content()
    assert all(in_view(page, heading) for heading in ("Fleet", "Cost/h", "p99 TTFT", "TPOT", "Target"))
    card = page.locator(".card:visible")
    assert "It meets the target" in card.inner_text()

    cheapest = answer["frontier"][0]
    assert cheapest["misses"] and cheapest["cost_per_hour"] < answer["plan"]["cost_per_hour"]
    again = json.loads(
        cli("simulate", log, *cheapest["flags"], "--rate-scale", 20, "--no-range", "--json").out
    )
    true_s, chart = again["worst_window"]["ttft_p99_s"], page.locator(".chart").first
    assert chart.evaluate("one => one.data[0].y[0]") == pytest.approx(true_s, rel=1e-6)
    chart.scroll_into_view_if_needed()
    mark = chart.locator(".point").first.bounding_box()
    page.mouse.move(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
    chart.locator(".hovertext").wait_for()
    page.mouse.down()
    page.mouse.up()
    page.locator(".card[data-for=fleet-0]").wait_for()
    assert card.bounding_box()["y"] < 800
    assert (
        show_seconds(true_s) in card.locator(".tiles").inner_text()
        and "against a limit of 8 s" in card.inner_text()
    )
    card.get_by_role("button", name="Copy").first.click()
    assert page.evaluate("getSelection().toString()").split() == " ".join(cheapest["settings"]).split()


def test_the_compare_page_shows_each_option(opened, cli, log, tmp_path):
    asked = ("compare", log, *SERVER, "--rate-scale", 20, "--vs", "--replicas 2", "--vs", "--max-num-seqs 1")
    answer = json.loads(cli(*asked, "--report", tmp_path / "page.html", "--json").out)
    page = opened(tmp_path / "page.html", least_figures=2)
    assert str(tmp_path) not in page.content()
    for at, option in enumerate(answer["options"], 1):
        page.get_by_role("radio").nth(at).check()
        assert show_seconds(option["ttft_s"]["p99"]) in page.locator(".card:visible .tiles").inner_text()


def in_view(page, heading):
    box = page.get_by_role("columnheader", name=heading, exact=True).first.bounding_box()
    return box["x"] + box["width"] <= page.viewport_size["width"]


def test_the_headroom_page_gives_the_command_lines_numbers_for_any_typed_size(opened, cli, log, tmp_path):
    assert cli("headroom", log, "--report", tmp_path / "page.html").code == 0
    page = opened(tmp_path / "page.html", least_figures=2)
    assert HOSTILE in page.all_text and str(tmp_path) not in page.content()
    assert in_view(page, "Engine (tokens)") and in_view(page, "Flat (blocks)")
    gpu, tier = (page.get_by_role("textbox", name=name) for name in ("GPU cache", "Offload tier"))

    def agrees():
        sizes = ("--gpu-tokens", gpu.input_value(), "--tier-tokens", tier.input_value())
        engine, flat = map(json.loads(cli("headroom", log, *sizes, "--json").out).get, ("engine", "flat"))
        return page.locator(".capacities dd").all_inner_texts() == [
            f"{engine['gpu_hit_rate']:.2%}",
            f"{engine['tier_hit_rate']:.2%}",
            f"{engine['headroom_pp']:.3f}",
            f"{flat['gpu_hit_rate']:.2%}",
            f"{flat['headroom_pp']:.3f}",
        ]

    assert agrees()
    slider = page.get_by_role("slider", name="GPU cache")
    for sizes in [("0", "900M"), ("5e6", "0"), ("77,777", "123k")]:
        gpu.fill(sizes[0])
        tier.fill(sizes[1])
        assert agrees()
    assert 512 * 2 ** float(slider.input_value()) == pytest.approx(77_777)
    assert slider.get_attribute("aria-valuetext") == "77,777 tokens"
    slider.fill("6")
    assert gpu.input_value() == "32,768" and agrees()
    for typed, cause in (("many", "is not a quantity"), ("5,5m", "has a decimal comma")):
        gpu.fill(typed)
        assert set(page.locator(".capacities dd").all_inner_texts()) == {"–"}
        assert cause in page.inner_text(".capacities")


def test_the_diagnosis_page(opened, cli, tmp_path):
    rows = traffic("question", [clock()], app=HOSTILE) + traffic("question")
    flags = (
        "--tokenizer",
        write_tokenizer(tmp_path / "model", 0),
        "--by",
        "app",
        "--report",
        tmp_path / "page.html",
    )
    answer = json.loads(cli("diagnose", write(tmp_path / "log.jsonl", rows), *flags, "--json").out)
    page = opened(tmp_path / "page.html", least_figures=1)
    shown, (found,) = page.inner_text("main"), answer["breaks"]
    assert all(
        part in shown
        for part in (found["where"], found["fix"], f"{found['recoverable_tokens']:,}", HOSTILE[:19])
    )
    assert str(tmp_path) not in page.content()
    assert "break 1 began" in page.locator(".annotation").text_content()
    label, column = (page.locator(one).first.bounding_box() for one in (".annotation-text", ".nsewdrag"))
    assert label["y"] + label["height"] <= column["y"] + 3
    assert in_view(page, "Share") and in_view(page, "Broken")


def test_the_check_page(opened, cli, tmp_path):
    result = written.saved(tmp_path / "result.json", written.vllm(benchmark(slowed=3)))
    done = cli("check", result, *SERVER, "--report", tmp_path / "page.html", "--json")
    answer, page = json.loads(done.out), opened(tmp_path / "page.html", least_figures=3)
    assert answer["verdict"] in page.inner_text(".lead") and str(tmp_path) not in page.content()
    assert page.locator("main > .table").evaluate("one => one.scrollWidth <= one.clientWidth")
    ttft = answer["metrics"]["ttft_mean_s"]
    drawn = page.locator(".chart").first.evaluate("one => one.data[1].y[0]")
    assert drawn == pytest.approx(ttft["measured"] / ttft["predicted"], rel=1e-5)


def test_a_figure_is_the_same_bytes_each_time_and_its_table_holds_no_formula():
    def draw():
        with axes() as (plot,):
            plot.plot([0, 1], label=HOSTILE)
            plot.legend()
            return picture(plot, [{"name": "=1+1", "value": -0.5}])

    assert draw() == draw()
    assert list(csv.reader(io.StringIO(draw().csv.decode()))) == [["name", "value"], ["'=1+1", "-0.5"]]


def test_one_legend_lies_above_all_panels_and_powers_of_ten_are_written_out():
    with axes(panels=2) as plots:
        for plot in plots:
            plot.loglog([1, 10_000], [1, 10_000], label="same")
        picture(plots[0], [{"value": 1}])
        (legend,) = plots[0].figure.legends
        assert [text.get_text() for text in legend.get_texts()] == ["same"]
        assert legend.get_window_extent().y0 >= plots[0].get_window_extent().y1
        assert "10,000" in [label.get_text() for label in plots[1].get_xticklabels()]


@pytest.mark.parametrize(
    ("misses", "only_range", "words"),
    [
        ((), False, "met"),
        (("ttft", "tpot"), False, "misses TTFT and TPOT"),
        (("tpot",), True, "misses TPOT (range)"),
        (("overloaded", "ttft"), False, "overloaded"),
    ],
)
def test_a_verdict_names_each_limit_that_is_missed(misses, only_range, words):
    assert verdict_in_words(misses, only_range) == words


def test_the_last_digits_of_a_layout_do_not_change_a_figure():
    def draw(nudge):
        with axes(panels=2) as plots:
            plots[0].figure.get_layout_engine().set(w_pad=0.05 + nudge, h_pad=0.05 + nudge)
            for plot in plots:
                plot.plot([0, 1], "o-")
            return picture(plots[0], [{"value": 1}])

    assert draw(0) == draw(1e-12) == draw(-1e-12)
    assert draw(0).svg != draw(0.01).svg
