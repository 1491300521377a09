"""Each rule of the grader, on cases other than those that it was written for. The verdicts are model-labelled."""

import pytest

from r2t_lmeval.scoring.benchmarks import get_benchmark
from r2t_lmeval.scoring.equivalence import same_answer
from r2t_lmeval.scoring.grading import Grader

aime, gpqa, mathvision = (get_benchmark(name).grade for name in ("aime25", "gpqa_diamond", "mathvision"))
custom = Grader()


def cases(table):
    """Each line is a gold, then after ` ~ ` the answers that are right, and after ` ! ` those that are wrong."""
    for line in table.strip().splitlines():
        accepted, *rejected = line.split(" ! ")
        gold, *accepted = accepted.split(" ~ ")
        for answers, right in ((accepted, True), (rejected, False)):
            yield from ((gold.strip(), answer.strip().replace("⏎", "\n"), right) for answer in answers)


BOXED = r"""
R-r ~ -r+R ! r-R ! 0
2N ~ N+N ! 2n
R ~ R ! r
n ~ n ! N
mgh ~ m \cdot g \cdot h ! Mgh ! mgH
\Omega ! \omega
v_A ! v_a
\frac{GM}{R^2} ~ GM/R^2 ! \frac{gm}{r^2}
\Delta x + \delta ! \delta x + \Delta
Ax+b ! ax+b
E^2 ! e^2
\text{Evelyn} ~ evelyn ~ \textbf{EVELYN}
No ~ \text{no} ! \text{on}
1011_2 ~ 1011_{2} ~ (1011)_2 ~ 1011 ~ 1011 \text{ (base 2)} ~ 1011_{\text{two}} ! 1011_3 ! 1010_2 ! 1011_{10}
1A_{16} ~ \text{1A}_{16} ! 1A_{12}
3, 3, 5 ~ 5, 3, 3 ~ 3, 5 \text{ and } 3 ! 3, 5 ! 3, 5, 5 ! \{3, 5\} ! (3, 5)
4 ! 4, 4 ! 4, 5 ! \pm 4 ! 4 \text{ or } 5
x, x, y ! x, y, y
1 \pm \sqrt{2} ~ 1+\sqrt2, 1-\sqrt2 ! 1+\sqrt2
-3, 3 ~ \pm 3 ~ x = 3 \text{ or } x = -3 ~ \{3, -3\} ~ x = \pm 3 ! 3
\{1\pm\sqrt{5},-2\} ~ -2, 1+\sqrt5, 1-\sqrt5 ! -2, 1+\sqrt5
(1,2), (3,4) ~ (3,4), (1,2) ! (2,1), (3,4)
x=1, y=2 ~ y=2, x=1 ! x=2, y=1
100, 200 ~ 200, 100 ~ 100,200 ~ 200,100
3, 8 ~ 3\text{ cm}, 8\text{ cm} ~ x_1 = 8,\ x_2 = 3
10-15 ~ 10\text{--}15 ~ 10 \text{ to } 15 ~ 10 - 15 ! 20-25 ! -5 ! 15-10
2 ! 5-3 ! 2 xy ! 2 xyz ! 2 \text{ fails} ! 2 \text{ (incorrect)} ! 2 \text{ does not work} ! 2\text{ thirds}
2 ! 2 \text{ exceeds the limit}
2 ! 2 \text{ is the wrong answer} ! 2\text{ at least} ! 2 \text{ maybe} ! 2\mathrm{e} ! 2 \text{ rejected} ! 2\mu
2 ! 2\text{ cm or more}
2 ~ 2 \text{ distinct ways} ~ 2\text{ children} ~ 2 \text{ cups of flour} ~ 2\,\mu\text{F} ~ 2\,\mathrm{k\Omega}
2 ~ 2cm ~ 2 m/s ~ 2^{nd}
2 ~ 2\ \text{J}/(\text{kg}\cdot\text{K}) ~ 2^\circ\text{C} ~ 2 \text{ years old} ~ 2\text{ square units}
2 ~ 2 \text{ 个} ~ 2\text{nd}
2 ~ \text{2 hours} ~ 2\ \mathrm{kg\,m^{2}\,s^{-2}} ~ 2 \text{ dollars per hour} ~ \text{Total} = 2 ~ \approx 2
9 \text{ m/s}^2 ~ 9\,\mathrm{m\,s^{-2}} ~ 9 \text{ meters per second squared} ~ 9\frac{\text{m}}{\text{s}^2}
9 \text{ m/s}^2 ! 9 \text{ m/s}
5 \text{ mV} ~ 5 \text{ millivolts} ! 5 \text{ MV}
60 mph ~ 60 \text{ miles per hour} ! 60 \text{ km/h}
8 \text{ cubic feet} ~ 8\text{ ft}^3 ! 8\text{ ft}^2
5 apples ~ 5 \text{ red apples} ! 5 \text{ pears}
\frac{270}7\text{ degrees} ~ \frac{270}{7}^\circ ~ \frac{270}{7}
3.14 ~ \pi ~ 3.1449 ~ \frac{22}{7} ~ 3.135 ! 3.145 ! 3.1 ! -3.14
-0.0123 ~ -0.01234 ~ -1.23\times10^{-2} ! -0.0124 ! -0.012
6.02e23 ~ 6.022 \times 10^{23} ! 6.03 \times 10^{23}
1.60 \times 10^{-19} ~ 1.602\cdot10^{-19}\text{ C} ! 1.61\times10^{-19}
0.33 ! \frac13 ! 0.331
2.5 ! 2.51
314 ! 314.2
33.3\% ~ \frac13 ~ 33.33\% ! 0.33
(1.41, 2) ~ (\sqrt2, 2) ! (2, \sqrt2)
0.6666666666666666 ~ \frac23
\sqrt{2} ~ \sqrt2 \approx 1.41 ~ x = \sqrt{2} \ (\approx 1.414) ! 1.414 ! x \approx 1.414
[2, \infty) ~ x \geq 2 ~ 2 \le y ~ x >= 2 ~ x ≥ 2 ! x > 2 ! x \le 2
(-\infty, 2) \cup (3, \infty) ~ x < 2 \text{ or } x > 3 ! x < 2 ! 2 < x < 3
x > \frac12 ~ (0.5, \infty) ~ 2x > 1 ~ x \in (\frac12, \infty) ! [0.5, \infty) ! y > \frac12
(1, 3) ~ x > 1 \text{ and } x < 3 ~ 3 > x > 1 ~ 1, 3 ! x > 1 \text{ or } x < 3 ! [1, 3]
f(x)=x^2 ~ f(x) = x^2 \quad \forall x \in \mathbb{R} ~ f(x)=x^2, \text{ for every real number } x
f(x)=x^2 ! f(x)=x^2 \text{ for all } x > 5
1234567 ~ 1,\!234,\!567 ~ 1\,234\,567 ~ 1{,}234{,}567 ~ {\color{blue} 1234567} ~ \Large\mathsf{1234567}
1234567 ~ \bm{1234567}
17 ~ 17 \pmod{100} ~ x \equiv 17 \mod 1000 ! 17 \bmod 5 ! 18 \pmod{100}
x \equiv 3 \pmod{7} ~ x\equiv 3 \pmod 7 ! x \equiv 3 \pmod{5}
y = 2x + 3 ~ 2x - y + 3 = 0 ~ 2y = 4x + 6 ~ 2x+3 ! y = 4x + 6
\frac{x^2}{4}+y^2=1 ~ x^2+4y^2=4 ! x^2+4y^2=1 ! 1
x = 1 ~ 1 ! x^2 = 1 ! y = 1
\begin{pmatrix} 1/5 \\ 2 \end{pmatrix} ~ (0.2, 2) ~ \frac15\begin{pmatrix} 1 \\ 10 \end{pmatrix} ! (2, 0.2)
(1,2,3) ~ \begin{bmatrix} 1 \\ 2 \\ 3 \end{bmatrix} ~ \left\langle 1,2,3 \right\rangle ~ [1, 2, 3]
(1,2,3) ! \langle 3,2,1 \rangle
\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix} ~ \begin{bmatrix} 1 & 2 \\ 3 & 4 \end{bmatrix} ! (1,2,3,4)
2i ~ (1+i)^2 ~ 2e^{i\pi/2} ! -2i ! 2
-1 ~ i^2
i ~ \frac{1+i}{1-i}
2\sqrt{x+1} ~ 2*sqrt(x+1) ~ sqrt(4*(x+1)) ! 2*sqrt(x)+1
x^{10} + \ln 2 ~ x**10 + ln(2) ! x**1 + ln(2)
\frac{1}{8} ~ 2**-3 ~ 2^(-3) ~ 2⁻³ ~ \frac18 \text{ or } 0.125
C) 9 ~ C ~ \text{(C) } 9 ! B
\gamma ! \Gamma
2I ~ I + I ! 2i
$T$ ~ x = T ! t
52_8 ~ 52₈ ! 52₉ ! 52_b ! x = 52_9
1, 1, 2, -2 ~ 1, 1, \pm 2 ! 1, \pm 2, 2
12 ! 12 \text{ works only sometimes} ! 12 \text{ leads to a contradiction} ! 12 \text{ in theory} ! 12 abs
12 ~ 12\,{}^{\circ}\mathrm{C} ~ 12 \text{ GeV}/c^2 ~ 12 \text{ N (upward)} ~ \text{approximately } 12
12 ~ n = 12 \text{ only} ~ 12 \text{ students in total} ~ \hspace{2pt}12
0.333 ~ 0.\overline{3}
\frac{1}{6} ~ 0.1\overline{6} ! 0.\overline{16}
x = 2.83 ~ x = 2\sqrt2 ! y = 2\sqrt2
5 m ~ 5 \text{ meters} ! 5 \text{ cm}
(0, 1] ~ \{x \mid 0 < x \le 1\} ! 0 \le x < 1
x + y \le 3 ~ 2x + 2y \le 6 ~ -x-y \ge -3 ! -x-y \le -3 ! x + y < 3
f(n) = n+1 ~ f(n)=n+1,\ n \in \mathbb{Z} ! f(n) = n+1 \text{ for some } n
\begin{pmatrix} 3 \\ 4 \end{pmatrix} ~ (3,4)^T ~ <3,4> ~ \begin{pmatrix} 3 \\[4pt] 4 \end{pmatrix} ! 3 < x < 4
y'+x ~ x+y^{\prime} ! y''+x ! y+x
f'(x) = 2x ~ f^\prime(x) = x+x ! f(x) = 2x ! f''(x) = 2x
\theta_1' - \theta_1 ~ -\theta_{1} + \theta_{1}^{\prime} ! 0 ! \theta_1 - \theta_1'
(x+y)' + 1 ! x+y+1
\frac{dy}{dx} = x ~ \dfrac{dy}{dx} - x = 0 ! \frac{dy}{dx} = 2x ! \frac{dz}{dx} = x
\left.\frac{\partial U}{\partial V}\right|_{T} = \frac{a}{2} ~ \frac{\partial U}{\partial V}\big|_T = 0.5a ~ a/2 ! a
P|_{t=0} + a ~ a + P|_{t=0} ! P|_{t=0} + 2a ! P|_{t=1} + a
\sqrt{3}\begin{pmatrix} 1 \\ 2 \end{pmatrix} ~ (\sqrt3, \sqrt{12}) ! \sqrt{3}\begin{pmatrix} 2 \\ 1 \end{pmatrix}
u = \pi\begin{pmatrix} 1 \\ 2 \end{pmatrix} ~ (\pi, 2\pi) ! u = \pi\begin{pmatrix} 1 \\ 3 \end{pmatrix}
u = \begin{pmatrix} 1 \\ 2 \end{pmatrix} ~ u = (1, 2) ! w = \begin{pmatrix} 1 \\ 2 \end{pmatrix}
\sqrt2\begin{pmatrix} 1 & 0 \\ 0 & 1 \end{pmatrix} ! \sqrt2\begin{pmatrix} 1 & 0 \\ 0 & 3 \end{pmatrix}
1+2^{-400} ~ 1+\frac{1}{4^{200}} ! 1+2^{-399}
\gamma_1 + 2 ~ 2+\gamma_{1} ! 2+\gamma_2
1.5/3 ~ \frac12 ! 2
AC ~ A, C ~ \text{A and C} ! A ! A, B, C
2\varphi_0 ~ 2\phi_{0} ! 2\phi_1
E. coli ~ \text{E. coli} ! E
(0, 1) ~ 0, 1 ! \{0, 1\} ! 1, 0
0, 1 ~ \{0, 1\} ! 0 < x < 1 ! [0, 1]
(\pm 1, \pm 2) ~ (1, 2), (-1, 2), (1, -2), (-1, -2) ! (1, 2), (-1, -2)
(1 \pm a, 2 \mp a) ~ (1-a, 2+a), (1+a, 2-a) ! (1+a, 2+a), (1-a, 2-a)
a=b=c ~ a = b = c ~ c=b=a ! a=c
x=y=1 ~ y=x=1 ! x=1 ! x=z=1
5 \pm 1 ~ 4, 6 ~ (5 \pm 1)\text{ cm} ~ 5 \mp 1 ! 5 \pm 2 ! 5
\frac{1\pm\sqrt5}{2} ~ \frac{1-\sqrt5}{2}, \frac{1+\sqrt5}{2} ~ \frac12 \pm \frac{\sqrt5}{2} ! \frac{-1\pm\sqrt5}{2}
x=1, y=2 ~ (x, y) = (1, 2) ~ (y, x) = (2, 1) ! (x, y) = (2, 1)
(x, y) = (1, 2) ~ y=2, x=1 ~ 1, 2 ~ (1, 2) ! 2, 1 ! x=2, y=1
y = 2x + 3 ~ y = x + \frac{y+3}{2}
true ~ \text{Yes} ~ True ! \text{No}
m+n-\gcd(m,n) ~ n+m-\operatorname{gcd}(m, n) ~ n+m-\text{gcd}(m,n) ! m+n-1
\operatorname{lcm}(a,2(b+1)) ! 2a(b+1)
6 ~ \gcd(12, 18) ~ 2(3) ~ (2)(3) ~ 12\left(\frac12\right) ~ \log_2(64) ! 4(2) ! 5(1)
\binom{5}{2}\binom{4}{2} ~ 60 ~ 6{5 \choose 2} ~ \dbinom{5}{3}6 ! 16
2\frac{1}{2} ~ 2.5 ! 2\left(\frac{1}{2}\right)
5 ~ \text{largest at } x=5 ~ s=\frac12at^2=5 ! 2 \text{ when } x = 5
(n+1)n \text{ OR } 2\binom{n+1}{2} ~ n^2+n ! n^2
x=1 \text{ OR } x=2 ~ 2, 1 ! x=1
No ~ \text{No such set exists.} ~ \text{No, it cannot} ! \text{Yes, there is} ! \text{No, it cannot if n is odd}
f'(0)+1 ~ 1+f'(0) ! 1
f(1)+f(2) ~ f(2)+f(1) ! f(3)
\frac{d}{dx}y ! 0
\sum_{i=1}^n a_i b_i ! \frac1n\sum_{i=1}^n a_i \sum_{i=1}^n b_i
\sum_{i=1}^n i ~ \frac{n(n+1)}{2}
P(1+r)^T ~ (r+1)^{T}P ! P(1+r)
A^T B ! B^T A ! AB
(1, 2) ~ \begin{pmatrix} 1 & 2 \end{pmatrix}^T
\{x\}+1 ~ 1+\{x\} ! x+1
q\vec{v}\times\vec{B} ~ q(\vec{v} \times \vec{B}) ! q\vec{B}\times\vec{v} ! q\vec{v}\cdot\vec{B}
f(2)=3 ~ f(2)=\frac62 ! f(3)=3 ! f(2)=4
(10^{-20}, 1) ~ (0.1^{20}, 1) ! (10^{-21}, 1)
a=2, r=3 ~ (2, 3) ! (3, 2)
(1.41, 2) ~ \sqrt2, 2 ! 2, \sqrt2
(1, -1) ! \pm 1
\sigma_{\pm} ! \sigma_{\mp}
4\cos 20^\circ ~ 4\cos(20^{\circ}) ~ 4\sin 70^\circ ! 4\cos 20
m_{\max}=n^2-n ~ n(n-1) ! n^2
np.arcsin(10/13) ~ \arcsin\left(\frac{10}{13}\right) ! \arccos\left(\frac{10}{13}\right)
"""

RESPONSES = r"""
2, 5 ~ $x=\boxed{5}$ or $x=\boxed{2}$ ~ One root is \boxed{2}. The other is \boxed{5}. ~ \[\boxed{2}\]⏎\[\boxed{5}\]
2, 5 ! \boxed{2}, no, \boxed{5}
2, 5 ~ First \boxed{2}. Next \boxed{5}. So the roots are \boxed{2, 5}. ~ The roots are 2 and 5.
2, 5 ! \boxed{2}, \boxed{5} and \boxed{7}
5 ! \boxed{2} or \boxed{5} ! It is \boxed{2}, or possibly \boxed{5}. ! \boxed{2}. Alternatively, \boxed{5}.
5 ! Either $\boxed{5}$ or $\boxed{2}$
5 ! \boxed{2} if n is odd and \boxed{5} otherwise ! \boxed{2}, \boxed{5} ! \boxed{2} (or \boxed{5})
5 ! \boxed{2} / \boxed{5}
5 ! \boxed{5}, or 3 ! It is $\boxed{5}$ (or maybe $3$). ! \(\boxed{5}\) or \(-5\) ! \boxed{3} or 5.
5 ~ \boxed{5}, or 005. ~ $\boxed{5}$ minutes, or 300 ~ \boxed{5} or 500% ~ \boxed{5}, or 300 seconds ~ \boxed{5} or 10/2
2, 5 ~ $x = \boxed{5}$ or $2$.
5 ~ \boxed{5} or \boxed{5.0} ~ $m=\boxed{2}$ and $n=\boxed{3}$, so $m+n=\boxed{5}$
5 ~ \boxed{2}⏎⏎**Final Answer**⏎\boxed{5}
5 ~ \boxed{2}. Wait, that is wrong. Final answer: 5. ~ \boxed{5}. If the answer is 6, the sum is odd.
5 ~ \boxed{5}. The answer is 1 digit long.
5 ! \boxed{5} came first.⏎Final answer: 7
5 ~ \boxed{5}. For odd n the answer is 7.
5 ! \boxed{7}. For odd n the answer is 5. ! \boxed{5}. Hmm, let me count again.⏎$\boxed{1
5 ~ He runs **5 laps** in 20 minutes. ~ In **20** minutes he runs **5** laps. ~ **Step 3:** he runs 5 laps.
5 ~ He runs 5 laps in 20 minutes. ~ Answer: 5 seats are not taken. ! He runs **20 laps** in 5 minutes.
5 ~ Final answer: He runs **5** laps.⏎⏎Ask me for more! ~ The answer is 5.⏎We count laps rather than the 9 turns.
5 ! Answer: 5 is not possible.
5 ~ \boxed{3}, so \boxed{5} { {
5 ! Adding the **5** red ones gives a total of 7. ! Rather than **5**, we get 7. ! **Case 5** gives 9.
5 ! By **Step 5**, the total is 9. ! So the 5 cases result in 9. ! It could be **5**, or else maybe it is 3.
5 ! It is 3 if n is odd and 5 otherwise. ! It is 5 if n is odd and 3 otherwise.
2, 5 ! First \boxed{2}. Wait, I made an error. So it is \boxed{5}. ! \boxed{2} is wrong. The result is \boxed{5}.
7, 1, 7 ~ (i) \boxed{7}⏎(ii) \boxed{1}⏎(iii) \boxed{7} ! (i) \boxed{7}⏎(ii) \boxed{1}
2, 5 ~ \[\boxed{2}\]⏎\[\boxed{2, 5}\] ! \boxed{2, 7} or \boxed{2, 5}
5 ! So it is $\frac{\pi}{5}$. ! It equals 2^5. ! It is $5!$. ! The length is 5\sqrt{2} cm. ! It is 4 or 5.
5 ! It is not 5. ! We get $x + 5$.
5 ! It costs 5 million. ! It is between 3 and 5. ! The point is (2, 5). ! We get $\log 5$. ! It is √5. ! So x > 5.
5 ! The area is 5π.
5 ! The answer is 5 or 6. ! The answer is either 4 or 5. ! The answer is not 5. ! So x = 2 or x = 5.
5 ! The ratio is 2:5. ! It is $e^{5}$.
5 ~ So $x = 5$. ~ She pays $2 + $3 = $5 in all. ~ In step 3, x = 5. ~ There are 5 values of $x_1$. ~ It is 5 m long.
5 ~ It has (5 sides).
5 ~ The answer is 5.⏎Check: 5 * 3 = 15. ~ Answer: 5 (checked against 2 cases)
5 ~ The answer is 5 apples for the 3 boys. ~ 答案是 5。
5 ~ <answer>5</answer>⏎It took 3 steps. ~ <answer> $x = 5$ </answer> ~ <|begin_of_box|>5<|end_of_box|>
5 ~ 2 + 3⏎#### 5 ~ 2 + 3 = 5⏎A: 5 ~ It is the 5th day. ~ The answer is 5. That has an error of 2 percent.
Yes ~ Yes, it is. ! No, it is not. ! Yes, or no.
5 ~ Answer: First add 2 and 1.⏎Then we get 5. ~ Answer:⏎1. Add.⏎2. Get 5.
5 ~ The answer is 4. No, I miscounted: it is 5.
5 ~ The final answer is:⏎\[⏎5⏎\]⏎That took 2 tries. ~ <answer>The total is 5.</answer> Done in 2 steps.
5 cm ~ The side is 5 centimeters long. ! The side is 5 km long.
\frac13 ~ \boxed{\frac13}, so the answer is 0.33. ~ $\boxed{\frac13}$, or about $\boxed{0.33}$ ~ The chance is 1/3.
3\sqrt{5} ~ Thus the side has length $3\sqrt{5}$. ~ The answer is $\sqrt{45}$ units.
R-r ~ The gap is therefore $R - r$. ! The gap is therefore $r - R$.
x^2+1 ~ Hence the polynomial is \( x^2 + 1 \). ~ Answer: x**2 + 1
8 ! \boxed{3} (maybe \boxed{8}) ! <answer>3</answer> or <answer>8</answer> ! It is 3 times 8. ! It is $ab + 8$.
8 ~ I first got \boxed{3}, but the correct value is \boxed{8}. ~ Since $a=\boxed{3}$, we have $b=\boxed{8}$.
8 ~ \boxed{8}. A common wrong answer is 7. ~ \boxed{8}⏎(With replacement the answer would be 9.)
8 ~ Final Answer⏎⏎8⏎⏎That used 3 steps. ~ So the result is 8.⏎⏎Check: 8 * 3 = 24. ~ The answer is 8. Not 7.
ab+1 ~ So the total is $ab + 1$.
Paris ~ The answer is Paris, the capital. ~ \boxed{Lyon}. Final answer: Paris ! The answer is Paris, or Lyon.
Paris ~ <answer>Paris</answer> ~ Final answer - Paris
"""

LETTERS = r"""
C ~ <answer>⏎C⏎</answer> ~ <ANSWER>(C) 5 eV</ANSWER> ~ [ANSWER]C[/ANSWER] ~ Answer — C ~ Answer = C ~ Answer -> C
C ~ 答案: C ~ 故选C。
C ~ The best choice is C. ~ The answer is probably (C). ~ The answer to the question is **C**.
C ~ The right answer is therefore C.
C ~ \boxed{\mathbf{C}\quad 3} ~ \boxed{\color{red}{C}} ~ \boxed{\mathsf{C}} ~ \boxed{C} and \boxed{5}
C ~ \boxed{A}. No, \boxed{C}
C ! \boxed{A} or \boxed{C} ! \boxed{C} or \boxed{A} ! Answer: C or maybe A ! <answer>A or C</answer>
C ! \boxed{C \text{ or } D}
C ~ I choose C. ~ C is the correct answer. ~ Answer (C) ~ La réponse est C. ~ Final choice: C ~ \boxed{C\ 4.2}
C ~ \boxed{C}. At low pressure the answer is B. ~ \boxed{B}⏎Answer: C ! \boxed{C}. Again: \boxed{
C ! The wrong answer is C. ! Statement C is incorrect.
C ~ Answer: C⏎If the answer is B, the sign flips. ! The answer is most likely not C.
C ! The incorrect statement is C, so D.
"""


@pytest.mark.parametrize(("gold", "boxed", "right"), list(cases(BOXED)))
def test_boxed_answers(gold, boxed, right):
    assert custom({"answer": gold}, f"So we get $\\boxed{{{boxed}}}$.") is right


@pytest.mark.parametrize(("gold", "response", "right"), list(cases(RESPONSES)))
def test_whole_responses(gold, response, right):
    assert custom({"answer": gold}, response) is right
    if gold.isdigit():
        assert aime({"answer": gold}, response) is right


@pytest.mark.parametrize(("gold", "response", "right"), list(cases(LETTERS)))
def test_chosen_letters(gold, response, right):
    assert gpqa({"answer": gold}, response) is right


@pytest.mark.parametrize(
    ("gold", "boxed", "tolerance", "right"),
    [
        ("9.8", r"9.81\text{ m/s}^2", 0.01, True),
        ("100", "101", 0.01, True),
        ("100", "101.1", 0.01, False),
        ("-3e8", r"-2.998\times10^8", 0.01, True),
        (r"2\pi", "6.28", 0.01, True),
        ("0", "0.001", 0.01, False),
        ("2.83", r"2\sqrt2", 0, False),
        ("5 cm", "5.01 km", 0.01, False),
    ],
)
def test_a_tolerance_is_relative_and_replaces_rounding(gold, boxed, tolerance, right):
    assert Grader(tolerance)({"answer": gold}, f"\\boxed{{{boxed}}}") is right


@pytest.mark.parametrize(
    ("gold", "boxed", "right"),
    [("x+y=0", "0", False), ("2x - 3y = 6", "6", False), ("x+y=0", "y=-x", True), ("x=2", "2", True)],
)
def test_an_equation_is_not_answered_by_its_right_side(gold, boxed, right):
    assert same_answer(gold, boxed) == right


@pytest.mark.parametrize(
    ("question", "response", "gold"),
    [
        ("How long do 45 rooms take?", "It takes 15 hours to clean 45 rooms.", "15"),
        ("How long do 45 rooms take?", "She cleans 45 rooms in 15 hours.", "15"),
        ("Tom has 7 boxes left after some are lost. How many are left?", "After 3 are lost, he has 7 left.", "7"),
        ("Tom has 4 bags of 3 eggs. How many thirds?", "With 12 eggs the number of thirds is 4.", "4"),
    ],
)
def test_a_sentence_answers_with_the_number_that_the_question_did_not_give(question, response, gold):
    assert custom.extract({"problem": question, "answer": "1"}, response).split()[0] == gold
