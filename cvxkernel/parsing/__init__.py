"""A `cp.Problem` in; a numerical problem and its recovery map out."""
