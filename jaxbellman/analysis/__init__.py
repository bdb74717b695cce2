"""What follows from v. Each function reuses the evaluator's solvers, bound and derivative rule."""
