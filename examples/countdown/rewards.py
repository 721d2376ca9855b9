"""Countdown's two rewards. They see the prefill, and then the response."""

import ast
import operator
import re
from fractions import Fraction

ANSWER = re.compile(r"<answer>([\d\s+*/()-]{1,100})</answer>")
OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def tagged(response, problem):
    return float(bool(ANSWER.search(response)))


def solved(response, problem):
    answer = ANSWER.search(response)
    if not answer or sorted(map(int, re.findall(r"\d+", answer[1]))) != sorted(problem.nums):
        return 0.0
    try:
        return float(value(ast.parse(answer[1].strip(), mode="eval").body) == problem.target)
    except (SyntaxError, ValueError, ZeroDivisionError):
        return 0.0


def value(node):
    """A model's text is never given to eval."""
    if isinstance(node, ast.Constant):
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in OPERATORS:
        return OPERATORS[type(node.op)](value(node.left), value(node.right))
    raise ValueError("not arithmetic")
