"""Where a NaN or inf that has no right answer was born."""
