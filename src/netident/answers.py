"""What `bool` makes of a result that can be yes, no or undecided."""


def truth(answer: bool | None, advice: str) -> bool:
    """`answer`, unless it is undecided, which `if` and `assert` would silently take for no."""
    if answer is None:
        raise TypeError(f"The result is undecided, so it is neither true nor false. {advice}")
    return answer
