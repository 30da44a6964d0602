"""The scripts of bench/abuse, on a tiny model and without their timing measurements."""

import resource

from bench.abuse import server_under_test
from bench.abuse.soak import run_soak
from bench.abuse.storm import run_storm
from tiercel.settings import MIB


def test_thousand_misbehaving_clients_leak_nothing(tiny_model):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))  # a login shell's default
    try:
        with server_under_test.start_server(
            f"m={tiny_model}", "--tls", "--context", "256", "--kv-mib", "8"
        ) as server:
            result = run_storm(server, stream_count=1000, max_tokens=8, ramp_seconds=5)
            log = server.log.read_text()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert result.failures == []
    assert result.outcomes.total() == 1200
    assert max((result.memory_peak - result.memory_before).values()) < 256 * MIB
    assert "Traceback" not in log


def test_mixed_concurrent_requests_leak_nothing(tiny_model):
    with server_under_test.start_server(f"m={tiny_model}") as server:
        assert run_soak(server, seconds=2, user_count=4, pause_seconds=0).failures == []
