free = None
memory = None
