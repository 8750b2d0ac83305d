"""What experiments give: measurements, sweeps and circuits."""
