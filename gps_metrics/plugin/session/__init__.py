"""What concerns a run as a whole: its workers, its problems, and the files that it writes."""
