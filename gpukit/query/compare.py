Comparison = None
compare = None
