import pytest

from tiercel.coordinator.activity import INTERVAL_COUNT, ActivityHistory
from tiercel.rpc.nodes import TokenTiming
from tiercel.store.audit import AuditRecord


def record_request(history, started, first_token_at, ended, output_tokens):
    record = AuditRecord(request_id="r", started=started, server="", client="", route="")
    record.output_tokens = output_tokens
    history.record_timing(record, first_token_at, TokenTiming())
    history.record_request(record, ended)


def test_output_tokens_are_spread_over_generation_time():
    record_request(history := ActivityHistory(), 996, 1001, 1006, 50)
    intervals = history.get_server_activity(1006).intervals[-5:]
    assert [interval.output_tokens for interval in intervals] == pytest.approx([0, 10, 20, 20, 0])
    assert [interval.first_token_seconds for interval in intervals] == [0, 5, 0, 0, 0]


def test_request_longer_than_window_keeps_its_token_rate():
    history = ActivityHistory()
    for ended in (10_001, 10_001):
        record_request(history, 0, 1, ended, 10_000)
    closed_intervals = history.get_server_activity(10_001).intervals[:-1]
    assert [interval.output_tokens for interval in closed_intervals] == pytest.approx(
        [4] * (INTERVAL_COUNT - 1)
    )


def test_running_request_is_counted_once_and_only_for_its_key():
    history = ActivityHistory()
    record = AuditRecord(request_id="r", started=999, server="", client="", route="", key_id=1)
    for now, output_tokens in [(1000, 0), (1001, 10), (1002, 30)]:
        history.record_progress(record, output_tokens, now)
    for activity in (history.get_server_activity(1002), history.get_key_activity(1, 1002)):
        assert (activity.output_tokens_per_second, activity.intervals[-2].output_tokens) == (20, 30)
    assert history.get_key_activity(2, 1002).output_tokens_per_second == 0

    record.output_tokens = 35
    history.record_timing(record, 1000, TokenTiming())
    history.record_request(record, 1003)
    activity = history.get_server_activity(1003)
    assert [interval.output_tokens for interval in activity.intervals[-3:]] == [0, 30, 5]
    assert activity.output_tokens_per_second == 0
