"""The model: how it is built, checked and stored, and the chain that a policy makes of it."""
