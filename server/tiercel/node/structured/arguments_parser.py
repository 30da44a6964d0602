"""Incrementally converts the arguments of one tool call to JSON."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable

from tiercel.node.structured.argument_syntax import (
    PYTHON_CONSTANTS,
    LiteralSyntax,
    TaggedSyntax,
    escape_json_string,
    format_json,
)
from tiercel.node.structured.tagged_values import TaggedValue

_JSON_SYNTAX = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_LITERAL_PUNCTUATION = re.compile(r"[:=,{}\[\]()]")
_ESCAPE_OR_QUOTE = re.compile(r"""\\.?|['"]""", re.DOTALL)


class ArgumentsParser(ABC):
    """A state machine. A state consumes a prefix of the buffer, and returns whether to continue."""

    def __init__(self, state: Callable[[], bool], json_prefix: str) -> None:
        self.is_closed = False
        self._state, self._output = state, [json_prefix]
        self._buffer, self._offset = "", 0
        self._in_string, self._bracket_depth = False, 0

    def parse_prefix(self, text: str) -> tuple[str, str]:
        """Return the JSON for a prefix of `text`, and the remainder, to be passed again."""
        self._buffer, self._offset = text, 0
        while not self.is_closed and self._offset < len(text) and self._state():
            pass
        output, self._output = "".join(self._output), []
        return output, text[self._offset :]

    @abstractmethod
    def _parse_member(self) -> bool:
        """The initial state."""

    def _consume_to(self, end: int) -> str:
        start, self._offset = self._offset, end
        return self._buffer[start:end]

    def _consume_through(self, marker: str) -> tuple[str, bool]:
        """Return the text that cannot be part of `marker`, and whether `marker` was consumed."""
        if (start := self._buffer.find(marker, self._offset)) >= 0:
            return self._consume_to(start + len(marker)).removesuffix(marker), True
        end = max(self._offset, len(self._buffer) - len(marker) + 1)
        while not marker.startswith(self._buffer[end:]):
            end += 1
        return self._consume_to(end), False

    def _copy_json_container(self) -> bool:
        """Copy a JSON array or object to the output, and return whether it has ended."""
        end, has_ended = len(self._buffer), False
        for match in _JSON_SYNTAX.finditer(self._buffer, self._offset):
            if match[0] == "\\":  # The escaped character has not arrived yet.
                end = match.start()
            elif match[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._bracket_depth += 1 if match[0] in "{[" else -1
                if has_ended := self._bracket_depth == 0:
                    end = match.end()
                    break
        self._output.append(self._consume_to(end))
        return has_ended

    def _copy_verbatim_string(self, delimiter: str) -> bool:
        """Copy a string's content and closing quote to the output. Return whether it has ended."""
        text, has_ended = self._consume_through(delimiter)
        self._output.append(escape_json_string(text) + '"' * has_ended)
        return has_ended


class JsonArgumentsParser(ArgumentsParser):
    def __init__(self) -> None:
        super().__init__(self._parse_member, "")

    def _parse_member(self) -> bool:
        self.is_closed = self._copy_json_container()
        return False


class TaggedArgumentsParser(ArgumentsParser):
    def __init__(self, syntax: TaggedSyntax, values: dict[str | None, TaggedValue]) -> None:
        """`values` is the result of `collect_tagged_values` for the called tool."""
        super().__init__(self._parse_member, "{")
        self._syntax, self._values = syntax, values
        self._tag_pattern = re.compile(
            f"{re.escape(syntax.key_prefix)}|{re.escape(syntax.terminator)}"
        )
        self._member_count = 0
        self._value, self._value_text = TaggedValue(), ""

    def _parse_member(self) -> bool:
        if not (match := self._tag_pattern.search(self._buffer, self._offset)):
            return False
        self._offset, self._state = match.end(), self._parse_key
        if match[0] == self._syntax.terminator:
            self._output.append("}")
            self.is_closed = True
        return True

    def _parse_key(self) -> bool:
        if self._buffer.find(self._syntax.key_suffix, self._offset) < 0:
            return False
        key, _ = self._consume_through(self._syntax.key_suffix)
        self._output.append(f"{', ' if self._member_count else ''}{format_json(key)}: ")
        self._member_count += 1
        self._value = self._values.get(key) or self._values.get(None) or TaggedValue()
        self._value_text, self._state = "", self._parse_value_start
        return True

    def _parse_value_start(self) -> bool:
        is_container = self._buffer.startswith(self._value.opening_brackets, self._offset)
        self._state = self._parse_container if is_container else self._parse_ambiguous_value
        return True

    def _parse_container(self) -> bool:
        if has_ended := self._copy_json_container():
            self._state = self._parse_member
        return has_ended

    def _parse_ambiguous_value(self) -> bool:
        """Buffer a value until it ends, or until it can only be a string."""
        text, has_ended = self._consume_through(self._syntax.value_suffix)
        self._value_text += text
        if has_ended:
            self._output.append(self._value.convert_to_json(self._value_text))
            self._state = self._parse_member
        elif self._value.is_string_prefix(self._value_text):
            self._output.append('"' + escape_json_string(self._value_text))
            self._state = self._parse_string
        return has_ended

    def _parse_string(self) -> bool:
        if has_ended := self._copy_verbatim_string(self._syntax.value_suffix):
            self._state = self._parse_member
        return has_ended


class LiteralArgumentsParser(ArgumentsParser):
    def __init__(self, syntax: LiteralSyntax) -> None:
        super().__init__(self._parse_member, "{")
        self._syntax, self._quote = syntax, ""
        self._closing_brackets = ["}"]  # of the enclosing JSON containers
        self._expects_key = True
        self._scanned_length = 0  # of an incomplete bare word, which is passed again

    def _parse_member(self) -> bool:
        """Consume one space, punctuation character, opening quote or bare word."""
        buffer, offset = self._buffer, self._offset
        scanned_length, self._scanned_length = self._scanned_length, 0
        for quote in self._syntax.quotes:
            if buffer.startswith(quote, offset):
                self._offset += len(quote)
                self._quote, self._state = quote, self._parse_string
                self._output.append('"')
                return True
        if buffer[offset] == " ":
            self._offset += 1
            return True
        if not (match := _LITERAL_PUNCTUATION.search(buffer, offset + scanned_length)):
            self._scanned_length = len(buffer) - offset
            return False
        if match.start() == offset:
            self._convert_punctuation(self._consume_to(match.end()))
        elif self._expects_key:
            self._output.append(format_json(self._consume_to(match.start())))
        else:
            word = self._consume_to(match.start())
            self._output.append(PYTHON_CONSTANTS.get(word, word))
        return True

    def _convert_punctuation(self, character: str) -> None:
        self._expects_key = character == "{"
        if character in ":=":
            self._output.append(": ")
        elif character == ",":
            self._output.append(", ")
            self._expects_key = self._closing_brackets[-1] == "}"
        elif character in "{[":
            self._output.append(character)
            self._closing_brackets.append("}" if character == "{" else "]")
        else:
            self._output.append(self._closing_brackets.pop())
            self.is_closed = not self._closing_brackets

    def _parse_string(self) -> bool:
        if self._syntax.has_escapes:
            has_ended = self._copy_escaped_string()
        else:
            has_ended = self._copy_verbatim_string(self._quote)
        if has_ended:
            self._state = self._parse_member
        return has_ended

    def _copy_escaped_string(self) -> bool:
        for match in _ESCAPE_OR_QUOTE.finditer(self._buffer, self._offset):
            self._output.append(escape_json_string(self._consume_to(match.start())))
            if match[0] == "\\":  # The escaped character has not arrived yet.
                return False
            self._offset = match.end()
            if match[0] == self._quote:
                self._output.append('"')
                return True
            # JSON has the same escape sequences, except for \'.
            self._output.append({"\\'": "'", '"': '\\"'}.get(match[0], match[0]))
        self._output.append(escape_json_string(self._consume_to(len(self._buffer))))
        return False
