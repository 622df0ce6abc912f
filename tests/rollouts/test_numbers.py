"""`final_number` is a reward, so a number that is wrongly taken for right is taught."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stagelm.rollouts import numbers

# A label, responses that are right, and responses that are wrong.
CASES = [
    ("2 million", ["2,000,000", "$2M", "2 Mio.", "2e6", "200万"], ["2 billion", "2", "2 thousand"]),
    ("2000000", ["2 million", "**2** million", r"\boxed{2} million", r"\boxed{2\text{ million}}", "$2m"], ["2 m"]),
    ("2", ["2 millimetres", "2 miles", "2nd"], ["2 million", "2-million", "2bn", r"$2$ million", "2 lakh", "12 cm^2"]),
    ("2500000", ["2.5 million", "2,5 Millionen", "2 million 500 thousand", "2 and a half million"], ["2.5"]),
    ("500000", ["5 hundred thousand", r"\boxed{\frac{1}{2} \text{ million}}"], ["2 million 500 thousand"]),
    ("5", ["5 km", "5kg", "5 K", "It is—5", "- 5", "5 kg of CO2", "５", "٥", "Rs.5", "8 minus 5"], ["5k", "5K", "5 k"]),
    ("5", [], ["–5", "−5", "—5", "－5", "‑5", "-€5", "$-5", "minus 5", "x = - 5", "±5", "3–5", "-**5**"]),
    ("5", [], ["5²", "5 squared", "√5", "sqrt(5)", "5π", "5 pi", "5x", "1:5", "2024-03-5", "1.2.5", "1 / 5", "2,5"]),
    ("-5", ["–5", "− 5", "negative 5", r"\boxed{–5}", "-$5"], ["5", "10-5", "10 − 5"]),
    ("5000", ["5k", "$5K", "5 × 10^3", "5x10³", r"$5 \times 10^{3}$"], ["5 km", "5"]),
    ("0.5", ["1/2", "½", "0,5", "50%", r"50\%", "5 tenths"], ["2 1/2", "2½", r"2 \frac{1}{2}", "2-1/2", "5%"]),
    ("2 1/2", ["2.5", "2½", "2 and 1/2", "5/2", r"\boxed{2\frac{1}{2}}"], ["1/2", "-2 1/2"]),
    ("1000", ["1 000", "1\u202f000", "1\xa0000", "1'000", "1’000", "1_000", r"1\,000", "1.000,00"], ["5 × 10^3"]),
    ("0", ["0,0"], ["1 000", "1'000", "1.000.000", "1/0"]),
    ("1 234 567,5", ["1,234,567.5", "1.234.567,50", "12,34,567.5"], ["567.5"]),
    ("100", ["In 2020 100 came"], ["1 100"]),
    ("12", ["12 cm^2", "12 cm²", "12cm2", "12 m^{3}", "12 m/s^2", "12 kg m^-3", "12 per km²", "12 in^2"], ["12^2"]),
    ("12", [r"\boxed{12 \text{ cm}^2}", r"$12\,\mathrm{m/s^2}$", "12 units^2", "12°"], [r"\boxed{12x^2}"]),
    ("12 cm^2", ["12", "12 square centimetres", "12 cm squared"], ["12 cm^3", "12 m²", "12 cm", "2"]),
    ("$5", ["5", "5 dollars"], ["5 cents", "€5"]),
    ("5 cm", ["$5$", "5 in all"], ["5 km"]),
    ("50%", ["50", "50 percent", "0.5", "1/2"], ["0.5%", "50‰", "5000"]),
    ("2", [], ["200%", "√12", "(1,2)"]),
    ("Es kostet 4,20 Euro.", ["4.2", "4,20 €", r"\boxed{4{,}20}"], ["9,20", "20", "420"]),
    ("12.5", ["12,5 Meter"], ["(12,5)", "125"]),
    ("24", ["2 dozen", "24 dozen", "Week 3:24"], ["3:24"]),
    ("5000000", ["5 M", "5  million", r"\boxed{x = 5\text{ million}}"], ["5 millionths"]),
    ("7", ["7 ft.²", "7 mol L^-1", "7 cm ^2", "7 grand total", "7 M&Ms"], ["7 grand", "7 M", "7T", "7 Billionen"]),
    (r"\frac{1}{2}", ["50%"], ["2  1/2"]),
    ("0.125", ["0,125"], ["125"]),
    ("1,2", [r"\boxed{1, 2}"], ["2"]),
    ("3:45", ["at 03:45"], ["1:15", r"\boxed{1:15}", "45"]),
    ("3:45 pm", ["3:45 p.m."], ["3:45 am"]),
    (r"2\pi", ["2π", "2 pi"], ["2"]),
]


@pytest.mark.parametrize(
    ("label", "response", "is_right"),
    [(label, text, texts is right) for label, right, wrong in CASES for texts in (right, wrong) for text in texts],
)
def test_a_number_is_read_whole(label, response, is_right):
    assert numbers.ends_on(numbers.in_label(label), response) == is_right
    assert numbers.ends_on(numbers.in_label(f"Since 3 + 4 = 7,\n#### {label}"), f"Of 7, we get {response}.") == is_right


@given(st.lists(st.sampled_from([*"0125 ,.'-–/:^{}$%²½ekmſİ", "million", " in", "cm", r"\boxed{"]), max_size=12))
def test_any_text_can_be_read(parts):
    numbers.final("".join(parts)), numbers.in_label("".join(parts)), numbers.is_amount("".join(parts))


@pytest.mark.parametrize("part", ["9", "1,", " 111", "1 ", "-", "1:", "1 million ", "m^2", "$", "*"])
def test_a_response_that_repeats_itself_is_read_quickly(part):
    began = time.process_time()
    numbers.final("1" + part * 10_000)
    assert time.process_time() - began < 2
