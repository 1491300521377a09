import csv
import datetime
import gzip
import io
import json
import re
import subprocess
import sys

import openpyxl
import pandas
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring.benchmarks import get_benchmark
from r2t_lmeval.scoring.tables import SIZE_LIMIT

CLEAN = 'problem,answer\nWhat is 3 + 4?,7\n"Halve 1,\nthen stop; é",1/2\n'
RECORDS = [{"problem": "What is 3 + 4?", "answer": 7}, {"problem": "Halve 1,\nthen stop; é", "answer": "1/2"}]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
ROWS = [list(record.values()) for record in RECORDS]

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("problems")

    def read(content, name=None, **metadata):
        name = name or ("problems.jsonl" if content[:1] == "{" else "problems.csv")
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return get_benchmark("custom", folder / name, metadata)

    return read


def as_xlsx(**sheets):
    workbook, content = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(content)
    return content.getvalue()


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def pairs(benchmark):
    return [(problem["problem"], problem["answer"]) for problem in benchmark.load()]


def test_a_clean_file(read):
    benchmark = read(CLEAN)
    first, second = benchmark.load()
    assert re.fullmatch("custom:[0-9a-f]{12}", benchmark.name)
    assert first == {
        "id": "1",
        "problem": "What is 3 + 4?",
        "prompt": "What is 3 + 4?\n\nPut your final answer within \\boxed{}.",
        "answer": "7",
    }
    assert benchmark.grade(second, r"\boxed{0.5}")
    assert not benchmark.grade(first, r"\boxed{0.5}")


SAVED_DIFFERENTLY = {
    "bom.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "semicolons.csv": 'sep=;\nproblem;answer\nWhat is 3 + 4?;7\n"Halve 1,\nthen stop; é";1/2',
    "tabs.tsv": 'problem\tanswer\nWhat is 3 + 4?\t7\n"Halve 1,\nthen stop; é"\t1/2\n',
    "header.csv": CLEAN.replace("problem,answer", ' Problem , "ANSWER"'),
    "blank-rows.csv": "\n,\n" + CLEAN.replace(",7\n", ",7\n\n , \n") + ",,\n",
    "title.csv": "My problems,\n\n" + CLEAN,
    "padded.csv": CLEAN.replace("answer\n", "answer,,\n").replace("7\n", "7,,\n"),
    "joined.csv": CLEAN.replace(",7\n", ",7\n\ufeffproblem,answer\n"),
    "more-columns.csv": ',answer,note,problem\n0,7,,What is 3 + 4?\n1,1/2,hard,"Halve 1,\nthen stop; é"\n',
    "lines.jsonl": JSON_LINES,
    "windows.jsonl": "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace("problem", "Problem "),
    "lines.json": JSON_LINES,
    "packed.JSONL.gz": gzip.compress(JSON_LINES.encode()),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "question.csv": CLEAN.replace("problem,answer", "Question,Final Answer"),
    "prompt.jsonl": JSON_LINES.replace("problem", "prompt").replace("answer", "solution"),
    "listed.jsonl": JSON_LINES.replace(": 7", ": [7]").replace('"1/2"', '["1/2"]'),
    "twice.jsonl": JSON_LINES + JSON_LINES.replace("3 + 4", "3+4").replace("7", "7.0"),
    "table.parquet": pandas.DataFrame(RECORDS).astype(str).to_parquet(),
    "table.xlsx": as_xlsx(Notes=[["Made in May"]], Sums=[["My sums"], [], ["Problem", "ANSWER"], *ROWS, [], []]),
    "array.json": json.dumps(RECORDS, indent=2),
}


@pytest.mark.parametrize("name", SAVED_DIFFERENTLY)
def test_files_saved_differently_give_the_clean_result(read, name):
    benchmark, clean = read(SAVED_DIFFERENTLY[name], name), read(CLEAN)
    assert (benchmark.name, benchmark.load()) == (clean.name, clean.load())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no rows"),
        ("problem,answer\n", "has no rows"),
        ("task;answer\na;1\n", "row 1: no column named 'problem' .*found 'task', 'answer'.*problem_column=NAME"),
        ("problem,answer,Answer\na,1,2\n", "row 2: more than one column is named 'answer'"),
        ("a,1\nproblem,answer\nb,2\n", "row 1: .* above the header"),
        (CLEAN + "b\nc,1\n", r"row 4 \(line 5\): fewer cells"),
        ("problem,answer\n\n,1\n", "row 3: 'problem' is empty"),
        ("problem,answer\nAdd 1, 2,3\n", "row 2: more cells"),
        ("problem,answer,\nAdd 1, 2,3\n", "row 2: more cells"),
        ('problem,answer\n"a,1\nb,2\n', "row 2: a quoted cell is not closed"),
        ('problem,answer\n"a,1\n"b",2\n', "row 2: a quoted cell is not closed"),
        ("problem;answer\na;2,5\n", "row 2: the comma .* is ambiguous"),
        ("problem;answer\na;1,234\n", "row 2: the comma .* is ambiguous"),
        ("problem,answer\na,02-Jan\n", "row 2: .* turned into a date"),
        ("problem,answer\na,1.23457E+11\n", "row 2: .* rounded"),
        ("problem,answer\na,#NAME?\n", "row 2: .* error value"),
        ("problem,answer\na," + "1" * 1001, "row 2: the answer is over 1000 characters"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (JSON_LINES + '\n{"problem": "a", "ans', "line 4: not valid JSON"),
        (JSON_LINES + "3\n", "line 3: not a JSON object"),
        ('{"problem": "a"}', "line 1: no column named 'answer'"),
        ('{"problem": "a", "answer": null}', "line 1: 'answer' is empty"),
        ('{"problem": "a", "answer": NaN}', "line 1: 'answer' must be text or a finite number"),
        ('{"problem": "a", "answer": [1, 2]}', "line 1: 'answer' lists 2 answers"),
        ('{"problem": "a", "answer": 1, "answer": 2}', "line 1: a key is given twice"),
        (r'{"problem": "a", "answer": "\frac{1}{2}"}', "line 1: 'answer' has a control character"),
        (r'{"problem": "\ud800", "answer": 1}', "line 1: 'problem' holds"),
        ('{"problem": ' + "[" * 100_000, "line 1: .*Write one flat object"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_faults_are_named_with_their_row(read, content, message):
    with pytest.raises(R2TError, match=message):
        read(content)


def test_answers_keep_their_digits(read):
    lines = [
        f'{{"problem": "p{len(key)}", "answer": {key}}}' for key in ('"007"', "7.0", "0.10000000000000000001", "0")
    ]
    assert [answer for _, answer in pairs(read("\n".join(lines)))] == ["007", "7.0", "0.10000000000000000001", "0"]
    assert pairs(read('problem,answer\np,"1,234"\nq,None')) == [("p", "1,234"), ("q", "None")]


def test_special_looking_text_stays_text(read):
    problem = "{x} {0} {{ answer }} {% if %} %s <think></think> \u2028 \\boxed{}"
    [row] = read(json.dumps({"problem": problem, "answer": 1}, ensure_ascii=False)).load()
    assert row["prompt"].startswith(problem + "\n\n")


def test_the_name_depends_on_the_content_alone(read):
    name = read("problem,answer\na,7\nb,2\n").name
    assert read("problem,answer\nb,2.0\na,007\n", "other.csv").name == name
    assert read("problem,answer\na,2\nb,7\n").name != name


def test_a_missing_file_or_option_is_explained(tmp_path):
    with pytest.raises(R2TError, match=re.escape("""--metadata '{"problems": "FILE"}'""")):
        get_benchmark("custom")
    with pytest.raises(R2TError, match="Cannot read the problem file"):
        get_benchmark("custom", tmp_path / "absent.csv")


def test_a_file_over_the_limit_is_refused(tmp_path):
    path = tmp_path / "huge.csv"
    with path.open("wb") as file:
        file.truncate(SIZE_LIMIT + 1)
    with pytest.raises(R2TError, match="limit of 64 MB"):
        get_benchmark("custom", path)


@pytest.mark.parametrize(("header", "row"), [("problem,answer\n", "{},1\n"), ("", '{{"problem":"{}","answer":1}}\n')])
def test_many_rows_and_long_cells_are_read(read, header, row):
    content = header + row.format("x" * 1_000_000) + "".join(row.format(number) for number in range(2_000))
    assert len(read(content).load()) == 2_001


cells = st.text("ab1 ,;\t|\"'{}\\\né", min_size=1, max_size=12).map(lambda text: f"x{text}x")
keys = st.text("a1 ,;\t|\"'é", min_size=1, max_size=6).map(lambda text: f"x{text}x")


@seeded
@given(
    st.lists(st.tuples(cells, keys), min_size=1, max_size=5, unique_by=lambda row: "".join(row[0].split())),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_whatever_a_csv_writer_saves_is_read_back(read, rows, delimiter, line_end):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=line_end).writerows([("problem", "answer"), *rows])
    assert pairs(read(text.getvalue())) == rows


@seeded
@given(st.sampled_from([CLEAN, JSON_LINES]), st.integers(0, 120), st.sampled_from('",;\n\r\t{}[\\\x00 '))
def test_a_stray_character_never_loses_a_row(read, content, position, character):
    try:
        problems = read(
            content[:position] + character + content[position:], "a.csv" if content == CLEAN else "a.jsonl"
        ).load()
    except R2TError as error:
        assert re.search(r"(row|line) \d", str(error))
    else:
        assert len(problems) + problems.left_out == 2


def test_plain_files_are_read_without_heavy_libraries(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN)
    (tmp_path / "a.jsonl").write_text(JSON_LINES)
    script = """
import sys
from r2t_lmeval.scoring.benchmarks import get_benchmark
assert get_benchmark("custom", "a.csv").name == get_benchmark("custom", "a.jsonl").name
print(*{"pandas", "pyarrow", "datasets", "sympy", "torch"}.intersection(sys.modules))
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, cwd=tmp_path)
    assert run.stdout.strip() == b""


def test_a_file_keeps_the_name_that_fitted_rotations_know_it_by(read):
    """The name is that of version 0.1.0, which took a worked solution and `C)` as they were written."""
    content = 'problem,answer,a,b\nAdd.,"6 + 7 = 13\n#### 13",6,7\nWhich? A) 4 B) 6 C) 7,C),,\nHalve 1.,0.50,,\n'
    assert read(content).name == "custom:c3f795e4b7fd"
    assert pairs(read(content)) == [("Add.", "13"), ("Which? A) 4 B) 6 C) 7", "C"), ("Halve 1.", "0.50")]


@pytest.mark.parametrize(
    ("written", "key"),
    [
        ("First 6+8 = <<6+8=14>>14.\nThe rest add 21.\n#### 1,035", "1,035"),
        ("A long way. " * 200 + r"So $\boxed{\frac{1}{2}}.$ Done.", r"\frac{1}{2}"),
        (r"The roots are $\boxed{2}$ and $\boxed{5}$.", "2, 5"),
        (["$3$,$-3$"], "$3$,$-3$"),
        ("['13']", "13"),
        ("(C)", "C"),
        ("c) 7", "C"),
        ("C. 7", "C"),
        ("E. coli", "E. coli"),
        ("(a) 5 (b) 7", "(a) 5 (b) 7"),
        ("4 hours 30 minutes", "4 hours 30 minutes"),
        ("x = 5 or x = 7", "x = 5 or x = 7"),
        (r"\boxed{We get 13 in all.}", "We get 13 in all."),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_the_final_answer_is_taken_from_the_key(read, written, key):
    assert pairs(read(lines({"problem": "p", "answer": written}))) == [("p", key)]


@pytest.mark.parametrize(
    "written",
    [
        "Adding 6 and 7 gives 13.",
        "6+7 = <<6+7=13>>13",
        "Add them up\nand then stop",
        "N/A",
        "proof",
        "?",
        r"\frac{1}{2",
    ],
)
def test_a_key_that_no_response_could_match_is_refused(read, written):
    with pytest.raises(R2TError, match=r"line 1: .* cannot be a final answer .*#### ANSWER"):
        read(lines({"problem": "p", "solution": written}))


@pytest.mark.parametrize(
    "text",
    [r"$x \neq 0$", r"$\tan x$", r"x \to 0", r"a \notin S", r"\nabla f", r"\rfloor"],
)
def test_a_command_with_one_backslash_is_refused(read, text):
    with pytest.raises(R2TError, match=r"line 1: 'problem' has a control character.*Double"):
        read('{"problem": "Find ' + text + '.", "answer": 1}')


@pytest.mark.parametrize(
    "text",
    [
        *("Pay $5\ne) or $6", "Let\nu = 3", "List:\n\tan apple", "$$\ne^x\n$$", "a\tb\nequal", "from\tto\ttop\tan"),
        *("How many primes are\nless than 10?", "If there\nexists a\nparallel\nmid line", "$1 +\ne$", "See\neq. 2"),
    ],
)
def test_real_tabs_and_line_breaks_are_kept(read, text):
    assert pairs(read(lines({"problem": text, "answer": 1}))) == [(text, "1")]


@pytest.mark.parametrize("key", ["1/4/2027", "01. Feb", "03. Mrz", "Jan-02", "2027-01-04", "04.01.27", "1-févr."])
def test_a_fraction_that_became_a_date_is_refused(read, key):
    with pytest.raises(R2TError, match=r"row 2: .* turned into a date"):
        read(f"problem;answer\nHalve it.;{key}\n")
    assert pairs(read(f"problem;answer\nHalve it.;${key}$\n")) == [("Halve it.", f"${key}$")]


def test_a_date_or_a_list_is_kept_where_the_file_shows_that_it_is_one(read):
    assert pairs(read("problem,answer\nOn what date?,2027-01-04\n")) == [("On what date?", "2027-01-04")]
    assert pairs(read('problem,answer\na,"-5,3"\nb,1.25\n')) == [("a", "-5,3"), ("b", "1.25")]


def test_faults_in_workbooks_and_parquet_files_are_named(read):
    sums = [["problem", "answer"], ["a", 1]]
    for content, name, message in [
        (as_xlsx(S=[*sums, ["b", datetime.date(2027, 1, 2)]]), "a.xlsx", "sheet 'S', row 3: .* turned into a date"),
        (as_xlsx(S=sums, T=sums), "a.xlsx", "sheet=NAME"),
        (as_xlsx(S=[["task", "answer"]]), "a.xlsx", "row 1: no column named 'problem'"),
        (CLEAN, "a.xlsx", "not a workbook"),
        (CLEAN, "a.parquet", "not Parquet"),
        (JSON_LINES, "a.txt", "end its name in .jsonl"),
        (gzip.compress(b" " * (SIZE_LIMIT + 1), 1), "a.jsonl.gz", "unpacks to over the limit"),
        (pandas.DataFrame([{**RECORDS[0], "image": {"bytes": b"1", "path": "a"}}]).to_parquet(), "a.parquet", "image"),
    ]:
        with pytest.raises(R2TError, match=message):
            read(content, name)
    assert pairs(read(as_xlsx(S=sums, T=[sums[0], ["b", 2.5]]), "a.xlsx", sheet="T")) == [("b", "2.5")]


def test_floats_in_parquet_keep_their_shortest_digits(read):
    frame = pandas.DataFrame({"problem": ["a", "b"], "answer": [13, 0.1]}).astype({"answer": "float32"})
    assert pairs(read(frame.to_parquet(), "a.parquet")) == [("a", "13"), ("b", "0.1")]


@pytest.mark.parametrize(
    ("record", "message", "metadata", "pair"),
    [
        ({"question": "a", "prompt": "b", "answer": 1}, "'question' and 'prompt'", {"problem_column": "prompt"}, "b1"),
        ({"question": "a", "answer": 1, "final_answer": 2}, "could each be", {"answer_column": "Final answer"}, "a2"),
        ({"in": "a", "out": 1}, "problem_column=NAME", {"problem_column": "in", "answer_column": "out"}, "a1"),
        ({"Body": "a", "Question": "b", "Answer": 1}, "part of", {"problem_column": ["body", "question"]}, "a\n\nb1"),
        ({"problem": "a", "options": "none", "answer": 1}, "not a list", {"choices_column": False}, "a1"),
    ],
)
def test_a_doubtful_column_is_asked_about_and_can_be_named(read, record, message, metadata, pair):
    with pytest.raises(R2TError, match=f"line 1: .*{message}"):
        read(lines(record))
    assert pairs(read(lines(record), **metadata)) == [(pair[:-1], pair[-1])]


def test_copies_of_a_column_and_a_solution_beside_the_answer_are_no_doubt(read):
    chat = [{"role": "user", "content": "a"}]
    assert pairs(read(lines({"question": "a", "prompt": "a", "solution": "Long.", "answer": 1}))) == [("a", "1")]
    assert pairs(read(lines({"prompt": chat, "ground_truth": 1}))) == [("a", "1")]


PRIME = {"problem": "Which is prime?", "choices": ["4", "6", "7"]}


@pytest.mark.parametrize(
    ("content", "metadata"),
    [
        (lines(PRIME | {"answer": 2}), {"answer_index": 0}),
        (lines(PRIME | {"answer": 3}), {"answer_index": 1}),
        (lines(PRIME | {"answer": 7}), {"answer_index": "value"}),
        (lines(PRIME | {"answer": "C) 7"}), {}),
        (lines(PRIME | {"choices": ["A)4", "B)6", "C)7"], "answer": "c"}), {}),
        (lines(PRIME | {"choices": {"A": 4, "B": 6, "C": 7}, "answer": "(C)"}), {}),
        (lines(PRIME | {"choices": {"text": ["4", "6", "7"], "label": ["A", "B", "C"]}, "answerKey": "C"}), {}),
        ("problem,A,B,C,D,answer\nWhich is prime?,4,6,7,,C\n", {}),
        ("Question;Option A;Option B;Option C;Answer\nWhich is prime?;4;6;7;C.\n", {}),
        ("problem,options,answer\nWhich is prime?,\"['4', '6', '7']\",C\n", {}),
        ("problem,x,y,z,answer\nWhich is prime?,4,6,7,C\n", {"choices_column": ["x", "y", "z"]}),
    ],
)
def test_options_reach_the_model_and_their_letter_or_value_counts(read, content, metadata):
    benchmark = read(content, **metadata)
    [problem] = benchmark.load()
    assert problem["prompt"].startswith("Which is prime?\n\nA) 4\nB) 6\nC) 7\n\nPut your final answer")
    verdicts = [benchmark.grade(problem, f"\\boxed{{{given}}}") for given in ("C", "7", "B", "2", "6")]
    assert verdicts == [True, True, False, False, False]


def test_options_that_the_problem_lists_are_not_listed_again(read):
    text = "Which is prime? (A) 4 (B) 6 (C) 7"
    [problem] = read(lines(PRIME | {"problem": text, "answer": "C"})).load()
    assert problem["prompt"] == f"{text}\n\nPut your final answer within \\boxed{{}}."


@pytest.mark.parametrize(
    ("record", "metadata", "message"),
    [
        (PRIME | {"answer": 2}, {}, "line 1: the answer 2 is ambiguous .*answer_index=0"),
        (PRIME | {"answer": 0}, {"answer_index": 1}, "line 1: the answer 0 is no position"),
        (PRIME | {"answer": "D"}, {}, "line 1: .*Give a letter from A to C"),
        (PRIME | {"answer": "C) 6"}, {}, "line 1: .*but option C is '7'"),
        (PRIME | {"choices": ["4", "", "7"], "answer": "C"}, {}, "line 1: 'option B' is empty"),
        (PRIME | {"answer": 2}, {"answer_index": 2}, "answer_index in --metadata must be 0, 1 or value"),
        (PRIME | {"answer": "C"}, {"tolerance": "1%"}, "tolerance in --metadata must be a share"),
    ],
)
def test_faults_in_options_and_settings_are_named(read, record, metadata, message):
    with pytest.raises(R2TError, match=message):
        read(lines(record), **metadata)


def test_only_the_same_problem_is_merged(read, caplog):
    same = [PRIME | {"answer": "C"}, {"problem": "Which  is\nprime?", "choices": ["7", "6", "4"], "answer": "A"}]
    other_options = PRIME | {"choices": ["4", "5"], "answer": "B"}
    others = [{"problem": text, "answer": len(text)} for text in ("Find R.", "Find r.", "Add 1 23", "Add 12 3")]
    problems = read(lines(*same, other_options, *others)).load()
    assert ([problem["id"] for problem in problems], problems.merged) == (["1", "3", "4", "5", "6", "7"], 1)
    assert "merged 1 of 7 rows" in caplog.text


def test_the_same_problem_with_two_keys_is_refused(read):
    with pytest.raises(R2TError, match=r"row 2: this problem is listed with the answers '2' and '3'"):
        read("problem,answer\n1+1?,2\n1 + 1?,3\n")


@pytest.mark.parametrize(("name", "size", "solution"), [("gsm8k_test", 1319, "answer"), ("math500", 500, "solution")])
def test_published_files_load_as_they_are_and_accept_their_own_solutions(shared, name, size, solution):
    path = shared / "data" / f"{name}.jsonl"
    benchmark = get_benchmark("custom", path)
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert len(rows) == size
    for problem, row in zip(benchmark.load(), rows, strict=True):
        question = row.get("problem", row.get("question")).strip()
        assert problem["prompt"] == question + "\n\nPut your final answer within \\boxed{}."
        assert benchmark.grade(problem, row[solution])


SUMS = [{"problem": f"{number} + 1?", "answer": str(number + 1)} for number in range(3)]


@pytest.mark.parametrize(
    "gold",
    [
        "$h(n)=a n$, where $a$ is any whole number that is a multiple of 3 and is not the square of another one",
        "\\[\n\\begin{cases}\nn & \\text{if n is even} \\\\\n2n & \\text{if n is odd}\n\\end{cases}\n\\]",
        "The second player has a winning strategy if n is above 4.",
    ],
)
def test_a_sentence_or_a_piecewise_formula_is_a_gold_answer(read, gold):
    benchmark = read(lines(SUMS[0], {"problem": "p", "answer": gold}))
    problem = benchmark.load()[1]
    assert problem["answer"] == gold
    assert [benchmark.grade(problem, f"\\boxed{{{given}}}") for given in (gold, "3")] == [True, False]


@pytest.mark.parametrize(
    "bad",
    [
        *({"answer": gold} for gold in ("", None, [], "N/A", "1" * 1001, r"\frac{1}{2", "\x0crac{1}{2}", {"a": 1})),
        {},
        {"choices": ["4", "6"], "answer": "D"},
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_few_rows_with_no_usable_gold_are_left_out_and_named(read, caplog, bad):
    problems = read(lines({"problem": "p"} | bad, *SUMS)).load()
    assert ([problem["id"] for problem in problems], problems.left_out) == (["2", "3", "4"], 1)
    assert re.search(r"left out 1 of 4 rows.*\n.*line 1: ", caplog.text)
    with pytest.raises(R2TError, match=r"line 1: .*2 of 3 rows cannot be used"):
        read(lines({"problem": "p"} | bad, {"problem": "q"} | bad, SUMS[0]))


def test_a_problem_with_two_golds_is_left_out_in_every_copy(read):
    problems = read(lines(*SUMS, SUMS[0] | {"answer": "9"}, SUMS[1])).load()
    assert ([problem["id"] for problem in problems], problems.left_out, problems.merged) == (["2", "3"], 2, 1)


def test_among_worked_solutions_one_with_no_marked_ending_is_left_out(read):
    solutions = [r"We get $\boxed{1}$.", r"We get $\boxed 2$.", "We get 3 in the end."]
    problems = read(lines(*({"problem": text[::-1], "solution": text} for text in solutions))).load()
    assert ([problem["answer"] for problem in problems], problems.left_out) == (["1", "2"], 1)


@pytest.mark.parametrize("gold", [["8", "15"], "['8', '15']", "['8' '15']", '["8", "15"]'])
def test_the_metadata_says_whether_a_list_means_parts_or_alternatives(read, gold):
    content = lines(*SUMS, {"problem": "p", "answer": gold})
    with pytest.raises(R2TError, match=r"line 4: .*answer_list=parts.*answer_list=alternatives"):
        read(content)
    for meaning, verdicts in {"parts": [True, False, False], "alternatives": [False, True, True]}.items():
        benchmark = read(content, answer_list=meaning)
        assert [benchmark.grade(benchmark.load()[3], f"\\boxed{{{each}}}") for each in ("8, 15", 8, 15)] == verdicts


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_nested_column_is_reached_by_its_path(read, name):
    chat = [{"role": "user", "content": "Think. a"}]
    record = {"prompt": chat, "reward_model": {"ground_truth": "1"}, "extra": {"raw": {"text": "a", "gold": "2"}}}
    content = lines(record) if name == "a.jsonl" else pandas.DataFrame([record]).to_parquet()
    assert pairs(read(content, name)) == [("Think. a", "1")]
    assert pairs(read(content, name, problem_column="extra.raw.text", answer_column="extra.raw.gold")) == [("a", "2")]
    with pytest.raises(R2TError, match=r"no column named 'extra\.gold'"):
        read(content, name, answer_column="extra.gold")


def test_a_context_that_only_some_rows_have_can_be_joined(read):
    content = lines({"context": "c", "question": "a", "answer": 1}, {"context": None, "question": "b", "answer": 2})
    assert pairs(read(content, problem_column=["context", "question"])) == [("c\n\na", "1"), ("b", "2")]


def test_a_large_float_in_parquet_keeps_its_digits(read):
    frame = pandas.DataFrame({"problem": list("abcd"), "answer": [1.23e10, 123456789012345.0, 6.02e23, None]})
    benchmark = read(frame.to_parquet(), "a.parquet")
    assert [gold for _, gold in pairs(benchmark)] == ["12300000000", "123456789012345", "6.02e+23"]
    assert not benchmark.grade(benchmark.load()[0], r"\boxed{12300000001}")


def test_a_small_file_that_unpacks_to_a_huge_table_is_refused_by_the_limit(read):
    workbook, far = openpyxl.load_workbook(io.BytesIO(as_xlsx(S=[["problem", "answer"], ["a", 1]]))), io.BytesIO()
    workbook["S"]["XFD100000"] = "note"
    workbook.save(far)
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 5_000, ["x" * 1_000_000])
    long = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"problem": repeated, "answer": repeated}), long, store_schema=False)
    for content, name in [(far, "a.xlsx"), (long, "a.parquet")]:
        with pytest.raises(R2TError, match="limit of 64 MB"):
            read(content.getvalue(), name)


def test_a_far_cell_that_is_only_formatted_changes_nothing(read):
    workbook, content = openpyxl.load_workbook(io.BytesIO(as_xlsx(S=[["problem", "answer"], ["a", 1]]))), io.BytesIO()
    workbook["S"]["XFD10000"].number_format = "0.00"
    workbook.save(content)
    assert pairs(read(content.getvalue(), "a.xlsx")) == [("a", "1")]


def test_a_list_in_order_is_not_answered_by_its_items_in_another(read):
    benchmark = read(lines({"Question": "Give [mean, variance].", "Answer": [1, 0.25]}), answer_list="ordered")
    answers = ("[1, 0.25]", r"(1, \frac14)", "1, 0.25", "0.25, 1", "[0.25, 1]", "1")
    assert [benchmark.grade(benchmark.load()[0], f"\\boxed{{{each}}}") for each in answers] == [True] * 3 + [False] * 3


def test_a_row_that_names_its_picture_is_left_out(read):
    rows = [SUMS[0] | {"Picture": None}, SUMS[1] | {"Picture": "images/a.jpg"}, SUMS[2] | {"source": "scan.png"}]
    problems = read(lines(*rows)).load()
    assert ([problem["id"] for problem in problems], problems.left_out) == (["1", "3"], 1)


def test_the_problem_can_be_taken_from_a_chat_with_a_system_message(read):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "a"}]
    content = lines({"prompt": chat, "reward_model": {"ground_truth": ["72"]}})
    with pytest.raises(R2TError, match=r"problem_column=prompt\.1\.content"):
        read(content)
    assert pairs(read(content, problem_column="prompt.1.content")) == [("a", "72")]


def test_a_column_that_spoils_a_third_of_a_large_file_is_not_scored(read):
    """The first 20 passages have two questions each."""
    rows = [
        {"context": f"c{min(row, 39 - row) if row < 40 else row}", "question": row, "answer": row} for row in range(120)
    ]
    with pytest.raises(R2TError, match="40 of 120 rows cannot be used"):
        read(lines(*rows), problem_column="context")
    assert read(lines(*rows[10:]), problem_column="context").load().left_out == 20


def test_in_a_column_named_solution_prose_is_never_a_gold_answer(read):
    solutions = ["1", "2", "We get 3 in the end."]
    problems = read(lines(*({"problem": text[::-1], "solution": text} for text in solutions))).load()
    assert ([problem["answer"] for problem in problems], problems.left_out) == (["1", "2"], 1)


def test_columns_can_be_named_by_numbers(read):
    assert pairs(read(b"0,1\na,7\n", "a.csv", problem_column=0, answer_column=1)) == [("a", "7")]


def test_a_column_of_integers_that_was_saved_as_floats_is_not_taken_for_rounded(read):
    rows = [{"problem": f"p{number}", "answer": float(number)} for number in range(100, 120)]
    for content, is_rounded in [(lines(*rows), False), (lines(*rows, {"problem": "q", "answer": 2.5}), True)]:
        benchmark = read(content)
        verdicts = [benchmark.grade(benchmark.load()[0], f"\\boxed{{{given}}}") for given in (100, 100.04)]
        assert verdicts == [True, is_rounded]
