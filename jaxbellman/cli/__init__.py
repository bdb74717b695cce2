"""The command line. It imports JAX only inside a command, so that help comes at once."""
