import pytest

from r2t_lmeval.problems import is_hub_name, problem_identity, short_label, statement


@pytest.mark.parametrize(
    ("problems", "on_hub", "label"),
    [
        ("data/gsm8k_test.jsonl.gz", False, "gsm8k_test"),
        ("sums.v2.csv", False, "sums.v2"),
        ("hf/me@home.parquet", False, "me@home"),
        ("hf://openai/gsm8k", True, "gsm8k"),
        ("hf://owner/set-1.5@refs/pr/2", True, "set-1.5"),
    ],
)
def test_a_problems_string_has_a_kind_and_a_label(problems, on_hub, label):
    assert (is_hub_name(problems), short_label(problems)) == (on_hub, label)


def test_a_problem_is_its_text_and_its_options_in_any_order():
    def identity(text, *options):
        return problem_identity(statement({"problem": text, "options": list(options)}))

    assert identity("Which?\n\nA) x\nB) y\nz", "x", "y\nz") == identity("Which ?\n\nA) y\nz\nB) x", "y\nz", "x")
    assert identity("Which?", "ab", "c") != identity("Which?", "a", "bc")
    assert identity("Find R.") != identity("Find r.")
