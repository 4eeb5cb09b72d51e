"""The forms that a right answer takes, and the wrong answers that look like them. All cases are model-labelled."""

import pytest

import rewardkit as rk

UNDECIDED = "undecided"
OUTSIDE = r"(-\infty,1)\cup(4,\infty)"
ANGLES = r"\frac{\pi}{4}+k\pi"


def outcome(gold, response, prompt="Solve the problem."):
    [score] = rk.load("math", timeout=60).score([rk.Sample(prompt, response, gold)])
    assert score.response_fault == (score.value is None), score
    return UNDECIDED if score.value is None else score.value


def boxed(gold, answer, prompt="Solve the problem."):
    return outcome(gold, rf"So we get $\boxed{{{answer}}}$.", prompt)


@pytest.mark.parametrize(
    ("prompt", "gold", "answer", "expected"),
    [
        *(
            ("Find x.", "8", answer, 0)
            for answer in [
                "2x=8", "x+3=8", "x-1=8", "-x=8", "x^3=8", r"\sqrt{x}=8", r"\frac{x}{2}=8", "x+x=8", "|x|=8", "2^x=8",
                "x+y=8", "xy=8", "2x+3y=8", "2x=10-2=8", "2x=8=8", "8=2x", r"\ln x=8", "3(x+1)=8", "2x=16",
                r"2x=8\text{ cm}", r"4x \approx 8", r"2x=8 \text{ for some } x", r"x \cdot x=8", r"2x+\square=8",
            ]
        ),
        *(
            ("Find x.", "8", answer, 1)
            for answer in ["x=8", "8=x", r"x=\frac{16}{2}=8", r"2\cdot4=8", r"x\approx 8", r"\text{total}=8", "x_1=8"]
        ),
        ("", "6", "2x=6", 0),
        ("", "6", r"y=1 \Rightarrow 2x=6", 0),
        ("", "3", r"2x=6 \Rightarrow x=3", 1),
        ("", "6", r"x \not= 6", 0),
        ("", "6", "f(3)", 0),
        ("", "x=3", "2x=6", 0),
        ("", "x=3", "x-3=0", 0),
        ("", "x=3", "y=3", 0),
        ("", "6, 8", "2x=6, 2x=8", 0),
        ("", "2, 3", "x^2-5x+6=0", 0),
        ("", "2x+1", "y-1=2x+1", 0),
        ("", "x^2+2x+1", "(x+1)^2=x^2+2x+1", 1),
        ("", "2x+y=6", "y=6-2x", 1),
        ("", "2x+y=6", "6", 0),
        ("What is $2x$?", "6", "2x=6", 1),
        ("If $x+1=4$, find 2x.", "6", "2x=6", 1),
        ("Find $x+y$.", "6", "y+x=6", 1),
        ("Find the sum of $a$ and $b$.", "6", "a+b=6", 1),
        ("Find the sum of the roots.", "6", "x_1+x_2=6", 1),
        (r"Find $\sin\theta$.", "0.5", r"\sin\theta=\frac12", 1),
        ("Find the distance from $A$ to $B$.", "5", "AB=5", 1),
        ("", "30", r"\angle ABC=30^\circ", 1),
        ("", "6", "Area = 6", 1),
        ("", "5", "f(3)=5", 1),
        ("", "0.5", r"P(X=2)=\frac12", 1),
        ("", "2x", r"\frac{dy}{dx}=2x", 1),
        ("", "1", r"\lim_{x\to0}\frac{\sin x}{x}=1", 1),
        ("Find the sum of the roots' squares.", "13", "x_1^2+x_2^2=13", UNDECIDED),
        ("Find the sine of the angle.", "0.5", r"\sin x=0.5", UNDECIDED),
    ],
)  # fmt: skip
def test_an_equation_must_be_solved(prompt, gold, answer, expected):
    assert boxed(gold, answer, prompt) == expected


@pytest.mark.parametrize(
    ("prompt", "gold", "answer", "expected"),
    [
        ("", "1", r"\int_0^1 2x\,dx", 0),
        ("", "6", r"\sum_{k=1}^{3} k", 0),
        ("", "1", r"\lim_{x\to0}\frac{\sin x}{x}", 0),
        ("", "2x", r"\frac{d}{dx}x^2", 0),
        ("", "19", r"\frac{23-4}{1}", 0),
        ("", "x=19", "x=23-4", 0),
        ("", r"\frac56", r"\frac12+\frac13", 0),
        ("Find $2^{10}$.", "1024", "2^{10}+0", 0),
        (r"Find $\sqrt{16}$.", "4", r"1\cdot\sqrt{16}", 0),
        ("", "1", r"\int_0^1 2x\,dx=1", 1),
        ("", "1.5", r"1\frac12", 1),
        ("", "-0.5", r"-\frac{1}{2}", 1),
        ("", "-0.5", r"\frac{1}{-2}", 1),
        (r"Simplify $\sqrt{53}$.", r"\sqrt{53}", r"x=\sqrt{53}", 1),
        ("", "1023", "2^{10}-1", 1),
    ],
)
def test_an_expression_must_be_evaluated(prompt, gold, answer, expected):
    assert boxed(gold, answer, prompt) == expected


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [
        (OUTSIDE, r"x>4 \text{ or } x<1", 1),
        (OUTSIDE, r"1>t \quad\text{or}\quad 4<t", 1),
        (OUTSIDE, r"x<1 \lor x>4", 1),
        (OUTSIDE, r"(x<1) \cup (x>4)", 1),
        (OUTSIDE, "x<1, x>4", 1),
        (OUTSIDE, r"\{x \mid x<1 \text{ or } x>4\}", 1),
        (OUTSIDE, r"x\in(4,+\infty)\cup(-\infty,1)", 1),
        (OUTSIDE, r"(-\infty,1) \text{ or } (4,\infty)", 1),
        (OUTSIDE, r"x<1 \text{ and } x>4", 0),
        (OUTSIDE, r"x\le1 \text{ or } x>4", 0),
        (OUTSIDE, r"x>1 \text{ or } x<4", 0),
        (OUTSIDE, r"x<1 \text{ or } x>4 \text{ or } x=2", 0),
        (OUTSIDE, r"x<1 \text{ or } y>4", 0),
        (OUTSIDE, r"2x<2 \text{ or } 2x>8", 0),
        (OUTSIDE, "x^2-5x+4>0", 0),
        (OUTSIDE, "x<1", 0),
        (OUTSIDE, "1, 4", 0),
        (r"x<1 \text{ or } x>4", "x>4 or x<1", 1),
        (r"x<1 \text{ or } x>4", r"x<1 \text{ and } x>4", 0),
        (r"x\in(-\infty,-2]\cup[\frac12,\infty)", r"x\leq-2 \text{ or } x\geq 0.5", 1),
        (r"(-\infty,-\sqrt2)\cup(\sqrt2,\infty)", r"x<-\sqrt{2} \text{ or } x>\sqrt{2}", 1),
        (r"(0,1)\cup[2,3]", r"0<x<1 \text{ or } 2\le x\le3", 1),
        (r"\{0\}\cup[2,\infty)", r"a=0 \text{ or } a\ge2", 1),
        (r"(-\infty,a)\cup(b,\infty)", r"x<a \text{ or } x>b", 1),
        (r"(0,1)\cup(1,\infty)", r"x>0 \text{ and } x\ne1", 1),
        (r"(0,1)\cup(1,\infty)", r"x>0, x\neq1", 1),
        (r"\mathbb{R}\setminus\{3\}", r"x<3 \text{ or } x>3", 1),
        (r"(-\infty,3)\cup(3,\infty)", r"x\ne3", 1),
        ("2<x<6", r"x>2 \text{ and } x<6", 1),
        ("2<x<6", "6>x>2", 1),
        ("[2,6)", r"x\ge2 \land x<6", 1),
        ("(a,b)", "a<x<b", 1),
        ("(2,6)", r"x>2 \text{ or } x<6", 0),
        ("(2,6)", r"2<x\le6", 0),
        ("(2,6)", "|x-4|<2", 0),
        ("2, 6", "2<x<6", 0),
        ("x>2", r"x>2 \text{ or } x>3", 0),
        ("x<3", "2x<6", 0),
        ("x<3", "y<3", 0),
        ("x<3", "3", 0),
        ("|x|>2", r"x<-2 \text{ or } x>2", 1),
        ("y>2x+1", "y-2x>1", 1),
        (r"\emptyset", r"\text{no solution}", 1),
        (r"\emptyset", r"\{\}", 1),
        ("no solution", "5", 0),
        (r"(-\infty,\infty)", r"\text{all real numbers}", 1),
    ],
)
def test_inequalities_are_sets(gold, answer, expected):
    assert boxed(gold, answer) == expected


@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("1,2,3", "The solutions are x = 3, x = 1, and x = 2.", 1),
        ("1,2,3", "The solutions are **x = 1**, **x = 2**, and **x = 3**.", 1),
        ("1,2,3", "So $x_1 = 1$, $x_2 = 2$, and $x_3 = 3$.", 1),
        ("1,2,3", "The answer is x = 1, 2, and 3.", 1),
        ("1,2,3", "The answers are 1, 2, and 3.", 1),
        ("1,2,3", r"The values are \(1, 2,\) and \(3\).", 1),
        (r"0,\pi", r"The angles at which $\sin t = 0$ are: $t = \pi, 0$.", 1),
        ("1,2,3", "Thus x = 1, x = 2, or x = 3.", 1),
        ("1,2,3", r"\boxed{x=1,\ x=2,\text{ and } x=3}", 1),
        ("1,2,3", r"\boxed{1}, \boxed{2}, and \boxed{3}", 1),
        ("1,2", "The solutions are:\n- $x = 1$\n- $x = 2$", 1),
        ("6", "2x = 12\nx = 12/2\nx = 6", 1),
        ("1,2", "Hence $x=1$, and $x=2$.", 1),
        ("x=1,2,3", "Hence $x=1$; $x=2$; and $x=3$.", 1),
        ("(1,2,3)", "So $x=1$, $y=2$, and $z=3$.", 1),
        ("(1,2),(3,4),(5,6)", "The points are $(3,4)$, $(1,2)$, and $(5,6)$.", 1),
        ("3", "Hence x = 1, x = 2, and x = 3.", 0),
        ("2", "The answer is $k=2$, and $k=5$.", 0),
        ("2,5", "The answer is $k=2$, $k=5$, as well as $k=8$.", 0),
        ("1,2,3,4", "Hence x = 1, x = 2, and x = 3.", 0),
        ("14", "We have 3 + 4 = 7, and 7 * 2 = 14.", 1),
        ("6", "So x = 3, and y = 6.", 1),
        ("(1,2)", r"\boxed{y=2, x=1}", 1),
        ("(1,2)", r"\boxed{y=1, x=2}", 0),
        ("(1,2)", r"\boxed{x=1 \text{ or } x=2}", 0),
        ("x=1, y=2", r"\boxed{(x,y)=(1,2)}", 1),
        ("x=1, y=2", r"\boxed{(y,x)=(1,2)}", 0),
        ("(x,y)=(1,2)", r"\boxed{y=2, x=1}", 1),
        ("x=2, y=1", r"\boxed{(2,1)}", 1),
        ("x=1, y=2", r"\boxed{(2,1)}", 0),
        ("x=1, y=2", r"\boxed{x=2, y=1}", 0),
        ("x_1=1, x_2=2", r"\boxed{2, 1}", 1),
        (r"\frac{1\pm\sqrt5}{2}", r"\boxed{\frac{1-\sqrt5}{2}, \frac{1+\sqrt5}{2}}", 1),
        (r"\frac{1\pm\sqrt5}{2}", r"\boxed{\frac{1+\sqrt5}{2}}", 0),
        (r"(3,\frac\pi2)", r"\boxed{r=3, \theta=\pi/2}", 1),
        (r"\pm2", r"\boxed{x=2 \text{ or } x=-2}", 1),
        (OUTSIDE, "So $x<1$ or $x>4$.", 1),
        (OUTSIDE, r"$\boxed{x<1}$ or $\boxed{x>4}$", 1),
        ("(2,6)", "The answer is $x>2$ and $x<6$.", 1),
        ("(2,6)", "The answer is $x>2$ or $x<6$.", 0),
    ],
)
def test_a_list_must_have_the_references_members(gold, response, expected):
    assert outcome(gold, response) == expected


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [
        ("x^2+C", r"x^2+C \text{ (where C is an arbitrary constant)}", 1),
        ("x^2+C", r"x^2+C,\quad C\in\mathbb{R}", 1),
        ("x^2+C", r"x^2+c, \text{ with } c \text{ a constant of integration}", 1),
        ("x^2+C", r"x^2+K \text{ for some constant } K", 1),
        ("x^2+C", r"x^2+C,\ C\text{ constant}", 1),
        ("f(x)=ax+b", r"f(x)=ax+b \text{ for some real numbers } a \text{ and } b", 1),
        ("f(x)=ax", r"f(x)=ax \text{ where } a \text{ is a constant}", 1),
        ("f(x)=kx", r"f(x)=kx \text{ for any real } k", 1),
        ("f(x)=x", r"f(x)=x \quad \forall x\in\mathbb{R}", 1),
        ("f(x)=0", r"f(x)=0 \text{ for all } x", 1),
        ("f(x)=x", r"f(t)=t \text{ for every real number } t", 1),
        ("f(n)=n+1", r"f(n)=n+1 \text{ for all positive integers } n", 1),
        ("2^n", r"a_n=2^n \quad (n\geq0)", 1),
        ("2^n", r"2^n, n=1,2,3,\ldots", 1),
        ("1/x", r"\frac1x,\ x\ne0", 1),
        (r"\ln x", r"\ln x \text{ for } x>0", 1),
        ("18", r"18 \text{ for adults}", 1),
        ("x>2", r"x>2,\ x\in\mathbb{R}", 1),
        (ANGLES, rf"x={ANGLES} \text{{ for any integer }} k", 1),
        (ANGLES, rf"{ANGLES}\ (k\in\mathbb Z)", 1),
        (ANGLES, rf"{ANGLES}\quad k\in\mathbb{{Z}}", 1),
        (ANGLES, r"\frac{\pi}{4}+n\pi, \text{ where } n \text{ is an integer}", 1),
        (rf"{ANGLES}, k\in\mathbb{{Z}}", ANGLES, 1),
        (r"2k\pi, 1+2k\pi", r"x=2k\pi \text{ or } x=1+2k\pi,\ k\in\mathbb{Z}", 1),
        (r"x^2 \text{ for } x>0", r"x^2,\ x>0", 1),
        (r"n \text{ for odd } n", r"n \text{ for odd } n", 1),
        (r"f(x)=x, f(x)=-x", r"f(x)=x \text{ for all } x \text{ or } f(x)=-x \text{ for all } x", 1),
        ("a=1, b>2", "b>2, a=1", 1),
        ("x^2+C", r"x^3+C \text{ for some constant } C", 0),
        ("x^2", r"x^2 \text{ for all } x, \text{ or } x^3", 0),
        ("x^2", r"x^2 \text{ for all } x \text{ or } x^3 \text{ for all } x", 0),
        ("n", r"n \text{ if } n>3, \text{ otherwise } 0", 0),
        ("2", r"2x \text{ for } x=1", 0),
        ("18", r"18 \text{ is wrong}", 0),
        ("18", r"18 \text{ at most}", 0),
        ("18", r"18 \text{ plus one}", 0),
        ("18", r"18 \text{ factorial}", 0),
        (rf"{ANGLES}, k\in\mathbb{{Z}}", rf"{ANGLES}, k\in\mathbb{{N}}", 0),
        (r"x^2 \text{ for } x>0", r"x^2 \text{ for } x<0", 0),
        (ANGLES, rf"{ANGLES}, k\in\mathbb{{R}}", UNDECIDED),
        (ANGLES, rf"{ANGLES}, k\ge0", UNDECIDED),
        (ANGLES, rf"{ANGLES} \text{{ for even }} k", UNDECIDED),
        (ANGLES, rf"{ANGLES} \text{{ for }} k=0", UNDECIDED),
        ("2^n-1", r"2^n-1 \text{ for } n\ge5", UNDECIDED),
        ("2^n-1", r"2^n-1 \text{ for } n<0", UNDECIDED),
        ("f(x)=x^2", r"f(x)=x^2 \text{ for } x>0", UNDECIDED),
        ("f(x)=x^2", r"f(x)=x^2 \text{ for integer } x", UNDECIDED),
        ("f(x)=x^2", r"f(x)=x^2 \text{ for no } x", UNDECIDED),
        ("x>2", r"x>2,\ x\in\mathbb{Z}", UNDECIDED),
        ("5", r"5 \text{ when } x=2", UNDECIDED),
        ("5", r"5 \text{ if it is even}", UNDECIDED),
        (r"x^2 \text{ for } x>0", "x^2", UNDECIDED),
    ],
)
def test_a_qualifier_must_not_change_the_answer(gold, answer, expected):
    assert boxed(gold, answer) == expected


def test_a_qualifier_in_prose_is_not_the_answer():
    assert outcome("2^n-1", r"So $a_n = 2^n-1$ for all $n \ge 1$.") == 1
    assert outcome("x^2+C", "We get $x^2+C$, where $C$ is a constant.") == 1
    assert outcome("x>2", "The inequality holds for $x>2$.") == 1


@pytest.mark.parametrize(
    "blank",
    ["", " ", "?", r"\,", r"\ \ ", r"\qquad", r"\square", r"\_\_", r"\cdots", r"\phantom{7}", r"\text{?}", "~",
     r"\hspace{1cm}", r"\underline{\hspace{2em}}", r"\phantom{\frac{1}{2}}", r"\text{your answer}", r"\rule{1em}{0pt}"],
)  # fmt: skip
def test_a_blank_box_is_no_answer(blank):
    posed = rf"We need $2+\boxed{{{blank}}}=11$."
    assert outcome(9, posed + r" It is $\boxed{9}$.") == 1
    assert outcome(9, posed + " The answer is 9.") == 1
    assert outcome(9, posed + r" It is $\boxed{8}$.") == 0
    assert outcome(11, posed) == 0


def test_what_is_invisible_is_not_read():
    assert [boxed(gold, r"\phantom{7}6") for gold in (6, 7, 13, 76)] == [1, 0, 0, 0]
    assert boxed(7, r"\phantom{7}") == 0


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [
        ("f(x)=x^2+1", "f(u)=1+u^2", 1),
        (r"f(x)=\sin x", r"f(\theta)=\sin\theta", 1),
        ("f(x,y)=x-y", "f(a,b)=a-b", 1),
        ("f(x,y)=x-y", "f(y,x)=y-x", 1),
        ("f(x)=x, f(x)=-x", r"f(t)=-t \text{ or } f(t)=t", 1),
        ("f(x)=x, g(x)=2x", "g(t)=2t, f(t)=t", 1),
        ("f(x)=x, g(x)=2x", "(g(t),f(t))=(2t,t)", 1),
        ("(f(x),g(x))=(x,2)", "f(x)=x, g(x)=2", 1),
        ("f(x)=5", "f(t)=5", 1),
        ("a_n=2^n", "a_k=2^k", 1),
        ("3x", "g(t)=3t", 1),
        ("g(x)=3x", "3x", 1),
        ("y=3x", "g(x)=3x", 1),
        ("g(x)=3x", "g(t)=3x", 0),
        ("g(x)=3x", "g(x)=3t", 0),
        ("g(x)=3x", "g(t)=4t", 0),
        ("g(x)=3x", "f(x)=3x", 0),
        ("g(x)=3x", "g(3)=9", 0),
        ("f(x)=x+a", "f(a)=2a", 0),
        ("f(x)=ax^2", "f(a)=xa^2", 0),
        ("f(x,y)=x-y", "f(y,x)=x-y", 0),
        ("f(x)=x, g(x)=2", "(f(x),g(x))=(2,x)", 0),
        ("c", "f(x)=x", 0),
        ("x+1", "y+1", 0),
    ],
)
def test_a_function_may_rename_its_arguments(gold, answer, expected):
    assert boxed(gold, answer) == expected


@pytest.mark.parametrize(
    ("gold", "answer", "expected"),
    [
        (r"2\pi\sqrt{\frac{m}{k}}", r"\frac{2\pi\sqrt{m}}{\sqrt{k}}", 1),
        (r"\sqrt{2gh}", r"\sqrt{2g}\sqrt{h}", 1),
        (r"x^{5/2}", r"\sqrt{x^5}", 1),
        (r"\sqrt[3]{ab}", r"\sqrt[3]{a}\sqrt[3]{b}", 1),
        (r"\frac{\sqrt{x}}{x}", r"\sqrt{\frac1x}", 1),
        (r"v=\sqrt{\frac{GM}{r}}", r"v=\frac{\sqrt{GM}}{\sqrt r}", 1),
        (r"\sqrt{x^2+x}", r"\sqrt{x}\sqrt{x+1}", 1),
        (r"\sqrt{1-x^2}", r"\sqrt{1-x}\sqrt{1+x}", 1),
        (r"\frac{1}{\sqrt{1-x^2}}", r"\sqrt{\frac{1}{1-x^2}}", 1),
        (r"\ln(ab)", r"\ln a+\ln b", 1),
        ("|x|", r"\sqrt{x^2}", 1),
        ("x", r"\sqrt{x}\sqrt{x}", 1),
        ("-2", r"\sqrt[3]{-8}", 1),
        (r"\sqrt{a+b}", r"\sqrt a+\sqrt b", 0),
        (r"\sqrt{\frac{g}{L}}", r"\sqrt{\frac{L}{g}}", 0),
        (r"\sqrt{x}", r"-\sqrt{x}", 0),
        (r"\sqrt{x}", r"\sqrt{-x}", 0),
        (r"\sqrt{x-100}", r"\sqrt{x-200}", 0),
        ("x", r"\sqrt{x^2}", 0),
        ("2x", r"\sqrt{4x^2}", 0),
        ("2x", "2|x|", 0),
        ("5-x", "|x-5|", 0),
        (r"\ln|x|", r"\ln x", 0),
        (r"a\sqrt2", r"\sqrt{2a^2}", UNDECIDED),
    ],
)
def test_roots_are_compared_where_both_are_real(gold, answer, expected):
    assert boxed(gold, answer) == expected


def test_case_matters_where_both_cases_are_used():
    assert boxed(r"\frac{R}{r}", r"\frac{r}{R}") == 0
    assert boxed("R+r", "2r") == 0
    assert boxed(r"\pi R^2", r"\pi r^2", "Two circles have radii $r$ and $R$.") == 0
    assert boxed(r"\pi R^2", r"\pi r^2", "A circle has radius $R$.") == 1


@pytest.mark.parametrize(
    ("gold", "response"),
    [
        ("4", r"\boxed{9^{9^{9^9}}}"),
        ("4", r"\boxed{x \equiv 4 \pmod 7}"),
        ("five", "5"),
        (r"5\text{ cm}", r"\boxed{5\text{ km}}"),
        ("18", "She has 18 eggs after 3 days."),
    ],
)
def test_an_answer_that_cannot_be_decided_is_the_responses_fault(gold, response):
    [score] = rk.load("math", timeout=1).score([rk.Sample("", response, gold)])
    assert (score.value, score.response_fault) == (None, True)


@pytest.mark.parametrize("gold", [None, "see the key", r"\frac{1}{", "1/0", "9^{9^{9^9}}"])
def test_an_unusable_reference_is_the_rows_fault(gold):
    [score] = rk.load("math", timeout=1).score([rk.Sample("", "4", gold)])
    assert (score.value, score.response_fault) == (None, False) and "reference" in score.reason


def test_no_answer_to_a_reference_that_is_a_word_is_wrong():
    assert [outcome("yes", response) for response in ("", "No.", "Yes.")] == [0, 0, 1]
