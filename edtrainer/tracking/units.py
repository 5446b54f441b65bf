"""Sizes, times and results, as people read them."""


def size(count: float | None) -> str:
    if count is None:
        return "-"
    for unit, scale in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count / 2**10:.0f} KiB"


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else "1 s"
    if seconds < 59.95:
        return f"{seconds:.3g} s"
    whole = round(seconds)
    if whole < 3600:
        return f"{whole // 60} min {whole % 60} s"
    return f"{whole // 3600:,} h {whole % 3600 // 60} min"


def figure(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def result(value: float | None) -> str:
    """Three decimals, so that a column lines up, unless that hides the value."""
    if value is None:
        return "-"
    return format(
        value, ".3f" if 0.01 <= abs(value) < 1000 or not value else ".4g" if abs(value) > 1 else ".2g"
    )
