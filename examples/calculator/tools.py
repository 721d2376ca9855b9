"""A calculator. It reads arithmetic, and runs nothing else that the model writes."""

import ast
import operator

OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculate(expression: str) -> str:
    """Works out arithmetic.

    Args:
        expression: Numbers joined by + - * and /.
    """
    return f"{value_of(ast.parse(str(expression).strip(), mode='eval').body):.15g}"


def value_of(node: ast.expr) -> float:
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, operation, right) if type(operation) in OPERATIONS:
            return OPERATIONS[type(operation)](value_of(left), value_of(right))
    raise ValueError("only numbers, brackets and + - * / are allowed")
