"""From a call to `evaluate` to certified values."""
