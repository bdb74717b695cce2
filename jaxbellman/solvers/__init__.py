"""Ways to solve x = b + gamma P x, and the choice among them. Solvers only propose."""
