# cython: language_level=3, boundscheck=False, wraparound=False
"""The api's per-token text path. server/tiercel/api/_sse.pyi documents it."""

from libcpp.string cimport string


cdef extern from "Python.h":
    const char* PyUnicode_AsUTF8AndSize(object, Py_ssize_t*) except NULL


cdef const char* HEX_DIGITS = b"0123456789abcdef"


cdef class TextFrame:
    cdef string prefix, suffix

    def __init__(self, bytes frame not None, bytes placeholder not None):
        self.prefix, self.suffix = frame.rsplit(placeholder, 1)

    def fill(self, str text not None):
        cdef Py_ssize_t size, index
        cdef const unsigned char* utf8 = <const unsigned char*>PyUnicode_AsUTF8AndSize(text, &size)
        cdef unsigned char byte
        cdef string frame
        frame.reserve(self.prefix.size() + 2 * size + self.suffix.size())
        frame.append(self.prefix)
        for index in range(size):
            byte = utf8[index]
            if byte == c'"' or byte == c'\\':
                frame.push_back(c'\\')
                frame.push_back(byte)
            elif byte == c'\n':
                frame.append(b"\\n")
            elif byte < 0x20:
                frame.append(b"\\u00")
                frame.push_back(HEX_DIGITS[byte >> 4])
                frame.push_back(HEX_DIGITS[byte & 15])
            else:
                frame.push_back(byte)
        frame.append(self.suffix)
        return <bytes>frame
