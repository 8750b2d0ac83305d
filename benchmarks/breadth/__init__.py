"""Every experiment, timed beside the plain way to get the same number."""
