import pytest

from cachecliff import InputError, units


@pytest.mark.parametrize(
    ("parse", "typed", "value"),
    [
        (units.size_bytes, "800 GB", 800 * 10**9),
        (units.size_bytes, "800gb", 800 * 10**9),
        (units.size_bytes, "512GiB", 512 * 2**30),
        (units.size_bytes, "1.5 TB", 15 * 10**11),
        (units.size_bytes, "1,024 GB", 1024 * 10**9),
        (units.size_bytes, 0, 0),
        (units.bandwidth_bytes_per_s, "64 GB/s", 64e9),
        (units.bandwidth_bytes_per_s, "64GBps", 64e9),
        (units.bandwidth_bytes_per_s, "1 GiB/s", 2**30),
        (units.bandwidth_bytes_per_s, "400 Gb/s", 50e9),
        (units.bandwidth_bytes_per_s, "400Gbps", 50e9),
        (units.bandwidth_bytes_per_s, "400 Gbit/s", 50e9),
        (units.duration_s, "250 ns", 250e-9),
        (units.duration_s, "80µs", 80e-6),
        (units.duration_s, "5 min", 300),
        (units.rate_per_s, "3.8/s", 3.8),
        (units.rate_per_s, "120 requests per minute", 2),
        (units.rate_per_s, "3.8 RPS", 3.8),
        (units.flop_per_s, "989 TFLOPS", 989e12),
        (units.price_per_byte, "$80/TB", 80e-12),
        (units.price_per_byte, "$4 per GB", 4e-9),
        (units.price_per_byte, "4 EUR/GB", 4e-9),
        (units.price_per_byte, "$4k/TB", 4e-9),
        (units.count, "30K", 30_000),
        (units.count, "1.5k tokens", 1500),
        (units.count, "30,000", 30_000),
        (units.share, "95%", 0.95),
        (units.share, 0.95, 0.95),
    ],
)
def test_quantities_as_people_type_them(parse, typed, value):
    assert parse(typed) == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize(
    ("parse", "typed", "cause"),
    [
        (units.size_bytes, 800, "no unit"),
        (units.size_bytes, "-5 GB", "negative"),
        (units.size_bytes, "800G", "ambiguous"),
        (units.size_bytes, "800 Gb", "bits"),
        (units.size_bytes, "1,5 TB", "decimal comma"),
        (units.size_bytes, "64 GB/s", "unknown"),
        (units.size_bytes, "1e999 GB", "too large"),
        (units.size_bytes, float("nan"), "not a quantity"),
        (units.bandwidth_bytes_per_s, 64, "no unit"),
        (units.bandwidth_bytes_per_s, "64 GB", "unknown"),
        (units.bandwidth_bytes_per_s, "64 gb/s", "bits or bytes"),
        (units.bandwidth_bytes_per_s, "0 GB/s", "above zero"),
        (units.duration_s, 5, "no unit"),
        (units.rate_per_s, 3.8, "no unit"),
        (units.price_per_byte, 4, "no unit"),
        (units.price_per_byte, "8 cents/GB", "unknown"),
        (units.count, 30.000, "whole number"),
        (units.count, True, "not a quantity"),
        (units.share, 95, "more than the whole"),
    ],
)
def test_a_doubtful_quantity_is_refused(parse, typed, cause):
    with pytest.raises(InputError, match=cause):
        parse(typed)


@pytest.mark.parametrize("size", [1, 999, 1001, 149_422_080_001, 999_999_999_999])
def test_a_rounded_size_reads_back_as_itself(size):
    rounded = units.round_up(size)
    assert size <= rounded <= size * 1.01
    assert units.size_bytes(units.show_bytes(rounded)) == rounded
