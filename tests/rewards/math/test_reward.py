"""The math reward's rules. The cases are model-labelled."""

import json
import random
import re
from pathlib import Path

import pyarrow.parquet
import pytest

from pepo_rl.config.reward import RewardConfig
from pepo_rl.data.rows.columns import find_answer
from pepo_rl.records import Problem
from pepo_rl.rewards.math.golds import only_matches_as_text, unreadable_gold
from pepo_rl.rewards.math.reward import MathReward
from tests.rewards.grading import rows
from tests.shared_data import shared_file

# A gold, the answers that equal it, and those that do not.
TABLE = r"""
18 ¦ 18.0 ; 018 ; \$18 ; \$18.00 ; 18 \text{ eggs} ; 18 dollars ; x = 18 ; \text{18} ; \mathbf{18} ; 18. ; \frac{36}{2} ; 2(9) ; 18^\circ ; 18\% ; 18\,\mathrm{cm}^2 ; 9+9=18 ; \textbf{(C) } 18 ; \boxed{18} ; {18} ; \color{red}{18} ; 18^{\text{th}} ; 18 \text{ square units} ; \{18\} ¦ -18 ; {18, 19} ; {1}{8} ; {} ; 1.8 ; 18.0000001 ; 18x ; 18 m ; 18\pi ; 18i ; 18\mathrm{i} ; 18! ; 9(9) ; 1 8 ; 18_9 ; 18, 19 ; 18 \text{ or } 19 ; 17 = 18 ; x + y = 18 ; x > 18 ; \pm 18 ; 18 \text{ million} ; 18 \text{ or more} ; \text{not } 18 ; 18 \text{ is wrong} ; 18 \text{ squared} ; 18 \text{ thirds} ; 18 abc ; (18, 18) ; 18 \pmod{5} ; 18 + 10^{-200} ; 18 + e^{-50} ; 18\ldots ; x = 17 = 18 ; 18:01 ; \text{at least } 18
142.0 ¦ 142 ¦ 1420 ; 142.1
025 ¦ 25 ¦ 21
0 ¦ -0 ; 0.0 ; \sin\pi ; \sqrt{8}-2\sqrt{2} ¦ 10^{-40} ; e^{-1000} ; 0.0000001 ; \emptyset ; \frac{0}{0}
1,248,500 ¦ 1248500 ; 1{,}248{,}500 ; 1,\!248,\!500 ; 1\,248\,500 ; 1 248 500 ; 1.2485 \times 10^6 ; 1.2485 \text{ million} ; \$1,248,500 ; n = 1,248,500 ¦ 1, 248, 500 ; 500, 248, 1 ; 1248.5 ; 1
100, 200 ¦ 100,200 ; 200, 100 ¦ 100200
\frac12 ¦ 0.5 ; .5 ; 1/2 ; \dfrac{2}{4} ; 50\% ; ½ ; 2^{-1} ; \sin 30^\circ ¦ 50 ; 0.5\% ; 12 ; 0.5000001 ; \frac{1}{0}
\frac{1}{3} ¦ 0.333333 ; 0.\overline{3} ; \frac{1}{3} \approx 0.33 ¦ 0.33 ; 0.333334 ; 0.3
0.3333333333333333 ¦ \frac{1}{3} ¦ 0.33
0.30000000000000004 ¦ 0.3 ¦ 0.3000001
1e-05 ¦ 0.00001 ; 10^{-5} ¦ 0.00002 ; e-5
1\frac{4}{5} ¦ 1.8 ; \frac95 ; 1 4/5 ¦ \frac45 ; \frac{14}{5}
-2\frac{1}{2} ¦ -2.5 ; −\frac52 ¦ -1.5 ; -1
25\% ¦ 25 ; 0.25 ; \frac14 ; 25 \text{ percent} ¦ 0.25\% ; 2500 ; 2500\% ; 25 \text{ cm}
5 \text{ cm} ¦ 5 ; 5 \text{ centimeters} ; 5cm ¦ 5 \text{ m} ; 5 \text{ cm}^2 ; 5\%
864 \mbox{ inches}^2 ¦ 864 ; 864 \text{ square inches} ¦ 864^2 ; 864 \text{ square feet}
90^\circ ¦ 90 ; 90° ; 90^{\circ} ; 90 \text{ degrees} ; \frac{\pi}{2} ¦ 90 \text{ radians} ; 9
52_8 ¦ 52_{8} ; 52 ¦ 52_9 ; 42_8
60 ¦ \binom{4}{2}\binom{5}{2} ; (6)(10) ¦ 50(10) ; 59\binom{2}{2}
6e - 10 ¦ -10 + 6e ¦ 6e
\text{4:30 p.m.} ¦ 4:30 PM ¦ 4:30 \text{ a.m.} ; 2:15 \text{ p.m.}
1, -2 ¦ x = -2, 1 ¦ x = 2, -1
4 ¦ P(X > 1) = 4 ; m\angle A = 4^\circ ; \lim_{x \to 0} f(x) = 4 ¦ x^2 = 4 ; 2x = 4 ; \ln x = 4 ; |x| = 4
2^{2024} ¦ 4^{1012} ¦ 2^{2024}+1
\sqrt{2} ¦ 2^{1/2} ; \frac{2}{\sqrt2} ; √2 ; sqrt(2) ; 1.414214 ¦ 1.41 ; 1.414213 ; 2 ; \sqrt{2}+10^{-30}
1+\sqrt{2} ¦ \sqrt{3+2\sqrt{2}} ; \frac{1}{\sqrt{2}-1} ¦ 1
1 - 12i ¦ -12i + 1 ; 1-12\mathrm{i} ; 1 + \frac{12}{i} ¦ 1 + 12i ; 1 - 12
\ln 2 ¦ \log 2 ; \ln(2) ; \frac{\ln 4}{2} ¦ \log_{10} 2 ; \log_2 2
\infty ¦ +\infty ; ∞ ; infinity ¦ -\infty ; \frac{1}{0}
x^2 - 1 ¦ (x-1)(x+1) ; x² - 1 ; f(x) = x^2 - 1 ¦ y^2 - 1 ; X^2 - 1 ; x^2 - 1 = 0 ; x^2
x ¦ \frac{2x}{2} ¦ |x| ; X ; x' ; x^T
2m ¦ m + m ; 2 m ¦ 2 ; 2n
xy ¦ yx ¦ x
5!! ¦ 5 !! ¦ 120
\cot x ¦ \frac{\cos x}{\sin x} ; \cot(x) ¦ \tan x
x=5 ¦ 5 ; 5 = x ; x = \frac{10}{2} = 5 ¦ y = 5 ; x = 6 ; x \ne 5
y = 2x + 3 ¦ 2x + 3 ; 2x - y + 3 = 0 ¦ y = 2x ; x = 2y + 3 ; 0 = 0
5x - 7y + 4 = 0 ¦ -10x + 14y = 8 ¦ 0 ; 5x - 7y = 4 ; x(5x - 7y + 4) = 0
x^2 + 1 = 0 ¦ x^2 = -1 ¦ x^2 + 2 = 0
Yes ¦ yes ; \text{Yes} ; \textbf{YES} ; \text{Yes.} ; True ¦ No ; \text{Yes or No} ; Yes, No ; sey ; 1 ; \text{not yes}
no ¦ \text{No} ¦ on ; \text{None} ; 0
\text{Evelyn} ¦ Evelyn ; evelyn ¦ Evelny ; \text{Evelyn or Carla}
\text{(B)} ¦ B ; (B) ; \text{B} ; \textbf{(B) } 12 ¦ C ; A, B ; (B) (C) ; \text{(B) or (C)} ; AB
(3, -1) ¦ \left( 3,-1 \right) ; (\frac62, -1.0) ; (x, y) = (3, -1) ; x = 3, y = -1 ; 3, -1 ¦ (-1, 3) ; [3, -1] ; (3, -1, 0) ; 3 ; -1 ; 3 \text{ or } -1 ; \{3, -1\}
(1,234) ¦ (1, 234) ¦ 1234
3, 5, 7 ¦ 7, 5, 3 ; \{3, 5, 7\} ; 3, 5, \text{ and } 7 ; x = 3, x = 5, x = 7 ; n = 3, 5, 7 ¦ 3, 5 ; 3, 5, 7, 9 ; 7 ; 3, 3, 7 ; 3, 5, 7, \ldots
x = 1, y = 2 ¦ y = 2, x = 1 ; (1, 2) ¦ x = 2, y = 1 ; 2, 1
(1, 2), (3, 4) ¦ (3, 4), (1, 2) ¦ (2, 1), (3, 4) ; (1, 2)
1 \pm \sqrt{19} ¦ 1 - \sqrt{19}, 1 + \sqrt{19} ; x = 1 \pm \sqrt{19} ¦ 1 + \sqrt{19} ; 1
\{1\pm\sqrt{5},-2\} ¦ -2, 1+\sqrt5, 1-\sqrt5 ¦ -2, 1+\sqrt5
\emptyset ¦ \varnothing ; \{\} ¦ 0 ; \{0\}
(3,4] ¦ 3 < x \le 4 ; x \in (3, 4] ¦ (3,4) ; [3,4] ; 3 \le x \le 4 ; 3, 4
x \in [-2,7] ¦ [-2, 7] ; -2 \leq x \leq 7 ¦ (-2, 7) ; y \in [-2, 7]
(-\infty, 2) \cup (3, \infty) ¦ (3, +\infty) \cup (-\infty, 2) ; x < 2 \text{ or } x > 3 ¦ (-\infty, 2] \cup (3, \infty) ; (3, \infty) ; (-\infty, 2)
(-\infty, \infty) ¦ \mathbb{R} ¦ \mathbb{Z}
k > 1 ¦ 1 < k ; (1, \infty) ¦ k \ge 1 ; k < 1 ; 1 ; n > 1
p + q \geq 4 ¦ 4 \le q + p ¦ p + q > 4 ; p + q \ge 5 ; p + q \le 4
6 ¦ \sum_{k=1}^3 k = 6 ; x = \int_0^6 dt = 6 ; 3! ; 6 \text{ k}\Omega ; 6\,\mathrm{m\,s^{-2}} ; 6 \text{ J/(mol·K)} ; 6平方米 ; 6 (cups) ¦ \prod_{k=1}^3 k ; \lim_{x \to 6} x ; \gcd(12, 18) ; \max(5, 6) ; \lfloor 6.5 \rfloor ; \begin{vmatrix} 2 & 0 \\ 0 & 3 \end{vmatrix} ; 6万 ; 6以上 ; 6 (or more) ; 6\text{x}
60000 ¦ 6万 ; 6\text{万元} ¦ 6千
x = 6 ¦ 6 = x ¦ 3x + 2 = 20 ; x - 6 = 0
(-1, 1) ¦ |x| < 1 ; \{x \in \mathbb{R} \mid -1 < x < 1\} ¦ |2x| < 2 ; \{x \in \mathbb{Z} \mid -1 < x < 1\}
\{x | x < 1 \text{ or } x > 3\} ¦ (-\infty, 1) \cup (3, \infty) ; \{x | x < 1 或 x > 3\} ¦ (1, 3)
CH_4 ¦ CH4 ; \text{CH}_4 ¦ C4H ; H_4C
A-B-C ¦ A - B - C ¦ A-C-B
abc ¦ a \cdot b \cdot c ¦ cab
1:2:3 ¦ 2:4:6 ¦ \frac16 ; 1:6 ; 0:0:0 ; 3:2:1
3:4 ¦ \frac34 ; 0.75 ; 6:8 ¦ 4:3
4:30 ¦ 04:30 ¦ 2:15
A ¦ A) 3 or more ; \text{A. not enough information} ¦ A - 3 ; (A)^2 ; A: B ; A. 4 or B. 5 ; \text{(A) is wrong}
5 \text{ kJ} ¦ 5 \text{ kilojoules} ; 5 kJ ¦ 5 \text{ J} ; 5 \text{ apples}
2 \text{ mW} ¦ 2 \text{ milliwatts} ¦ 2 \text{ MW}
9 \text{ m/s}^2 ¦ 9 \text{ m s}^{-2} ¦ 9 \text{ m/s} ; 9 \text{ m}^2\text{/s}
3 (boxes of cherries) ¦ 3 \text{ boxes} ; 3 \text{ cherry boxes} ; 3 ¦ 3 \text{ bags}
7 (°C) ¦ 7 ; 7^\circ C ; 7 \text{ degrees Celsius} ¦ 7^\circ F
4 (m) ¦ 4 ; 4 米 ¦ 4 \text{ cm}
2 (T-shirts) ¦ 2 ¦ 3
\sqrt{x^2 y} ¦ |x|\sqrt{y} ¦ x\sqrt{y}
["0.5", "\\pi"] ¦ \frac12 ; \pi ¦ 1
\begin{pmatrix} 1/5 \\ -2 \end{pmatrix} ¦ \begin{bmatrix} 0.2 \\ -2 \end{bmatrix} ; (\frac15, -2) ¦ \begin{pmatrix} -2 \\ 1/5 \end{pmatrix} ; \begin{pmatrix} 1/5 & -2 \end{pmatrix} ; -2
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ¦ A = \begin{pmatrix}1&2\\3&4\\\end{pmatrix} ¦ \begin{pmatrix} 1 & 3 \\ 2 & 4 \end{pmatrix} ; \begin{vmatrix} 1 & 2 \\ 3 & 4 \end{vmatrix}
"""  # noqa: E501
CASES = [
    (gold, answer, score)
    for gold, *columns in (line.split(" ¦ ") for line in TABLE.strip().splitlines())
    for score, answers in zip((1, 0), columns, strict=True)
    for answer in answers.split(" ; ")
]


def grade(gold, response, question=None, **settings):
    messages = [{"role": "user", "content": question}] if question else []
    return MathReward(RewardConfig(**settings))(response, Problem("p", messages, gold))


def boxed(answer):
    return rf"So the answer is $\boxed{{{answer}}}$."


@pytest.mark.parametrize(("gold", "answer", "score"), CASES)
def test_equivalence(gold, answer, score):
    verdict = grade(gold, boxed(answer))
    assert (verdict.score, verdict.status) == (score, "ok")


@pytest.mark.parametrize(
    ("response", "score"),
    [
        (r"First \boxed{3}. That was a slip, and it is \boxed{5}.", 1),
        (r"First \boxed{5}. That was a slip, and it is \boxed{3}.", 0),
        (r"\boxed{3}, or rather \boxed{5}", 1),
        ("\\[ \\boxed{3} \\]\n\\[ \\boxed{5} \\]", 0),
        (r"$\boxed{5}$ or $\boxed{5.0}$", 1),
        (r"$\boxed{3}$ or $\boxed{5}$", 0),
        (r"$\boxed{5}$ or $\boxed{3}$", 0),
        (r"\boxed{3}, \boxed{4}, \boxed{5}", 0),
        (r"\boxed{3} \boxed{5}", 0),
        (r"\boxed{3} and \boxed{5}", 0),
        (r"x = \boxed{3} \text{ or } x = \boxed{5}", 0),
        (r"It is \boxed{3}. Or maybe \boxed{5}", 0),
        (r"It is $\boxed{5}$ or 6.", 0),
        (r"\boxed{5}, and then \boxed{6", 0),
        (r"\boxed{5}, and then \boxed{}", 0),
        (r"$\boxed 5$", 1),
        (r"\boxed{5}" + " That is all there is to say." * 20, 1),
        ("\\boxed{3}\nAnswer: 5", 1),
        ("\\boxed{5}\nSo the answer is 3.", 0),
        ("\\boxed{5}\n#### 3", 0),
        ("\\boxed{5}\n**Final Answer:** She has 3 apples left.", 0),
        ("\\boxed{5}\n**Final Answer:** She has 5 apples left.", 1),
        ("\\boxed{5}\nThe answer is correct, and to check the answer: 2 + 3.", 1),
        ("<answer>\\boxed{5}</answer>", 1),
        ("The answer is 4, I thought. <answer>5</answer>", 1),
        ("(a) \\boxed{3}\n(b) \\boxed{5}", 0),
        ("* $x_1 = \\boxed{3}$\n* $x_2 = \\boxed{5}$", 0),
        ("So:\n- \\boxed{5}", 1),
        (r"$x = -\boxed{5}$", 0),
        (r"$x = \pm \boxed{5}$", 0),
        (r"$\frac{\boxed{5}}{2}$", 0),
        (r"$\sqrt{\boxed{5}}$", 0),
        (r"$\boxed{5}\pi$", 0),
        (r"$\boxed{5}^2$", 0),
        (r"$\boxed{5} + 2 = 7$", 1),
        (r"$\boxed{5}^\circ$, **\boxed{5}**", 1),
        ("The answer is 5. Or maybe 6.", 0),
        ("The answer is 5 or 6.", 0),
        ("The answer is **5**. Thanks for asking!", 1),
        ("答案是 5。", 1),
        ("#### 5. Add them up\nWe get more.", 0),
        ("2 + 3 = 5\nA: 5", 1),
        ("A: 5\nB: 6", 0),
        ("Answer: 3\nNo.\nAnswer: $5$.", 1),
        ("**Final Answer:** 5 apples", 1),
        ("**Answer:**\n\n5", 1),
        ("**Answer: 5**.", 1),
        ("Answer: x = **5** apples", 1),
        ("Answer: **5** or **6**", 0),
        ("Answer: 5**2", 0),
        ("Answer: 5 or 6", 0),
        ("It is 5", 0),
        ("2 + 3 = 5\n#### 5", 1),
        ("#### 5\nThat is the first part.", 0),
        ("#### 5 or 6", 0),
        ("<answer> 5 </answer>", 1),
        ("<answer>3</answer> or <answer>5</answer>", 0),
        ("<answer>5", 0),
    ],
)
def test_only_the_final_answer_counts(response, score):
    assert grade("5", response).score == score


def test_boxes_offered_together_can_be_the_list_that_was_asked_for():
    assert grade("1, -2", r"$x = \boxed{-2}$ and $x = \boxed{1}$").score == 1
    assert grade("1, -2", r"$x = \boxed{-2}$").score == 0


@pytest.mark.parametrize(
    ("gold", "response", "score"),
    [
        ("12", "5 + 7 = 12 apples.", 1),
        ("12", "12 apples, less 5", 0),
        ("12", "It is -12.", 0),
        ("12", "It is 20-12", 1),
        ("12", "It is 0.12", 0),
        ("12", "It is 1/12", 0),
        ("12", r"It is \frac{1}{12}", 0),
        ("1200.0", "She has $1,200.", 1),
        ("12", r"\boxed{11}, from 12", 0),
        ("12", "Answer: she has 12 left", 1),
        ("12", "It is **12**.", 1),
        ("12", "It is 12 cm^2.", 1),
        ("12", "It is 12m.", 1),
        ("12", r"It is 12\pi.", 0),
        ("12", "It is 12x", 0),
        ("12", "It is 5:12", 0),
    ],
)
def test_last_number(gold, response, score):
    assert grade(gold, response, last_number=True).score == score


@pytest.mark.timeout(60)
def test_a_long_word_is_a_wrong_answer_and_no_hang():
    assert grade("7", boxed(r"7 \text{" + "a" * 500 + "}!")).score == 0


def test_no_answer_is_told_from_a_wrong_one():
    assert grade("5", "I give up.").status == "no_answer"
    assert grade("5", boxed(6)).status == "ok"


@pytest.mark.parametrize(
    ("gold", "cause"),
    [
        (None, "no answer"),
        (" ", "no answer"),
        ("\frac{1}{2}", "backslash"),
        (r"\frac{1}{2", "braces"),
        ("#DIV/0!", "missing value"),
        ("1+" * 600, "longer"),
        ("we add the two sides and then divide " * 3, "prose"),
    ],
)
def test_an_unreadable_gold_is_an_error_and_not_a_wrong_answer(gold, cause):
    assert cause in unreadable_gold(Problem("p", [], gold))
    assert grade(gold, boxed(1)).status == "error"


def test_a_worked_solution_is_a_gold_by_its_box():
    assert grade("we add the two sides and then divide " * 3 + r"to get $\boxed{4}$.", boxed(4)).score == 1


@pytest.mark.parametrize(
    ("solution", "right", "wrong"),
    [
        (r"So $x = \boxed{1}$ or $x = \boxed{2}$.", "2, 1", "2"),
        (r"That is $\boxed{\frac12}$, or $\boxed{0.5}$.", "0.5", "2"),
        (r"It takes $\boxed{120}$ or 2 hours.", "120", "120, 2"),
    ],
)
@pytest.mark.parametrize("column", ["answer", "solution"])
def test_a_solution_may_box_a_list_or_one_value_twice(column, solution, right, wrong):
    gold = find_answer({column: solution}).value
    assert [grade(gold, boxed(answer)).score for answer in (right, wrong)] == [1, 0]


def test_agreement_with_stored_verdicts():
    graded = rows("math_graded.jsonl")
    wrong = [row for row in graded if grade(row["answer"], row["response"]).score != row["correct"]]
    # These nine are labelled wrong, though they box the gold itself.
    mislabelled = {r"\text{4:30 p.m.}": r"\boxed{4:30 \text{ p.m.}}", "10{,}000": r"\boxed{10000}"}
    assert len(wrong) == 9
    assert all(not row["correct"] and mislabelled[row["answer"]] in row["response"] for row in wrong)


def public_golds():
    columns = {"math500": "answer", "deepmath_1k": "final_answer", "aime24": "answer", "aime25": "answer"}
    columns["amc_aimo_validation"] = "answer"
    golds = [str(row[column]) for name, column in columns.items() for row in rows(f"{name}.jsonl")]
    golds += [row["answer"].rpartition("####")[2].strip() for row in rows("gsm8k_train_1k.jsonl")]
    dapo = pyarrow.parquet.read_table(shared_file("dapo_math_1k.parquet"))["reward_model"].to_pylist()
    return sorted({*golds, *(row["ground_truth"] for row in dapo)})


def test_every_gold_accepts_itself_and_rejects_its_leading_fragment():
    # What follows these fragments is a unit, a base or zeros, which an answer may leave out.
    optional = re.compile(r"\.0+|\^\\circ|_\{?\d\}?| ?\\(text|mbox)\{.*")
    for gold in public_golds():
        assert grade(gold, boxed(gold)).score == 1, gold
        fragment = re.match(r"-?\d+|\\frac\{\d+\}\{\d+\}|[a-zA-Z]", gold)
        if fragment and fragment[0] != gold and not optional.fullmatch(gold[fragment.end() :]):
            assert grade(gold, boxed(fragment[0])).score == 0, gold


def soup(count):
    pieces = r"1 0 2 .5 x i e = , ( ) [ ] \{ \} {} {3} + - / _ < \le \pm \cup \in \frac \sqrt \infty \% | ' :"
    pieces += r" or \text{cm} \text{or} ^\circ \approx \log \sin \mathbb{R} & \\ π ½ ٣ (A)"
    pieces = [*pieces.split(), r"\begin{pmatrix}", r"\end{pmatrix}"]
    draw = random.Random(0)
    return [draw.choice(["", " "]).join(draw.choices(pieces, k=draw.randint(1, 6))) for _ in range(count)]


def test_nonsense_is_a_wrong_answer_and_never_an_error():
    golds = ["77", r"7\sqrt{7}", "(7, 77]", "y = 7x", "7, 77", "x > 77", r"7.777777^\circ"]
    for place, answer in enumerate(soup(700)):
        verdict = grade(golds[place % len(golds)], boxed(answer))
        assert verdict.score == 0 and verdict.status in ("ok", "no_answer"), answer


def labelled(name):
    lines = (Path(__file__).parents[2] / "cases" / name).read_text().splitlines()
    return [(json.loads(line), "last_number" in name) for line in lines]


@pytest.mark.parametrize(("row", "last_number"), labelled("math.jsonl") + labelled("math_last_number.jsonl"))
def test_labelled_cases(row, last_number):
    assert grade(row["answer"], row["response"], last_number=last_number).score == row["correct"]


@pytest.mark.parametrize(
    ("question", "gold", "right", "copied"),
    [
        (
            r"Simplify $\dfrac{6}{8}$.",
            r"\frac34",
            r"0.75 ; \frac68 = \frac34",
            r"\frac68 ; 6/8 ; x = \frac{6}{8} + 0",
        ),
        ("What is 17 * 23?", "391", "391 ; 17 \\cdot 23 = 391", r"17 \times 23 ; 23 \cdot 17"),
        (r"Expand \((x+1)(x-1)\).", "x^2-1", "-1 + x^2", "(x+1)(x-1) ; (x-1)(x+1)"),
        (r"Factor \[ x^2 - 1. \]", "(x-1)(x+1)", "(x+1)(x-1)", "x^2-1 ; -1+x^2"),
        (r"Find $y$ if $y = \sqrt{8}$.", r"2\sqrt2", r"2 \cdot \sqrt{2}", r"\sqrt8"),
        (r"Compute $\binom{5}{2}$ in terms of $10$.", "10", "10", r"\binom{5}{2}"),
        (r"Write $\frac38$ as a decimal.", "0.375", ".375", r"\frac38 ; 3/8"),
        (r"A coin shows heads with probability $0.5$. And tails?", r"\frac12", "0.5", ""),
        (r"Which is larger, $\sqrt{8}$ or $e$?", r"\sqrt{8}", r"\sqrt8 ; 2\sqrt2", ""),
        (r"Invert $\frac{x+1}{x-1}$.", r"1 - \frac{2}{x+1}", r"\frac{x-1}{x+1}", ""),
    ],
)
def test_copying_the_question_earns_nothing(question, gold, right, copied):
    for answers, score in ((right, 1), (copied, 0)):
        for answer in filter(None, answers.split(" ; ")):
            assert grade(gold, boxed(answer)).score == 1, answer
            assert grade(gold, boxed(answer), question).score == score, answer


@pytest.mark.parametrize(
    ("name", "asked", "answer"),
    [("math500", "problem", "answer"), ("deepmath_1k", "question", "final_answer")],
)
def test_in_public_sets_only_a_gold_that_is_in_the_question_can_be_copied_from_it(name, asked, answer):
    for row in rows(f"{name}.jsonl"):
        question, gold = row[asked], row[answer]
        assert grade(gold, boxed(gold), question).score == 1
        for span in re.findall(r"\$\$?([^$]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", question, re.DOTALL):
            span = "".join(span)
            if re.search(r"\\(int|sum|lim|prod|binom|sqrt|cdot)", span) and gold not in span:
                assert grade(gold, boxed(span), question).score == 0, span


def test_words_among_numbers_are_told_from_units():
    assert all(map(only_matches_as_text, ["about 5", "He has 5 left", "6 (third graders)"]))
    readable = ["9 (apples)", "3 cats and 2 dogs", "Monday", r"\sin 2x", "(B) about 5", "<answer>5</answer>"]
    assert not any(map(only_matches_as_text, readable))
