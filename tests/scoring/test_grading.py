import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from decimal import ROUND_HALF_UP, Context
from fractions import Fraction

import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.grading import verdict_on
from r2t_lmeval.errors import R2TError
from r2t_lmeval.scoring import symbolic
from r2t_lmeval.scoring.benchmarks import get_benchmark
from r2t_lmeval.scoring.equivalence import group_votes, same_answer
from r2t_lmeval.scoring.grading import Grader, chosen_letter, option_letters

aime, gpqa, mathvision = (get_benchmark(name).grade for name in ("aime25", "gpqa_diamond", "mathvision"))
custom = Grader()

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def labelled(path, verdict_column):
    """Pairs of a row and whether its response is right."""
    return [
        (row, row["model_labelled_override"] == "correct" if row["model_labelled_override"] else row[verdict_column])
        for row in read_rows(path)
        if row["model_labelled_override"] != "ambiguous"
    ]


def accepts(gold, boxed):
    return custom({"answer": gold}, f"So it is $\\boxed{{{boxed}}}$.")


def test_agrees_with_the_verdicts_on_integer_answers(shared):
    rows = labelled(shared / "grading/integer_answers.jsonl", "publisher_correct")
    assert sum(aime({"answer": str(row["answer"])}, row["response"]) != right for row, right in rows) <= 1


def test_agrees_with_the_labels_on_multiple_choice_endings(shared):
    rows = read_rows(shared / "grading/mcq_endings.jsonl")
    found = [chosen_letter(row["response"], option_letters(row["n_options"])) for row in rows]
    assert found == [row["intended_letter"] for row in rows]


@pytest.mark.slow
def test_agrees_with_the_verdicts_on_mathvision(shared):
    rows = labelled(shared / "grading/mathvision.jsonl", "official_correct")
    assert all(mathvision(row, row["response"]) for row, right in rows if right)
    assert sum(mathvision(row, row["response"]) for row, right in rows if not right) <= 9


@pytest.mark.parametrize(
    ("response", "right"),
    [
        (r"\boxed{070}", True),
        (r"\boxed{12}, or rather \boxed{70}. Check: 5.", True),
        (r"\boxed{70}, or rather \boxed{12}", False),
        (r"\boxed{12}. Not 70", False),
        (r"\boxed{70}, in \boxed{} as asked", True),
        (r"\boxed{70} and then \boxed{1", False),
        (r"\boxed{70}. Let me redo it: \boxed{", False),
        (r"\boxed{70}. Once more, \boxed{7", True),
        (r"So $\boxed 70$, after 3 steps.", True),
        (r"\boxed{\boxed{\textbf{70}}}", True),
        (r"\boxed{m+n = 70}", True),
        (r"\boxed{\text{Answer: } 70}", True),
        (r"\boxed{\frac{140}{2}}", True),
        (r"\boxed{70^\circ}", True),
        (r"\boxed{70, 71}", False),
        (r"\boxed{71 \text{ or } 70}", False),
        (r"\boxed{70\sqrt{2}}", False),
        (r"\boxed{70!}", False),
        ("The area is **70** cm^2.", True),
        ("It is 3.70", False),
        ("It is 1,070", False),
        ("It is -70", False),
        (r"It is \frac{3}{70}", False),
        ("", False),
    ],
)
def test_aime_takes_the_last_box_else_the_last_number(response, right):
    assert aime({"answer": "70"}, response) is right


@pytest.mark.parametrize(
    ("response", "letter"),
    [
        ("Answer: C", "C"),
        ("**Answer:** C", "C"),
        ("**Answer: C**", "C"),
        ("**Final Answer**:\n\n**C) 5 eV**", "C"),
        ("### Final Answer\n\nC", "C"),
        ("ANSWER: $C$", "C"),
        ("answer: c", "C"),
        (r"\boxed{C}", "C"),
        (r"\boxed{\text{C}}", "C"),
        (r"\boxed{\textbf{(C) }5}", "C"),
        (r"\boxed{\text{Answer: } C}", "C"),
        ("Answer: C 5 eV", "C"),
        ("Answer: C<|im_end|>", "C"),
        ('```json\n{"answer": "C"}\n```', "C"),
        ("{'answer': 'C'}", "C"),
        ("The answer is C because of symmetry.", "C"),
        ("The correct option is C.", "C"),
        ("Answer: B\nWait, no.\nAnswer: C", "C"),
        ("Answer: C\n\nThat answer is a surprise: option A is wrong.", "C"),
        ("Answer: C) (R)-butan-2-ol", "C"),
        ("Answer: C, A being too small.", "C"),
        ("Therefore, option C fits the data.", "C"),
        ("The answer is (R)-butan-2-ol.", None),
        ("The answer is D-glucose.", None),
        ("The answer is a ketone.", None),
        ("The answer is A ketone of some kind.", None),
        (r"\boxed{C_2H_6}", None),
        ("Answer: A or C", None),
        ("Answer: A, B, C, D", None),
        ("Answer: E", None),
        ("Answer: X", None),
        ("So option C is wrong.", None),
        ("The choices:\nA) one\nB) two\nC) three\nD) four", None),
        ("", None),
    ],
)
def test_reads_the_chosen_letter(response, letter):
    assert chosen_letter(response, "ABCD") == letter


@pytest.mark.parametrize(
    ("gold", "boxed"),
    [
        ("007", "7"),
        ("7.0", "7"),
        ("1/2", "0.5"),
        ("0.5", r"\dfrac{1}{2}"),
        ("-1/2", r"-\frac12"),
        ("1000", "1{,}000"),
        ("1,000", r"1\,000"),
        ("1e-7", "10^{-7}"),
        ("0.00000025", r"2.5\times10^{-7}"),
        ("5", r"5\text{ cm}^2"),
        ("5 apples", "5"),
        ("18", r"\$18.00"),
        ("50%", "0.5"),
        ("50", r"50\%"),
        ("-3", "\N{MINUS SIGN}3"),
        (r"$\frac{\sqrt{2}}{2}$", r"\frac{1}{\sqrt2}"),
        ("x^2-1", "(x-1)(x+1)"),
        ("(3,-4)", r"\left(3, -4\right)"),
        ("2, 3", "3, 2"),
        ("1 1/2", "1.5"),
        ("1", r"\sin^2 x + \cos^2 x"),
        ("0", r"\sin\pi"),
        ("B", r"\text{(B)}"),
        ("b", "(B)"),
        ("New York", r"\text{new york}"),
        ("true", "True"),
        ("北京", "北京"),
    ],
)
def test_accepts_other_spellings_of_the_gold(gold, boxed):
    assert accepts(gold, boxed)


@pytest.mark.parametrize(
    ("gold", "boxed"),
    [
        ("7", "-7"),
        ("1/3", "0.33"),
        ("12345678901234567890", "12345678901234567891"),
        ("0.0000001", r"2\times10^{-7}"),
        ("2^{-99}", "2^{-100}"),
        ("11/2", "1 1/2"),
        ("1", "1 1/2"),
        ("5", "2 3"),
        ("52", "5²"),
        ("2", "2m"),
        ("2", r"2\mathrm{i}"),
        ("2", r"2 \text{ million}"),
        ("2", r"2 \text{ or more}"),
        ("5 cm", "5 km"),
        ("a^2 + 2 ab", "a^2 + 2"),
        ("(3,-4)", "(-4,3)"),
        ("dog", "god"),
        ("2024-01-02", "2024-02-01"),
        ("N", "N - 1"),
        ("B", "B, C"),
        ("1", "1/0"),
    ],
)
def test_rejects_near_misses(gold, boxed):
    assert not accepts(gold, boxed)


@pytest.mark.parametrize(
    ("gold", "response", "right"),
    [
        ("12", "12", True),
        ("12", "The answer is 12, because 3 times 4.", True),
        ("4", "The answer is 12, because 3 times 4.", False),
        ("12", "3 times 4.\nShe has 12 apples left.", True),
        ("4", "I cannot see the 4 figures. Please send them.", False),
        ("Paris", "Answer: **Paris**.", True),
        ("Paris", "It is not Paris", False),
    ],
)
def test_free_form_responses_without_a_box(gold, response, right):
    assert custom({"answer": gold}, response) is right


@pytest.mark.parametrize(
    ("options", "gold", "response", "right"),
    [
        (["3", "4", "5"], "C", r"\boxed{\textbf{(C) }5}", True),
        (["3", "4", "5"], "C", r"\boxed{5.0}", True),
        (["3", "4", "5"], "C", r"\boxed{\textbf{(B) }5}", False),
        (["3", "4", "5"], "C", r"The answer is C. No: \boxed{4}", False),
        (["3", "4", "5"], "C", r"The answer is (C) $\boxed{V = 5 u}$", True),
        (["A", "B", "A or B"], "C", r"\boxed{\text{A or B}}", True),
        (["3", "4", "5"], "C", r"\boxed{7}, so the answer is (C).", True),
        ([r"$2 \mathrm{~m}$", r"$3 \mathrm{~m}$"], "B", r"\boxed{3\text{ m}}", True),
        ([r"$2 \mathrm{~m}$", r"$3 \mathrm{~m}$"], "B", r"\boxed{3}", False),
        (["5-4-3", "5-3-4"], "B", r"\boxed{5-4-3}", False),
        (["5-4-3", "5-3-4"], "B", r"\boxed{5-3-4}", True),
        (["A", "B", "D", "F", "G"], "E", r"\boxed{G}", True),
        (["A", "B", "D", "F", "G"], "E", r"\boxed{E}", True),
        (["A", "B", "C", "E", "None"], "D", r"\boxed{E}", False),
        ([], "C", r"\boxed{C}", True),
        ([], "C", r"\boxed{3}", False),
    ],
)
def test_mathvision_takes_an_options_letter_or_value(options, gold, response, right):
    assert mathvision({"answer": gold, "options": options}, response) is right


def verdicts_of_every_grader(response):
    return [
        aime({"answer": "70"}, response),
        gpqa({"answer": "C"}, response),
        mathvision({"answer": "C", "options": ["1", "2", "70"]}, response),
        custom({"answer": "70"}, response),
    ]


@pytest.fixture
def without_algebra(monkeypatch):
    monkeypatch.setattr(symbolic, "_call", lambda *request: None)


@pytest.mark.parametrize(
    "unit",
    [
        "{",
        "\\boxed{",
        "9",
        "1,000",
        " ",
        "\n",
        "answer is ",
        "*",
        "(A) ",
        "1 \\text{a}",
        "<answer>",
        "\\boxed{1} or ",
        "1 or ",
        "(",
        "a_",
        "\\mathbf{",
        "for all ",
    ],
)
def test_repetitive_text_gets_a_verdict(unit, without_algebra):
    """A search that was quadratic would not end."""
    assert not any(verdicts_of_every_grader("Answer" + unit * (300_000 // len(unit)) + "?"))
    for length in (990, 100_000):
        assert not any(verdicts_of_every_grader("\\boxed{" + unit * (length // len(unit)) + "?}"))


@pytest.mark.parametrize("boxed", ["9^{9^{9^{9}}}", "(10^{9})! - (10^{9})! + 70"])
def test_a_runaway_expression_is_stopped_and_grading_goes_on(boxed, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(symbolic, "CPU_SECONDS", 0.3)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(accepts, "70", boxed).result(timeout=60) is False
    assert "counts as wrong" in caplog.text
    assert accepts(str(len(boxed)), f"{len(boxed) - 1}+1")


def test_threads_get_their_own_verdicts():
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda number: accepts("105", f"100+{number}"), range(12)))
    assert verdicts == [number == 5 for number in range(12)]


def test_a_broken_installation_is_an_error_not_a_wrong_answer(monkeypatch, tmp_path):
    monkeypatch.setattr(symbolic, "WORKER", tmp_path / "missing.py")
    with pytest.raises(R2TError, match="math-verify"):
        symbolic._Worker().call("equal", ("2", "1+1"))


def test_model_text_is_never_compiled(tmp_path):
    marker = "7654321"
    answers = [
        f"{marker}+1",
        f"0.{marker}x",
        f"{marker}E5",
        rf"\{{{marker}, x_{{{marker}}}\}}",
        rf"\text{{f{marker}}}({marker})",
        f"__import__('os').mkdir('{marker}')",
    ]
    # `eval` and `exec` compile their text, and the interpreter reports that to audit hooks.
    script = f"""
import runpy, sys
sys.addaudithook(lambda event, details: event == "compile" and "{marker}" in str(details[0]) and print(
    "compiled", file=sys.__stdout__))
runpy.run_path({str(symbolic.WORKER)!r}, run_name="__main__")
eval("{marker}")
"""
    operations = [("equal", ["x+2"]), ("real_value", [])]
    requests = "".join(
        json.dumps([operation, [*gold, answer], 60]) + "\n" for operation, gold in operations for answer in answers
    )
    run = subprocess.run([sys.executable, "-c", script], input=requests, capture_output=True, text=True, cwd=tmp_path)
    *replies, last = run.stdout.splitlines()
    assert (len(replies), last) == (len(operations) * len(answers), "compiled")
    assert not {"true", "compiled"}.intersection(replies)
    assert not list(tmp_path.iterdir())


def test_plain_answers_need_no_heavy_library_or_child_process():
    script = r"""
import subprocess, sys
from r2t_lmeval.scoring.benchmarks import get_benchmark
subprocess.Popen = None
grade = get_benchmark("aime25").grade
assert grade({"answer": "70"}, r"\boxed{070}") and not grade({"answer": "70"}, "It is 71.")
print(*{"sympy", "datasets", "torch", "lm_eval", "PIL"}.intersection(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.strip() == b""


@seeded
@given(st.fractions(max_denominator=1000), st.fractions(max_denominator=1000), st.integers(1, 9))
def test_fractions_are_compared_by_value(gold, other, factor):
    def latex(number: Fraction):
        return rf"\frac{{{number.numerator * factor}}}{{{number.denominator * factor}}}"

    assert accepts(str(gold), latex(gold))
    assert accepts(str(gold), latex(other)) is (gold == other)


def test_any_text_is_graded_and_a_closing_box_overrides_it(without_algebra):
    pieces = ["\\boxed{", "\\text{", "Answer: ", "\\frac", "cm", *"{}()\\$*^_%°.,/- \n\x00٣²07ACe"]

    @seeded
    @given(st.lists(st.sampled_from(pieces) | st.text(max_size=3), max_size=25).map("".join))
    def check(text):
        assert {type(verdict) for verdict in verdicts_of_every_grader(text)} == {bool}
        assert verdicts_of_every_grader(text + " So \\boxed{C}") == [False, True, True, False]
        assert aime({"answer": "70"}, text + " So \\boxed{70}")

    check()


def test_any_gold_accepts_itself_and_any_pair_gets_a_verdict(without_algebra):
    pieces = [r"\text{", r"\approx ", r"\pmod{", r"\overline{", " or ", " for all ", "cm", *"{}()^_=%.,/- 017xé①"]
    texts = st.lists(st.sampled_from(pieces), min_size=1, max_size=8).map("".join)

    @seeded
    @given(texts, texts)
    def check(gold, answer):
        assert same_answer(gold, gold)
        assert same_answer(gold, answer) in (True, False)
        assert group_votes([answer, gold, answer])[::2] == [0, 0]

    check()


@seeded
@given(st.fractions(100, 999, max_denominator=500), st.integers(-12, 12))
def test_a_rounded_gold_accepts_what_the_decimal_module_rounds_to_it(number, power):
    def rounded(value):
        return Context(prec=4, rounding=ROUND_HALF_UP).divide(value.numerator, value.denominator)

    value = number * Fraction(10) ** power
    nearby = value * Fraction(10_003, 10_000)
    gold = f"{rounded(value):.3e}"
    assert accepts(gold, str(value))
    assert accepts(gold, str(nearby)) is (rounded(nearby) == rounded(value))


def test_the_benchmark_grades_each_known_case_as_its_task_would():
    rows = read_rows(tiny.FIXTURES / "misgraded.jsonl")
    assert [verdict_on(row) for row in rows] == [row["correct"] for row in rows]
