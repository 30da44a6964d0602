import pytest

from tiercel.coordinator.audit_writer import AuditWriter
from tiercel.rpc.common import Usage
from tiercel.rpc.nodes import ReportCompletion, TokenTiming
from tiercel.settings import Settings
from tiercel.store import audit
from tiercel.store.database import Database


@pytest.fixture
def database(tmp_path):
    database = Database(Settings(home=str(tmp_path)))
    yield database
    database.close()


def make_record(**fields):
    return audit.AuditRecord(request_id="a", started=1, server="s", client="", route="", **fields)


def save_and_read_record(database, writer, active_request_ids=()):
    with database.begin_write() as connection:
        writer.save_records(connection, active_request_ids)
        record = audit.find_record(connection, "a")
    writer.clear_staged()
    return record


def test_staged_record_survives_rollback(database):
    writer = AuditWriter()
    writer.stage_record(make_record())

    def save_then_fail():
        with database.begin_write() as connection:
            writer.save_records(connection, ())
            raise InterruptedError

    with pytest.raises(InterruptedError):
        save_then_fail()
    assert save_and_read_record(database, AuditWriter()) is None
    assert save_and_read_record(database, writer).outcome == "running"


@pytest.mark.parametrize(
    ("outcome", "active_request_ids", "expected"),
    [
        ("running", (), ("ok", 2)),
        ("lost", (), ("ok", 2)),
        ("cancelled", (), ("cancelled", None)),
        ("running", ("a",), ("running", None)),
    ],
)
def test_late_completion_updates_only_orphaned_record(
    database, outcome, active_request_ids, expected
):
    writer = AuditWriter()
    writer.stage_record(make_record(outcome=outcome))
    save_and_read_record(database, writer)
    writer.stage_late_completion(ReportCompletion("a", "id", Usage(1, 0, 2), None, TokenTiming()))
    record = save_and_read_record(database, writer, active_request_ids)
    assert (record.outcome, record.output_tokens) == expected
