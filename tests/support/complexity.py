"""A measure of work that does not depend on the machine's load."""

import sys


def count_executed_lines(function):
    """Call `function`, and return the number of trace events that it causes."""
    line_count = 0

    def count_line(frame, event, argument):
        nonlocal line_count
        line_count += 1
        return count_line

    previous_tracer = sys.gettrace()
    sys.settrace(count_line)
    try:
        function()
    finally:
        sys.settrace(previous_tracer)
    return line_count
