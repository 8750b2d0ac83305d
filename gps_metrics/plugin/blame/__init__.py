"""--circuit-blame: running a suite's own claims on models that mix two versions' weights."""
