"""When to try again after a failure, and when to give up."""

PROGRESS_STEPS = 50  # this many good steps reset the failure count, as a finished episode does
LONGEST_PAUSE_S = 30.0


def pause_after(failures: int) -> float:
    """Seconds before the next try, after this many failures in a row: 0, 0.5, 1, 2 and so on."""
    return 0.0 if failures <= 1 else min(0.25 * 2 ** min(failures - 1, 10), LONGEST_PAUSE_S)
