"""A ZIP archive of XML parts, as Office Open XML and OpenDocument use, that can be edited."""

import io
import posixpath
import re
import zipfile
from typing import NamedTuple
from urllib.parse import unquote

from lxml import etree

from tiercel.documents import MAX_MEMORY_BYTES
from tiercel.documents.errors import create_corrupt_error, create_encrypted_error

Element = etree._Element
_MAX_PART_BYTES = 2**27
_BINARY_DIRECTORY = re.compile(r"(^|/)(media|embeddings|Pictures)/")


class Relationship(NamedTuple):
    kind: str  # the last segment of its type's URI
    path: str  # of its target in the package


class Package:
    def __init__(self, data: bytes, format_name: str) -> None:
        """`format_name` names the file in error messages."""
        self.format_name = format_name
        try:
            self._archive = zipfile.ZipFile(io.BytesIO(data))
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise create_corrupt_error(format_name, error) from None
        members = self._archive.infolist()
        if any(member.flag_bits & 1 for member in members):
            raise create_encrypted_error("archive")
        if sum(member.file_size for member in members) > MAX_MEMORY_BYTES:
            raise MemoryError
        self.paths = {member.filename for member in members}
        self._roots: dict[str, Element] = {}

    def read_part(self, path: str) -> bytes:
        if path not in self.paths:
            raise create_corrupt_error(self.format_name, f"it has no part {path!r}")
        if self._archive.getinfo(path).file_size > _MAX_PART_BYTES:
            raise MemoryError
        try:
            return self._archive.read(path)
        except MemoryError:
            raise
        except Exception as error:  # Each compression method has its own exception.
            raise create_corrupt_error(self.format_name, error) from None

    def load_xml(self, path: str) -> Element:
        """Return the root of a part. `serialize_package` includes any changes to it."""
        if path not in self._roots:
            parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
            try:
                self._roots[path] = etree.fromstring(self.read_part(path), parser)
            except etree.XMLSyntaxError as error:
                raise create_corrupt_error(self.format_name, f"{path}: {error.msg}") from None
        return self._roots[path]

    def read_relationships(self, path: str) -> dict[str, Relationship]:
        """Return the relationships from the part `path` to other parts, by id. "" is the root."""
        directory, name = posixpath.split(path)
        if (index_path := posixpath.join(directory, "_rels", f"{name}.rels")) not in self.paths:
            return {}
        return {
            item.get("Id", ""): Relationship(
                item.get("Type", "").rpartition("/")[2],
                posixpath.normpath(
                    posixpath.join(directory, unquote(item.get("Target", "")))
                ).lstrip("/"),
            )
            for item in self.load_xml(index_path).iter("{*}Relationship")
            if item.get("TargetMode") != "External"
        }

    def list_related_paths(self, path: str, *kinds: str) -> list[str]:
        """Return the existing parts to which `path` has a relationship of one of `kinds`."""
        targets = (
            item.path for item in self.read_relationships(path).values() if item.kind in kinds
        )
        return [target for target in dict.fromkeys(targets) if target in self.paths]

    def serialize_package(self) -> bytes:
        """Return the edited archive. Images and embedded objects are reduced to one byte."""
        with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
            for path in sorted(self.paths):
                if path in self._roots:
                    archive.writestr(path, etree.tostring(self._roots.pop(path), encoding="UTF-8"))
                elif not path.endswith("/"):
                    is_binary = _BINARY_DIRECTORY.search(path)
                    archive.writestr(path, b"\0" if is_binary else self.read_part(path))
        return file.getvalue()


# Names are matched without their namespace, which differs between strict and transitional files.


def get_name(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def get_attribute(element: Element | None, name: str, default: str = "") -> str:
    for key, value in element.items() if element is not None else ():
        if key.rpartition("}")[2] == name:
            return value
    return default


def get_relationship_id(element: Element) -> str:
    return next((value for key, value in element.items() if key.endswith("}id")), "")


def is_true(value: str | None) -> bool:
    return value in ("1", "true", "on")


def create_element(model: Element, path: str, text: str | None = None) -> Element:
    """Return nested elements, such as "p/r/t", in the namespace of `model`. The last has `text`."""
    namespace = str(model.tag).removesuffix(get_name(model))
    first_name, *names = path.split("/")
    root = innermost = model.makeelement(namespace + first_name)
    for name in names:
        innermost = etree.SubElement(innermost, namespace + name)
    innermost.text = text
    return root


def replace_element(element: Element, text: str = "") -> None:
    """Replace `element` with `text`. lxml's own removal would also remove the text after it."""
    parent, previous = element.getparent(), element.getprevious()
    assert parent is not None
    if text := text + (element.tail or ""):
        if previous is None:
            parent.text = (parent.text or "") + text
        else:
            previous.tail = (previous.tail or "") + text
    parent.remove(element)


def join_text(element: Element, paragraph_name: str = "p", text_name: str = "t") -> str:
    """Return the content of the `text_name` elements in `element`, with a space per paragraph."""
    names = ("{*}" + name for name in (paragraph_name, text_name, "tab", "br"))
    return "".join(
        item.text or "" if get_name(item) == text_name else " " for item in element.iter(*names)
    )
