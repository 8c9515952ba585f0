"""Numbers and lists as the report's sentences give them. This module loads without NumPy."""


def format_amount(value: float, signed: bool = False) -> str:
    """Format `value` with at least two significant digits and a typographic minus sign."""
    if value == 0:
        return "0"
    magnitude = abs(value)
    format_spec = ".1f" if magnitude >= 10 else ".2f" if magnitude >= 0.1 else ".2g"
    return format(value, f"+{format_spec}" if signed else format_spec).replace("-", "−")


def format_interval(low: float, high: float) -> str:
    """Format both bounds with their signs."""
    return f"{format_amount(low, signed=True)} to {format_amount(high, signed=True)}"


def format_estimate(value: float, low: float, high: float) -> str:
    """Format an estimate and its interval with their signs."""
    return f"{format_amount(value, signed=True)} ({format_interval(low, high)})"


def format_magnitude(value: float, low: float, high: float) -> str:
    """Format an estimate and its interval for a sentence that states the sign in words."""
    low, high = (low, high) if value > 0 else (-high, -low)
    return f"{format_amount(abs(value))} ({format_amount(low)} to {format_amount(high)})"


def format_share(share: float) -> str:
    """Format a fraction as a percentage, without rounding a small one to 0%."""
    return f"{100 * share:.1g}%" if 0 < share < 0.01 else f"{share:.0%}"


def join_names(names: list[str]) -> str:
    """Return "a", "a and b" or "a, b and c"."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
