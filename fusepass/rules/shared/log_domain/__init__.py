"""Computes an expression of exponentials as rest * exp(exponent + shift), which cannot overflow.

`calls.py` reads the sums that the view does not model, and `survey.py` says what an expression is
made of and whether it may leave the format. `scaled.py` and `sums.py` are the arithmetic, and
`rescaling.py` applies it to a whole expression, unless `rereading.py` refuses. `weights.py` sees to
the ordinary tensors in it.
"""
