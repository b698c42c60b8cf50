"""Read the small files that people write by hand: YAML documents and tables."""

import io
import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from cachecliff.decoding import ZIP_MAGIC, as_text, find_sheet, find_workbook_sheet, read_bytes, read_text
from cachecliff.errors import InputError

HEADER_WITHIN_LINES = 1_000
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 200_000


class _StrictLoader(yaml.SafeLoader):
    """PyYAML keeps the last of two equal keys without a word, and expands aliases without limit."""

    def construct_document(self, node: yaml.Node) -> Any:
        pending, seen = [(node, 0)], 0
        while pending:
            current, depth = pending.pop()
            seen += 1
            if depth > MAX_YAML_DEPTH or seen > MAX_YAML_VALUES:
                raise RecursionError
            if isinstance(current, yaml.MappingNode):
                self._refuse_repeated_keys(current)
                pending += [(child, depth + 1) for pair in current.value for child in pair]
            elif isinstance(current, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in current.value]
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        # YAML 1.1 would read 0600 as octal 384, and 1:30 as 90.
        if node.tag.endswith((":int", ":float")) and re.fullmatch(r"[-+]?0[\d_]+|.*:.*", str(node.value)):
            return node.value
        return super().construct_object(node, deep)

    @staticmethod
    def _refuse_repeated_keys(node: yaml.MappingNode) -> None:
        keys: set[Hashable] = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in keys:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                keys.add(key.value)


def read_yaml(path: Path) -> dict[str, Any]:
    """A YAML or JSON mapping. An empty file is an empty mapping."""
    try:
        document = yaml.load(read_text(path), _StrictLoader)
    except RecursionError as error:
        limits = f"{MAX_YAML_DEPTH} levels or {MAX_YAML_VALUES:,} values"
        raise InputError(f"{path}: past the limit of {limits}.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML: {error}.") from error
    if not isinstance(document, dict | None):
        raise InputError(f"{path}: expected `key: value` lines at the top level.")
    return document or {}


@dataclass(frozen=True)
class Row:
    """A table row that knows its place, so that an error can name it."""

    path: Path
    line: int
    cells: dict[str, str]
    separator: str

    def error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line}: {cause}")

    def text(self, column: str) -> str:
        if not (cell := self.cells.get(column, "")):
            raise self.error(f"{column} is empty. Fill it in or remove the row.")
        return cell

    def number(self, column: str) -> float:
        cell = self.text(column)
        # 1,234 is a thousand or a fraction; so is 1.234 in a file from a locale that separates with semicolons.
        marks = ",." if self.separator == ";" else ","
        if re.fullmatch(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}", cell):
            raise self.error(
                f"{column} {cell!r} is ambiguous. Use commas between cells and no digit grouping."
            )
        try:
            value = float(cell.replace(",", "."))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise self.error(f"{column} is {cell!r}. Write a plain number, such as 0.25.")
        return value


def _column_name(cell: str) -> str:
    return re.sub(r"[\W_]+", "_", cell.lower()).strip("_")


def read_table(path: Path, columns: Sequence[str]) -> list[Row]:
    """The rows under the first line that names all `columns`. Empty rows and `#` comments are passed over."""

    def score(cells: list[str]) -> int:
        return set(columns) <= set(map(_column_name, cells))

    content = read_bytes(path)
    if content.startswith(ZIP_MAGIC):
        sheet = find_workbook_sheet(io.BytesIO(content), path, score, HEADER_WITHIN_LINES)
    else:
        sheet = find_sheet(io.StringIO(as_text(content, path), newline=""), path, score, HEADER_WITHIN_LINES)
    if sheet is None:
        raise InputError(f"{path}: no line is a header with the columns {', '.join(columns)}.")
    names, rows = list(map(_column_name, sheet.header)), []
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise InputError(
            f"{path}, line {sheet.header_line}: two columns are named {repeated[0]}. Remove one."
        )
    for line, raw in sheet.rows:
        cells = [cell.strip() for cell in raw]
        row = Row(path, line, dict(zip(names, cells, strict=False)), sheet.separator)
        if not cells:
            raise row.error("not valid CSV: it ends inside its quotes. Close them.")
        # A spreadsheet's #N/A or #REF! is no comment.
        if re.match(r"#(?![A-Z]+[/!?])", cells[0]):
            continue
        if any(cells[len(names) :]):
            raise row.error(
                f"more cells than the header's {len(names)}. Quote a cell that holds {sheet.separator!r}."
            )
        rows.append(row)
    if not rows:
        raise InputError(f"{path}: there are no rows under the header.")
    return rows
