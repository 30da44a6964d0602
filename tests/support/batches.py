"""Builds the input of batches, and reads their results."""

import json

from tests.support.server import wait_until

COMPLETIONS = "/v1/completions"


def make_line(custom_id, url=COMPLETIONS, **body):
    defaults = {"prompt": f"Say {custom_id}", "max_tokens": 2, "temperature": 0}
    body = {"model": "m"} | (defaults if url == COMPLETIONS else {}) | body
    return json.dumps({"custom_id": str(custom_id), "method": "POST", "url": url, "body": body})


def make_lines(count, **body):
    return [make_line(index, **body) for index in range(count)]


def encode_lines(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def create_batch(client, content, endpoint=COMPLETIONS, **options):
    """`content` is the input file, or a list of its lines."""
    data = content if isinstance(content, bytes) else encode_lines(content)
    file = client.files.create(file=("input.jsonl", data), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


def wait_for_batch(client, batch, condition=None, timeout=120):
    """Return the batch once it has ended or `condition` is true of it."""

    def get_matching_batch():
        latest = client.batches.retrieve(batch.id)
        has_ended = latest.status in ("completed", "failed", "expired", "cancelled")
        return (has_ended or (condition and condition(latest))) and latest

    return wait_until(get_matching_batch, timeout)


def wait_for_progress(client, batch, completed_count=1):
    batch = wait_for_batch(client, batch, lambda b: b.request_counts.completed >= completed_count)
    assert batch.status == "in_progress"
    return batch


def read_records(client, file_id):
    """Return the records of a result file, which may be None, in the order of the input."""
    lines = client.files.content(file_id).content.splitlines() if file_id else []
    return sorted(map(json.loads, lines), key=lambda record: record["line"])


def assert_answered_once(client, batch, count):
    """Wait for a batch of `make_lines(count)`, and return its records."""
    batch = wait_for_batch(client, batch)
    assert (batch.status, batch.errors, batch.error_file_id) == ("completed", None, None)
    assert batch.request_counts.to_dict() == {"total": count, "completed": count, "failed": 0}
    records = read_records(client, batch.output_file_id)
    assert [record["custom_id"] for record in records] == list(map(str, range(count)))
    usages = [record["response"]["body"]["usage"] for record in records]
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    return records
