"""The pages of `headroom`, `diagnose` and `check`, in a real browser on a phone's screen."""

import json

import pytest

from report.test_pages import HOSTILE, SERVER, browser, log, opened  # noqa: F401
from reuse.planted import clock, traffic, write_tokenizer
from servers import written
from servers.test_check import benchmark
from traces.logs import write

pytestmark = pytest.mark.slow


def in_view(page, heading):
    box = page.get_by_role("columnheader", name=heading, exact=True).first.bounding_box()
    return box["x"] + box["width"] <= page.viewport_size["width"]


def test_the_headroom_page_gives_the_command_lines_numbers_for_any_typed_size(opened, cli, log, tmp_path):  # noqa: F811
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


def test_the_diagnosis_page(opened, cli, tmp_path):  # noqa: F811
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
    assert "break 1 began" in page.locator(".chart").text_content()
    assert in_view(page, "Share") and in_view(page, "Broken")


def test_the_check_page(opened, cli, tmp_path):  # noqa: F811
    result = written.saved(tmp_path / "result.json", written.vllm(benchmark(slowed=3)))
    done = cli("check", result, *SERVER, "--report", tmp_path / "page.html", "--json")
    answer, page = json.loads(done.out), opened(tmp_path / "page.html", least_figures=3)
    assert answer["verdict"] in page.inner_text(".lead") and str(tmp_path) not in page.content()
    ttft = answer["metrics"]["ttft_mean_s"]
    drawn = page.locator(".chart").first.evaluate("one => one.data[1].y[0]")
    assert drawn == pytest.approx(ttft["measured"] / ttft["predicted"], rel=1e-5)
