append = None
