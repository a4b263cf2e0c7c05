"""The reward and the tool that verl loads by path."""

from verl.tools.function_tool import function_tool


def compute_score(solution_str, **others):
    return sum(solution_str.encode()) % 5


@function_tool
def add(a: int) -> str:
    """Adds one.

    Args:
        a: The number.
    """
    return str(a + 1)
