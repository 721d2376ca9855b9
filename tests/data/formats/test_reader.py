import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pepo_rl.data.formats import arrow_files, json_files, tables, text_files
from pepo_rl.data.formats.reader import read_rows
from pepo_rl.data.rows.columns import find_answer
from pepo_rl.errors import UserError

ROWS = [
    {"question": 'José\'s "5 × 5", please; thanks', "answer": "025"},
    {"question": "Halve one.\nBe exact.", "answer": "1/2"},
    {"question": "Which roots?", "answer": "None"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path):
    return read_rows(path, (), lambda remark: None)


def table(delimiter=","):
    cells = [
        ["question", "answer"],
        *(['"' + r["question"].replace('"', '""') + '"', r["answer"]] for r in ROWS),
    ]
    return "".join(delimiter.join(row) + "\n" for row in cells)


FORMS = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "no_suffix": JSONL,
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=2),
    "in_turn.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": table(),
    "semicolons.csv": "sep=;\n" + table(";"),
    "a.tsv": table("\t"),
    "excel.txt": table("\t"),
    "title.csv": "Problems, week 3\n,\n" + table() + ",\n\n",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", FORMS)
def test_a_file_reads_the_same_however_it_was_saved(write, name, encoding):
    raw = FORMS[name].replace("\n", "\r\n").encode(encoding)
    for path in (write(name, raw), write(f"{name}.gz", gzip.compress(raw))):
        assert [row for _, row in read(path)] == ROWS


def test_rows_are_numbered_as_the_user_sees_them(write):
    assert [n for n, _ in read(write("a.jsonl", "\n" + JSONL.replace("\n", "\n\n", 1)))] == [2, 4, 5]
    assert [n for n, _ in read(write("a.csv", FORMS["title.csv"]))] == [4, 5, 6]
    assert [n for n, _ in read(write("a.parquet", ROWS))] == [1, 2, 3]


def test_one_problem_with_examples_is_not_a_list_of_problems(write):
    problem = {"question": "Q", "answer": "1", "examples": ROWS}
    assert [row for _, row in read(write("a.jsonl", [problem]))] == [problem]
    assert [row for _, row in read(write("a.json", [{"instruction": "Add.", "examples": ROWS}]))] == ROWS


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_array_loses_no_row(write, indent):
    rows = [{"question": "é" * (n * 7 % 900), "answer": n, "ok": True} for n in range(1500)]
    assert [row for _, row in read(write("a.json", json.dumps(rows, indent=indent)))] == rows


def test_numbers_keep_their_digits(write):
    typed = {"71.0": "71", "1e3": "1000", "1e-7": "0.0000001", "-0.0": "0", "NaN": None, "true": "true"}
    typed |= {"0.12345678901234567890123": "0.12345678901234567890123", "9" * 30 + ".0": "9" * 30}
    path = write("a.jsonl", "".join(f'{{"answer": {text}}}\n' for text in typed))
    assert [find_answer(row).value for _, row in read(path)] == list(typed.values())


def test_a_32_bit_float_reads_as_it_was_typed():
    nested = pa.array([{"ground_truth": 2.7}], pa.struct([("ground_truth", pa.float32())]))
    pq.write_table(pa.table({"answer": pa.array([0.1], pa.float32()), "reward_model": nested}), "a.parquet")
    ((_, row),) = read("a.parquet")
    assert (find_answer(row).value, find_answer(row, "answer").value) == ("2.7", "0.1")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "cut', "a.jsonl, row 4: not valid JSON"),
        ("a.jsonl", JSONL + "[1]\n", "row 4: a row must be a JSON object"),
        ("a.jsonl", '{"answer": 1, "answer": 2}', "row 1: .*'answer' has two values"),
        ("a.jsonl", '{"a":' * 100_000, "row 1: .*nested too deeply"),
        ("a.json", json.dumps(ROWS)[:-1], "line 1: not valid JSON: Expecting ','"),
        ("a.json", '[\n{"a": 1},\n{"a": one}]', "a.json, line 3: not valid JSON"),
        ("a.csv", "question,answer\nAdd 1, 2,3\n", "a.csv, row 2: the header has 2 cells.* has 3"),
        ("a.csv", 'question,answer\n"a\nb",1\nWhat is\n2+2,4\n', r"row 3 \(line 4\).* has 1"),
        ("a.csv", 'question,answer\n"open,1\nnext,2\n', "row 2: a cell opens with"),
        ("a.csv", "question,answer,answer\nq,1,2\n", "row 1: two columns are named 'answer'"),
        ("a.csv", table().encode() + "é,1\n".encode("cp1252"), "a.csv .*save it as UTF-8"),
        ("a.csv", "question,answer\nСколько будет,1\n".encode("cp1251"), "a.csv .*save it as UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "a.jsonl.gz cannot be read"),
        ("a.parquet", b"PAR1 cut short", "a.parquet, row 1: the file is damaged"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("a.xlsx", b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_is_named_with_its_file_and_row(write, name, content, message):
    with pytest.raises(UserError, match=message):
        list(read(write(name, content)))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_row_past_the_limit_is_refused(write, monkeypatch, name):
    for module, limit in ((json_files, "MAX_ROW"), (arrow_files, "MAX_ROW"), (tables, "MAX_TABLE_ROW")):
        monkeypatch.setattr(module, limit, 2 << 20)
    monkeypatch.setattr(arrow_files, "_BATCH_BYTES", 1 << 20)
    rows = [{"question": "x" * size} for size in (3 << 19, 5 << 20)]
    forms = {"a.csv": "question\n" + rows[1]["question"]}
    with pytest.raises(UserError, match="row 2: the row is larger than the limit of 2 MiB"):
        list(read(write(name, forms.get(name, rows))))


def test_an_array_past_the_limit_is_refused(write, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_DOCUMENT", 1 << 20)
    with pytest.raises(UserError, match="over the limit of 1 MiB; save it as JSONL"):
        list(read(write("a.json", json.dumps(ROWS * 20_000))))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("plain", range(44, 52))
def test_the_first_accent_may_come_late_and_lie_across_two_blocks(write, monkeypatch, encoding, plain):
    monkeypatch.setattr(text_files, "PIECE", 64)
    question = "x" * plain + ("é€ × y" if encoding == "cp1252" else "😀é😀 × y" * 4)
    path = write("a.csv", f"question,answer\r\n{question},1\r\nq,2\r".encode(encoding))
    assert [row["question"] for _, row in read(path)] == [question, "q"]


@pytest.mark.parametrize("text", ["$$$^^{{}}×", "Сколько будет", "∫∑√≤≥→", "一加一等于几？"])
def test_utf_8_is_never_taken_for_another_encoding(write, text):
    assert [row["question"] for _, row in read(write("a.csv", f"question,answer\n{text},1\n"))] == [text]


def test_valid_tables_are_not_second_guessed(write):
    assert [row["answer"] for _, row in read(write("a.csv", "answer,question\nsum,Name a + b.\n"))] == ["sum"]
    questions = ['"Hello" has how many letters?', '"Unclosed, is it?', "Plain"]
    path = write("a.tsv", "question\tanswer\n" + "".join(f"{question}\t1\n" for question in questions))
    assert [row["question"] for _, row in read(path)] == questions
