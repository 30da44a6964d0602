# cython: language_level=3, boundscheck=False, wraparound=False
"""The node's per-token text processing. server/tiercel/node/_detokenizer.pyi documents it."""

from cpython.unicode cimport PyUnicode_DecodeUTF8Stateful
from libcpp.vector cimport vector


cdef class StopStrings:
    # Knuth-Morris-Pratt: failure_tables[i][n] is the number of characters of patterns[i] that
    # still match when n characters had matched and the next one does not.
    cdef vector[vector[Py_UCS4]] patterns
    cdef vector[vector[int]] failure_tables

    def __init__(self, strings):
        cdef vector[Py_UCS4] pattern
        cdef size_t index, length
        cdef Py_UCS4 character
        cdef int match_length
        for text in strings:
            if not text:
                continue
            pattern.clear()
            for character in <str?>text:
                pattern.push_back(character)
            index = self.patterns.size()
            self.patterns.push_back(pattern)
            self.failure_tables.push_back(vector[int](pattern.size() + 1, 0))
            match_length = 0
            for length in range(2, pattern.size() + 1):
                match_length = self.advance_match(index, match_length, pattern[length - 1])
                self.failure_tables[index][length] = match_length

    cdef inline int advance_match(self, size_t index, int match_length, Py_UCS4 character) noexcept:
        while match_length > 0 and self.patterns[index][match_length] != character:
            match_length = self.failure_tables[index][match_length]
        return match_length + (self.patterns[index][match_length] == character)


cdef class Detokenizer:
    cdef StopStrings stop_strings
    cdef vector[int] match_lengths  # by pattern
    cdef bytes undecoded_bytes
    cdef str buffered_text
    cdef readonly bint stopped
    cdef readonly str stop_string
    cdef readonly Py_ssize_t decoded_length, released_length

    def __init__(self, StopStrings stop_strings not None):
        self.stop_strings = stop_strings
        self.match_lengths.resize(stop_strings.patterns.size(), 0)
        self.undecoded_bytes = b""
        self.buffered_text = ""

    def push_bytes(self, bytes token_bytes not None):
        cdef Py_ssize_t consumed = 0
        if self.stopped:
            return ""
        if self.undecoded_bytes:
            token_bytes = self.undecoded_bytes + token_bytes
        text = PyUnicode_DecodeUTF8Stateful(token_bytes, len(token_bytes), "replace", &consumed)
        self.undecoded_bytes = token_bytes[consumed:]
        return self.release_text(text, False)

    def flush(self):
        if self.stopped:
            return ""
        text = self.undecoded_bytes.decode("utf-8", "replace")
        self.undecoded_bytes = b""
        return self.release_text(text, True)

    cdef str release_text(self, str text, bint final):
        cdef Py_ssize_t start = len(self.buffered_text), end, longest_match = start
        cdef size_t index
        cdef int stop_length = 0, match_length
        self.decoded_length += len(text)
        if start:
            text = self.buffered_text + text
        end = len(text)
        if not self.match_lengths.empty():
            for end in range(start + 1, len(text) + 1):
                longest_match = 0
                for index in range(self.match_lengths.size()):
                    match_length = self.stop_strings.advance_match(
                        index, self.match_lengths[index], text[end - 1]
                    )
                    self.match_lengths[index] = match_length
                    longest_match = max(longest_match, match_length)
                    if <size_t>match_length == self.stop_strings.patterns[index].size():
                        stop_length = max(stop_length, match_length)
                if stop_length:
                    break
        if stop_length:
            self.stopped = True
            self.stop_string = text[end - stop_length:end]
            end -= stop_length
        elif not final:
            end -= longest_match
        self.buffered_text = text[end:]
        self.released_length += end
        return text[:end]
