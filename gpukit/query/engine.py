Engine = None
