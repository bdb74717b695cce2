"""Array tools that know nothing of decision processes."""
