kernel = None
