import codecs
import gzip
import json
import shutil
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from reelqa import ReelqaError
from reelqa.datasets import load
from tests.datasets.helpers import open_directory, write_json

CSV = 'clip,question,choice1,choice2,answer,start,end\nk.mp4,"Who, then?",Zoë,none,none,1.5,1:02\n'
EXPECTED_FIELDS = ("k.mp4", "Who, then?", ("Zoë", "none"), 1, (1.5, 62))
ROW = {"video": "k.mp4", "question": "Who, then?", "options": ["Zoë", "none"], "answer": "B"}
ROW |= {"start": 1.5, "end": 62}


def get_fields(question):
    return question.clip, question.text, question.choices, question.answer, question.span


def load_table(table, directory, **options):
    (directory / "test.csv").write_text(table)
    return open_directory(directory, **options).load("test")


def write_workbook(path, sheets, merged="Z1:Z2"):
    """Write a minimal .xlsx. A cell that is a tuple has a time, as a fraction of a day."""

    def format_cell(value):
        if isinstance(value, tuple):
            return f'<c s="1"><v>{value[0]}</v></c>'
        if isinstance(value, str):
            return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
        return f"<c><v>{value}</v></c>"

    kind = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
    names = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    link = '<Relationship Id="{0}" Type="{1}/{2}" Target="{3}"/>'.format
    links = "".join(link(name, kind, "worksheet", f"worksheets/{name}.xml") for name in sheets)
    package = link("book", kind, "officeDocument", "xl/workbook.xml")
    merges = f'<mergeCells><mergeCell ref="{merged}"/></mergeCells>'
    styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="21"/></cellXfs>'
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("_rels/.rels", f"<Relationships>{package}</Relationships>")
        file.writestr(
            "xl/workbook.xml", f'<workbook xmlns:r="{kind}"><sheets>{names}</sheets></workbook>'
        )
        file.writestr("xl/_rels/workbook.xml.rels", f"<Relationships>{links}</Relationships>")
        file.writestr("xl/styles.xml", f"<styleSheet>{styles}</styleSheet>")
        for name, rows in sheets.items():
            body = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
            file.writestr(
                f"xl/worksheets/{name}.xml",
                f"<worksheet><sheetData>{body}</sheetData>{merges}</worksheet>",
            )


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        CSV.replace("\n", "\r"),
        CSV.replace("ë", "e\N{COMBINING DIAERESIS}"),
        CSV.replace(" ", "\N{NO-BREAK SPACE}").replace("1.5", "1.5E+00"),
        CSV.replace(",", ";").replace("Who; ", "Who, ").replace("1.5", "1,5"),
        CSV.replace(",", "\t").replace("Who\t ", "Who, "),
        "My questions,,\n\n" + CSV.replace("\n", ",,\n,,,,,,,,\n"),
        CSV.replace("clip,question,choice1,choice2", " Clip , QUESTION,Choice 1,Choice 2"),
        CSV.replace(',"Who', ', "Who').replace("none,none", "none , None "),
        CSV.replace("clip,question,choice1,choice2", "video_name,Q,A,B"),
        CSV.replace("clip,question,choice1,choice2", "vid,question,a0,a1"),
        CSV.replace("choice1,choice2,answer", "Option A,Option B,Correct Answer"),
        CSV.replace("start,end", "Start (s),End (s)"),
        CSV.replace("start,end", "startTime,stop_time"),
        CSV.replace("start,end", "start_ms,end_ms").replace("1.5,1:02", "1500,62000"),
        CSV.replace("start,end", "ts").replace("1.5,1:02", "1.5-62"),
        CSV.replace("start,end", "span").replace("1.5,1:02", '"[1.5, 62]"'),
        CSV.replace("none,1.5", "B,1.5"),
        CSV.replace("none,1.5", "(b) None.,1.5"),
        CSV.replace("choice1,choice2", "options").replace("Zoë,none", '"[""Zoë"", ""none""]"'),
        CSV.replace("choice1,choice2", "options").replace("Zoë,none", "\"['Zoë', 'none']\""),
        CSV.replace("choice1,choice2", "choices").replace("Zoë,none", "Zoë | none"),
        CSV.replace("choice2", "choice2,choice3").replace("none,none", "none,,none"),
        CSV.replace("clip,", "video_id,video_path,").replace("k.mp4", "k,k.mp4"),
    ],
)
def test_table_variants_give_the_same_question(text, tmp_path):
    (tmp_path / "Test.CSV.gz").write_bytes(gzip.compress(text.encode()))
    assert list(map(get_fields, load("custom", tmp_path, "test"))) == [EXPECTED_FIELDS]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (CSV.encode("cp1252"), "line 2: not UTF-8.*--encoding"),
        (codecs.BOM_UTF16_LE + CSV.encode("utf-16-le"), "not UTF-8"),
        (CSV.replace("question", "words"), "columns question"),
        (CSV.replace("choice2", "choice1"), "'choice1' appears twice"),
        (CSV.replace('"', ""), "line 2: 8 fields"),
        (CSV.replace('?"', "?"), "line 2: badly quoted"),
        (CSV.replace("none,1.5", "2,1.5"), "line 2, field 'answer': '2' is not among"),
        (CSV.replace("1.5", '"1,500"'), "field 'start'.*1,500"),
        (CSV.replace("1:02", "1"), "field 'end': 1 s is before"),
        (CSV.replace("Zoë", ""), "field 'choice1': it is empty"),
        (CSV.replace("start,end", "Start (cs),End (cs)"), r"'Start \(cs\)' may be a span"),
        (CSV.replace("start,end", "tmin,tmax"), "'tmin' may be a span"),
        (CSV.replace("start,end", "start_frame,end_frame"), "'start_frame'.*fps=30"),
        (CSV.replace("end", "duration"), "has 'start'"),
        (CSV.replace("choice1,choice2", "wrong1,wrong2"), "'wrong1' may be a choice"),
        (CSV.replace("choice1,choice2", "Reply A,Reply B"), "'Reply A' may be a choice"),
        (CSV.replace("start,end", "start_frame_number,last"), "'start_frame_number' may be a span"),
        (CSV + "Total,,,,,1.5,62", "line 3, field 'question': it is empty"),
        (CSV.replace("choice2", "choice3"), "'choice3' may be a choice"),
        (CSV.replace("none,1.5", "C,1.5"), "'C' is not among"),
        (CSV + "k,Why?,,,because,,", "mixes open and multiple-choice.*line 2.*line 3"),
        ("clip,question,A,B,answer,answer_index\nc,q,x,y,X,1", "counted from 0, it gives 'y'"),
        ("clip,question,A,B,answer,answer_index\nc,q,x,y,a,1", "counted from 0, it gives 'y'"),
        ("clip,question,split\nc,q,train", "line 2, field 'split': 'train'"),
        ("video_id,video_path,question\n1,b.mp4,q", "names both 'b.mp4' and '1'"),
        (CSV.split("\n")[0], "no rows"),
    ],
)
def test_invalid_table_error_has_the_location(text, pattern, tmp_path):
    (tmp_path / "test.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ReelqaError, match=f"test.csv.*{pattern}"):
        load("custom", tmp_path, "test")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.jsonl", json.dumps(ROW)),
        ("test.json", json.dumps(ROW)),
        ("test.json", json.dumps([ROW])),
        ("test.json", json.dumps({"version": 1, "questions": [ROW]}, indent=1)),
        ("test.jsonl", json.dumps({**ROW, "options": {"B": "none", "A": "Zoë"}})),
    ],
)
def test_json_layouts(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert list(map(get_fields, load("custom", tmp_path, "test"))) == [EXPECTED_FIELDS]


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([ROW]), tmp_path / "test.parquet")
    assert list(map(get_fields, load("custom", tmp_path, "test"))) == [EXPECTED_FIELDS]


HEADER = ["Clip", "Question", "A", "B", "Answer", "Start", "End"]
SHEET = [["My questions"], HEADER, [7, "How many?", 2, 3.5, 2, 1.5, (62 / 86_400,)]]


def test_workbook_sheet_is_found_by_its_header(tmp_path):
    write_workbook(tmp_path / "test.xlsx", {"Notes": [["None"]], "One": SHEET})
    [question] = load("custom", tmp_path, "test")
    assert get_fields(question) == ("7", "How many?", ("2", "3.5"), 0, (1.5, 62))


def test_two_sheets_of_questions_are_ambiguous(tmp_path):
    write_workbook(tmp_path / "test.xlsx", {"One": SHEET, "Two": SHEET})
    with pytest.raises(ReelqaError, match="One, Two"):
        load("custom", tmp_path, "test")


def test_clock_cells_without_seconds_are_ambiguous(tmp_path):
    minutes = [HEADER, ["k", "Why?", "x", "y", "x", (5 / 1440,), (62 / 1440,)]]
    write_workbook(tmp_path / "test.xlsx", {"One": SHEET, "Two": minutes})
    with pytest.raises(ReelqaError, match=r"row 2, field 'End'.*01:02:00"):
        open_directory(tmp_path, dataset_options=("sheet=Two",)).load("test")


def test_an_opendocument_workbook(tmp_path):
    cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
    lines = ["".join(map(cell.format, row)) for row in (("clip", "question"), ("k", "Who?"))]
    rows = "".join(f"<table:table-row>{line}</table:table-row>" for line in lines)
    with zipfile.ZipFile(tmp_path / "test.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        file.writestr("content.xml", f'<table:table table:name="One">{rows}</table:table>')
    assert [(q.clip, q.text) for q in load("custom", tmp_path, "test")] == [("k", "Who?")]


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    rows = [["clip", "question", "span"], ["k", "Who?", "1-2"], ["k", "Why?", ""]]
    write_workbook(tmp_path / "test.xlsx", {"One": rows}, merged="C2:C3")
    assert [question.span for question in load("custom", tmp_path, "test")] == [(1, 2), (1, 2)]


@pytest.mark.parametrize("name", ["test.xlsx", "test.parquet", "test.csv.gz"])
def test_content_that_contradicts_the_suffix_is_rejected(name, tmp_path):
    (tmp_path / name).write_text(CSV)
    with pytest.raises(ReelqaError, match=name):
        load("custom", tmp_path, "test")


def test_egoschema_table_loads_unchanged(shared, tmp_path):
    shutil.copy(shared / "data/tables/EgoSchema.csv.gz", tmp_path / "test.csv.gz")
    questions = load("custom", tmp_path, "test")
    assert (len(questions), questions[0].answer, questions[1].answer) == (500, 3, 4)
    assert questions[0].clip == "0074f737-11cb-497d-8d07-77c3a8127391"


@pytest.mark.parametrize(
    ("rows", "answers", "options"),
    [
        (["1,2,3,2.0", "1,2,3,3"], [1, 2], ()),
        (["x,y,z,0", "x,y,z,2", "1,2,3,1"], [0, 2, 1], ()),
        (["x,y,z,3", "x,y,z,1"], [2, 0], ()),
        (["x,y,z,2", "x,y,z,1"], [2, 1], ("first_index=0",)),
        (["x,y,z,A", "x,y,,b", "C,B,A,A"], [0, 1, 0], ()),
        (["x,y,z,z", "x,y,,y", "C,B,A,A"], [2, 1, 2], ()),
    ],
)
def test_answer_format_is_inferred_from_all_rows(rows, answers, options, tmp_path):
    table = "\n".join(["clip,question,A,B,C,answer", *(f"k,q,{row}" for row in rows)])
    assert [q.answer for q in load_table(table, tmp_path, dataset_options=options)] == answers


def test_ambiguous_index_base_is_rejected(tmp_path):
    with pytest.raises(ReelqaError, match=r"'1'.*first_index"):
        load_table("clip,question,A,B,C,answer\nk,q,x,y,z,1\nk,r,x,y,z,2", tmp_path)


UNUSUAL_TABLE = (
    "Film,Ask,One,Two,Key,In frame,Out frame,Time taken,Notes\n"
    'k.mp4,"Who, then?",Zoë,none,none,3,124,9,'
)
COLUMNS = ["clip=Film", "question=ask", "choices=One,Two", "answer=Key"]
COLUMNS += ["start=In frame", "end=Out frame"]
FRAME_TABLE = "clip,question,answer,start,end\nk,Who?,Al,30,90"


def load_unusual_table(directory, *columns):
    columns = [*COLUMNS, *columns]
    return load_table(UNUSUAL_TABLE, directory, columns=columns, dataset_options=("fps=2",))


def test_columns_maps_unrecognized_headings(tmp_path):
    [question] = load_unusual_table(tmp_path, "ignore=Time taken")
    assert get_fields(question) == EXPECTED_FIELDS


def test_unused_column_is_logged_once(tmp_path, capsys):
    load_unusual_table(tmp_path, "ignore=Time taken")
    assert capsys.readouterr().err.count("Notes") == 1


@pytest.mark.parametrize(
    ("columns", "pattern"),
    [([], "'Time taken'"), (["ignore=Time taken", "type=Kind"], "type=Kind")],
)
def test_incomplete_or_wrong_columns_are_rejected(columns, pattern, tmp_path):
    with pytest.raises(ReelqaError, match=pattern):
        load_unusual_table(tmp_path, *columns)


def test_columns_requires_the_custom_dataset(tmp_path):
    with pytest.raises(ReelqaError, match=r"tvqa.*--columns"):
        open_directory(tmp_path, "tvqa", columns=COLUMNS)


def test_fps_converts_frame_numbers(tmp_path):
    assert load_table(FRAME_TABLE, tmp_path, dataset_options=("fps=30",))[0].span == (1, 3)


@pytest.mark.parametrize(
    ("table", "pattern"),
    [
        (FRAME_TABLE.replace("start,end", "Start (s),End (s)"), r"'Start \(s\)'.*fps"),
        (FRAME_TABLE.replace("90", "1:30"), "'end'.*clock time"),
    ],
)
def test_fps_is_rejected_for_spans_in_seconds(table, pattern, tmp_path):
    with pytest.raises(ReelqaError, match=pattern):
        load_table(table, tmp_path, dataset_options=("fps=30",))


def test_spans_may_be_absent_or_have_grouped_digits(tmp_path):
    cells = [";", "NA;NA", "1 200,5;1,200.5", "1.200,5;20:01 s"]
    table = "\n".join(["clip;question;start;end;frame_count", *(f"k;q;{c};9" for c in cells)])
    spans = [question.span for question in load_table(table, tmp_path)]
    assert spans == [None, None, (1200.5, 1200.5), (1200.5, 1201)]


def test_encoding(tmp_path):
    (tmp_path / "test.csv").write_text(CSV, encoding="utf-16")
    assert get_fields(open_directory(tmp_path, encoding="UTF16").load("test")[0]) == EXPECTED_FIELDS


def test_unknown_encoding_is_rejected(tmp_path):
    with pytest.raises(ReelqaError, match="--encoding 'zip'"):
        open_directory(tmp_path, encoding="zip")


def test_bad_rows_are_reported_together(tmp_path):
    table = "clip,question,A,B,answer\nk,q,x,y,x\nk,,x,y,x\nk,q,x\nk,q,x,y,z\nk,r,x,y,y"
    with pytest.raises(ReelqaError, match=r"3 bad rows:\n  line 3.*\n  line 4.*\n  line 5"):
        load_table(table, tmp_path)


def test_row_errors_are_limited(tmp_path):
    write_json(tmp_path / "tvqa_val.jsonl", [{"qid": number} for number in range(500)])
    with pytest.raises(ReelqaError, match="20 or more"):
        load("tvqa", tmp_path, "val")


def test_duplicate_choices_are_reported(tmp_path, capsys):
    load_table("clip,question,A,B,answer\nk,q,x,y,x\nk,r,x,X,x", tmp_path)
    assert "duplicate choices on line 3" in capsys.readouterr().err
    assert open_directory(tmp_path).notes("test") == {"with duplicate choices": 1}


@pytest.mark.parametrize(
    ("reference", "prediction", "credit"),
    [("The Dog.", "dog", 1), ("2.0", "2", 1), ("vitamin A", "vitamin", 0), ("a", "the", 0)],
)
def test_open_answers(reference, prediction, credit, tmp_path):
    [question] = load_table(f"clip,question,answer\nk,q,{reference}", tmp_path)
    assert open_directory(tmp_path).credit(question, prediction) == credit


@pytest.mark.parametrize(("verbatim_cells", "credit"), [(None, 1), (True, 0)])
def test_number_words_equal_digits_except_for_older_runs(verbatim_cells, credit, tmp_path):
    [question] = load_table("clip,question,answer\nk,q,two", tmp_path)
    assert open_directory(tmp_path, verbatim_cells=verbatim_cells).credit(question, "2") == credit
