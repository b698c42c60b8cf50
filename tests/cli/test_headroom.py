import gzip
import hashlib
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from traces.logs import CHAT, LENGTHS, ROOT, row, write

CASES = json.loads((ROOT / "tests/cases/expected.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_cases(name, cli, real_file):
    case = CASES[name]
    files = [
        real_file(file.removeprefix("../data/")) if "/" in file else ROOT / "tests/cases" / file
        for file in case["files"]
    ]
    result = cli("headroom", *files, *case["options"].split(), "--json")
    if "refused_naming" in case:
        assert (result.code, result.out) == (2, "")
        assert case["refused_naming"] in result.err.partition(files[0].name)[2]
    else:
        answer = json.loads(result.out)
        for count in ("flat", "engine"):
            assert case[count].items() <= answer[count].items()


def test_the_json_keys_and_their_sums(cli):
    answer = json.loads(
        cli("headroom", ROOT / "tests/cases/tail-evicted-first.jsonl", "--gpu-tokens", 70, "--json").out
    )
    assert {"requests": 3, "block_tokens": 16, "gpu_blocks": 4, "version": 1}.items() <= answer.items()
    flat = {"lookups": 10, "distinct_blocks": 6, "gpu_hits": 0, "first_lookup_share": 0.6, "ceiling": 0.4}
    flat |= {"gpu_hit_rate": 0, "reachable_share": 0, "headroom_pp": 40}
    engine = {
        "prompt_tokens": 160,
        "gpu_hit_tokens": 32,
        "ceiling": 0.3,
        "gpu_hit_rate": 0.2,
        "headroom_pp": 10,
    }
    assert flat.items() <= answer["flat"].items()
    assert engine.items() <= answer["engine"].items()


def test_the_words_give_the_counts_the_hash_and_every_assumption(cli):
    flags = ("headroom", LENGTHS, "--optimal", "--warmup", 20, "--tier-tokens", 4096, "--cache-generated")
    words, answer = " ".join(cli(*flags, "-v").out.split()), json.loads(cli(*flags, "--json").out)
    engine = answer["engine"]
    assert words.startswith(f"Offload can add at most {engine['headroom_pp']:.3g} points")
    for expected in (
        hashlib.sha256(LENGTHS.read_bytes()).hexdigest(),
        f"{engine['gpu_hit_tokens']:,}",
        f"{engine['optimal_hit_rate']:.2%}",
        f"{engine['tier_hit_rate']:.2%}",
        "Evidence: synthetic",
        *(f"{capture['total_tokens']:,}" for capture in engine["captures"]),
        *answer["assumptions"],
    ):
        assert expected in words


def test_the_answer_fits_a_screen_and_warns_of_prompts_that_do_not_fit(cli, tmp_path):
    for at in range(40):
        write(
            tmp_path / f"{at}.jsonl", [row([1, 2, 3 + at], at), row(list(range(100 * at, 100 * at + 9)), at)]
        )
    words = cli("headroom", tmp_path, "--gpu-tokens", 143).out
    assert len(words.splitlines()) <= 26 and "SHA-256" not in words
    assert "Warning: 40 prompts are longer than the GPU cache, with 75% of the prompt tokens" in words
    assert "Warning" not in cli("headroom", tmp_path, "--gpu-tokens", 144).out


def test_the_words_when_there_is_nothing_to_win(cli, tmp_path):
    assert cli("headroom", CHAT, "--gpu-tokens", 10**9).out.startswith("Offload can add nothing")
    assert cli("headroom", write(tmp_path / "log", [row([1, 2])]), "--optimal").out.startswith(
        "No prompt repeats"
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--column", "time"), "ROLE=NAME"),
        (("--time-unit", "min"), "unknown time.unit"),
        (("--report", LENGTHS), "also an input"),
        (("--block-tokens", 10**6), "no counted prompt fills a block"),
    ],
)
def test_refusals(cli, flags, message):
    result = cli("headroom", LENGTHS, *flags)
    assert (result.code, result.out) == (2, "")
    assert re.search(message, result.err)


def test_convert_gives_the_same_answer_and_spares_its_key(cli, tmp_path):
    key = write(tmp_path / "key", "0123456789abcdef\n")
    assert cli("convert", CHAT, "-o", key, "--key-file", key).code == 2
    assert cli("convert", CHAT, "-o", tmp_path / "out", "--key-file", key).code == 0
    before, after = (json.loads(cli("headroom", log, "--json").out) for log in (CHAT, tmp_path / "out"))
    assert (after["flat"], after["engine"]) == (before["flat"], before["engine"])


def test_a_pipe_in_a_terminal_shows_progress_and_starts_nothing_heavy(cli):
    expected = json.loads(cli("headroom", CHAT, "--json").out)
    packed = gzip.compress(CHAT.read_bytes())
    program = (
        "import atexit, sys; from cachecliff.cli import main; "
        "heavy = {'pandas', 'matplotlib', 'pyarrow', 'scipy.linalg', 'jinja2'}; "
        "atexit.register(lambda: print('heavy:', heavy & set(sys.modules), file=sys.stderr)); main()"
    )
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", program, "headroom", "-", "--json"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal}
    with subprocess.Popen(command, env=os.environ | {"TERM": "xterm"}, **pipes) as child:
        os.close(terminal)
        child.stdin.write(packed)
        child.stdin.close()
        shown = ""
        # A terminal ends with an error, not with an empty read.
        with suppress(OSError), os.fdopen(screen, errors="replace") as output:
            for line in output:
                shown += line
        answer = json.load(child.stdout)
    assert answer["flat"] == expected["flat"]
    assert answer["sources"][0]["sha256"] == hashlib.sha256(packed).hexdigest()
    assert f"{answer['requests']} requests" in shown
    assert "heavy: set()" in shown


def test_the_page_holds_the_numbers_of_the_command_line(cli, tmp_path):
    log, flags = write(tmp_path / "<script>.jsonl", CHAT.read_bytes()), ("--regroup", 1024, "--json")
    assert (
        json.loads(cli("headroom", log, *flags, "--report", tmp_path / "page.html").out)["block_tokens"]
        == 1024
    )
    page = (tmp_path / "page.html").read_text()
    assert "&lt;script&gt;.jsonl" in page
    assert "<script>.jsonl" not in page
    controls = re.findall(r"<code>(--\w+) (\w+)</code></td><td>(.*?)</td>", page)
    assert {flag for flag, _, _ in controls} == {"--regroup", "--requests", "--order", "--interleave"}
    for flag, setting, shown in controls:
        assert (
            f"{json.loads(cli('headroom', log, *flags, flag, setting).out)['engine']['headroom_pp']:.3f}"
            == shown
        )


def test_the_page_of_a_log_with_one_request_and_no_gpu_cache(cli, tmp_path):
    log = write(tmp_path / "log", [{"input_ids": [1] * 16}])
    assert cli("headroom", log, "--gpu-blocks", 0, "--report", tmp_path / "page.html").code == 0
    assert "No prompt repeats" in (tmp_path / "page.html").read_text()


def test_no_headroom_has_no_capacity_that_captures_it(cli):
    example = Path(__file__).parents[2] / "resources/examples/chat.jsonl"
    lines = cli("headroom", example, "--gpu-tokens", 10**9).out.splitlines()
    assert [line.split()[-2:] for line in lines if line.startswith("Tokens of cache")] == [["–", "–"]] * 3
