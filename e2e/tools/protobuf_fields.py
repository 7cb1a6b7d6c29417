#!/usr/bin/env python3
"""Prints the table of Kubernetes protobuf fields that the proxy decodes request bodies with.

    protobuf_fields.py PROGRAM... > src/k8s/built_in/fields.txt

Each PROGRAM is a 64-bit little-endian Linux Go program that links the Kubernetes API types. Their
field numbers, JSON names and types are read from its reflection data; it is never run. Name them
oldest first: where they disagree the last one wins, and the disagreement goes to stderr.

The committed table comes from these conda-forge packages, in this order:

    kubernetes-server 1.30.3, 1.31.4, 1.32.3, 1.33.4, 1.34.3    bin/kube-apiserver
    kubernetes-helm 4.1.3, 4.2.0                                bin/helm (the 1.35 and 1.36 types)

src/k8s/built_in/mod.rs describes the output.
"""

import argparse
import re
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

META = "k8s.io/apimachinery/pkg/apis/meta/v1"
API_PACKAGE = re.compile(
    r"k8s\.io/(?:api|(?:apimachinery|apiextensions-apiserver|kube-aggregator)/pkg/apis)"
    r"/(?P<folder>\w+)/(?P<version>v\d\w*)"
)
# Any other folder F holds the group F.k8s.io.
GROUPS = {
    "core": "",
    "apps": "apps",
    "autoscaling": "autoscaling",
    "batch": "batch",
    "extensions": "extensions",
    "policy": "policy",
    "apiserverinternal": "internal.apiserver.k8s.io",
    "flowcontrol": "flowcontrol.apiserver.k8s.io",
    "rbac": "rbac.authorization.k8s.io",
}
# Still linked, but no supported server takes them as the body of a write.
NEVER_WRITTEN = re.compile(
    r"(extensions|(admission|apidiscovery|imagepolicy)\.k8s\.io)/.*"
    r"|(apps|autoscaling|batch|api(extensions|registration)\.k8s\.io)/v\dbeta.*"
    r"|rbac\.authorization\.k8s\.io/v1(alpha|beta).*"
)
# Types with a JSON form of their own, which the decoder knows by these names.
LEAVES = {
    f"{META}.Time": "time",
    f"{META}.MicroTime": "microtime",
    f"{META}.Duration": "duration",
    f"{META}.FieldsV1": "json",
    "k8s.io/apimachinery/pkg/api/resource.Quantity": "quantity",
    "k8s.io/apimachinery/pkg/runtime.RawExtension": "json",
    "k8s.io/apimachinery/pkg/util/intstr.IntOrString": "intorstring",
    "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1.JSON": "json",
}
UNION_PREFIX = "JSONSchemaPropsOr"

# Go's reflect.Kind.
SCALARS = {1: "bool", 5: "int32", 6: "int64", 14: "double", 24: "string"}
BYTE, MAP, POINTER, SLICE, STRUCT = 8, 21, 22, 23, 25


class Program:
    """The memory image of an ELF file."""

    def __init__(self, path: Path):
        self.data = bytearray(path.read_bytes())
        if self.data[:6] != b"\x7fELF\x02\x01":
            raise SystemExit(f"{path} is not a 64-bit little-endian ELF file")
        (start,) = struct.unpack_from("<Q", self.data, 0x28)
        size, count, names = struct.unpack_from("<HHH", self.data, 0x3A)
        headers = [struct.unpack_from("<IIQQQQ", self.data, start + size * i) for i in range(count)]
        self.sections: dict[str, tuple[int, int, int]] = {}
        for name, _, _, address, offset, length in headers:
            at = headers[names][4] + name
            if address:
                self.sections[self.data[at : self.data.index(0, at)].decode()] = address, offset, length
        # A position-independent program keeps its types apart, with the pointers left to the loader.
        prefix = ".data.rel.ro" if ".data.rel.ro.typelink" in self.sections else ""
        if prefix:
            for address, _, target in struct.iter_unpack("<QQQ", self.section(".rela")):
                struct.pack_into("<Q", self.data, self.offset(address), target)
        self.types = self.sections[prefix or ".rodata"][0]
        self.links = self.section(f"{prefix}.typelink")

    def section(self, name: str) -> bytes:
        _, offset, length = self.sections[name]
        return bytes(self.data[offset : offset + length])

    def offset(self, address: int) -> int:
        for start, offset, length in self.sections.values():
            if start <= address < start + length:
                return offset + address - start
        raise SystemExit(f"address {address:#x} is in no section")

    def number(self, layout: str, address: int) -> int:
        return int(struct.unpack_from(f"<{layout}", self.data, self.offset(address))[0])

    def name(self, address: int) -> tuple[str, str, bool]:
        """A Go name record: the name, its struct tag and whether the field is embedded."""
        at = self.offset(address)
        flags = self.data[at]
        name, at = self._text(at + 1)
        return name, self._text(at)[0] if flags & 2 else "", bool(flags & 8)

    def _text(self, at: int) -> tuple[str, int]:
        length = shift = 0
        while True:
            byte, at = self.data[at], at + 1
            length, shift = length | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return self.data[at : at + length].decode(), at + length

    def structs(self) -> Iterator["GoType"]:
        for (link,) in struct.iter_unpack("<i", self.links):
            pointer = GoType(self, self.types + link)
            if pointer.kind == POINTER and pointer.element.kind == STRUCT:
                yield pointer.element


@dataclass(frozen=True)
class GoType:
    """A type descriptor of the Go runtime."""

    program: Program
    address: int

    @property
    def kind(self) -> int:
        return self.program.number("B", self.address + 23) & 0x1F

    @property
    def element(self) -> "GoType":
        at = self.address + (56 if self.kind == MAP else 48)
        return GoType(self.program, self.program.number("Q", at))

    @property
    def name(self) -> str:
        return self._name_at(self.address + 40).rpartition(".")[2]

    @property
    def package(self) -> str:
        return self._name_at(self._extra) if self._extra else ""

    @property
    def path(self) -> str:
        return f"{self.package}.{self.name}"

    @property
    def _extra(self) -> int:
        """Where the package and methods of a struct, slice or pointer are, or 0."""
        if self.kind not in (STRUCT, SLICE, POINTER) or not self.program.number("B", self.address + 20) & 1:
            return 0
        return self.address + (80 if self.kind == STRUCT else 56)

    def _name_at(self, address: int) -> str:
        return self.program.name(self.program.types + self.program.number("i", address))[0]

    def has_method(self, name: str) -> bool:
        """Whether the method has a value receiver of this type."""
        if not self._extra:
            return False
        first = self._extra + self.program.number("I", self._extra + 8)
        count = self.program.number("H", self._extra + 4)
        return any(self._name_at(first + 16 * i) == name for i in range(count))

    def members(self) -> Iterator[tuple[str, dict[str, str], bool, "GoType"]]:
        first = self.program.number("Q", self.address + 56)
        for i in range(self.program.number("Q", self.address + 64)):
            name, tag, embedded = self.program.name(self.program.number("Q", first + 24 * i))
            member = GoType(self.program, self.program.number("Q", first + 24 * i + 8))
            yield name, dict(re.findall(r'(\w+):"([^"]*)"', tag)), embedded, member


@dataclass(frozen=True)
class Field:
    name: str
    shape: str
    type: str
    omit: bool


@dataclass
class Message:
    role: str
    fields: dict[int, Field]


Table = dict[tuple[str, str], Message]


def api_version(go: GoType) -> str | None:
    found = API_PACKAGE.fullmatch(go.package)
    if not found:
        return None
    group = GROUPS.get(found["folder"], f"{found['folder']}.k8s.io")
    return f"{group}/{found['version']}".lstrip("/")


def is_kind(go: GoType) -> bool:
    embedded = {member.path for _, _, is_embedded, member in go.members() if is_embedded}
    return go.path == f"{META}.DeleteOptions" or {f"{META}.TypeMeta", f"{META}.ObjectMeta"} <= embedded


def leaf(go: GoType) -> str | None:
    if go.kind == SLICE and go.element.kind == BYTE:
        return "bytes"
    # A list with its own encoder travels wrapped in a message.
    if go.kind == SLICE and go.has_method("Marshal") and SCALARS.get(go.element.kind) == "string":
        return "strings"
    return LEAVES.get(go.path) if go.kind == STRUCT else SCALARS.get(go.kind)


def add_message(table: Table, go: GoType) -> tuple[str, str]:
    version = api_version(go)
    union = go.name.startswith(UNION_PREFIX)
    if go.kind != STRUCT or not version or (go.has_method("MarshalJSON") and not union):
        raise SystemExit(f"{go.path} (Go kind {go.kind}) needs a decoder of its own")
    key = version, go.name
    if key in table:
        return key
    message = table[key] = Message("union" if union else "kind" if is_kind(go) else "message", {})
    for go_name, tags, embedded, member in go.members():
        if member.path == f"{META}.TypeMeta" and "protobuf" not in tags:
            continue
        name, *options = tags.get("json", "").split(",")
        if "," not in tags.get("protobuf", "") or name == "-":
            print(f"{go.path}.{go_name} is not in both encodings: {tags}", file=sys.stderr)
            continue
        number = int(tags["protobuf"].split(",")[1])
        if number in message.fields or (member.path == f"{META}.ObjectMeta" and is_kind(go) and number != 1):
            raise SystemExit(f"{go.path}.{go_name} has the unexpected number {number}")
        omit = "omitzero" in options or ("omitempty" in options and member.kind != STRUCT)
        shape = "" if leaf(member) else {POINTER: "*", SLICE: "[]", MAP: "{}"}.get(member.kind, "")
        item = member.element if shape else member
        item = item.element if item.kind == POINTER else item
        type_name = leaf(item) or ".".join(add_message(table, item)).removeprefix(f"{version}.")
        message.fields[number] = Field(name or ("-" if embedded else go_name), shape, type_name, omit)
    return key


def read_table(path: Path) -> Table:
    table: Table = {}
    for go in Program(path).structs():
        version = api_version(go)
        if version and not NEVER_WRITTEN.fullmatch(version) and is_kind(go):
            add_message(table, go)
    if not table:
        raise SystemExit(f"{path} holds no Kubernetes types")
    return table


def merge(table: Table, newer: Table) -> None:
    for key, message in newer.items():
        older = table.get(key, message).fields
        for number in sorted(older.keys() | message.fields.keys()):
            old, new = older.get(number), message.fields.get(number)
            if not (old and new):
                # A strict server that lacks the field would refuse even its zero value.
                message.fields[number] = replace(new or older[number], omit=True)
                continue
            if (old.name, old.shape, old.type) != (new.name, new.shape, new.type):
                print(f"{'.'.join(key)} {number}: {old} became {new}", file=sys.stderr)
            message.fields[number] = replace(new, omit=old.omit or new.omit)
        table[key] = message


def lines(table: Table) -> Iterator[str]:
    yield "# Generated by e2e/tools/protobuf_fields.py. Do not edit."
    for (version, name), message in sorted(table.items()):
        yield f"\n{message.role} {version}.{name}"
        for number, field in sorted(message.fields.items()):
            yield f"{number} {field.name}{'?' if field.omit else ''} {field.shape}{field.type}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("programs", metavar="PROGRAM", type=Path, nargs="+")
    table: Table = {}
    for path in parser.parse_args().programs:
        merge(table, read_table(path))
    print("\n".join(lines(table)))


if __name__ == "__main__":
    main()
