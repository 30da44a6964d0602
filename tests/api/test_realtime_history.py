from hypothesis import given
from hypothesis import strategies as st

from tiercel.api.openai.items import Item
from tiercel.api.openai.realtime.history import History
from tiercel.rpc.generation import ChatMessage

EDITS = st.tuples(st.sampled_from(["append", "prepend", "insert", "delete"]), st.integers(0, 9))


@given(st.lists(EDITS))
def test_item_order_matches_reference_list(edits):
    history, expected = History(max_mib=1), []
    for number, (operation, index) in enumerate(edits):
        item, message = Item(id=str(number)), ChatMessage("user", str(number))
        if operation == "prepend":
            history.put_item(item, message, "root")
            expected.insert(0, item.id)
        elif operation == "append" or index >= len(expected):
            history.put_item(item, message)
            expected.append(item.id)
        elif operation == "insert":
            history.put_item(item, message, expected[index])
            expected.insert(index + 1, item.id)
        else:
            history.delete_item(expected.pop(index))
    assert [message.content for message in history.get_messages()] == expected
    assert list(map(history.get_previous_id, expected)) == [None, *expected][:-1]
