"""The proximal point method on the dual, with semismooth Newton steps."""
