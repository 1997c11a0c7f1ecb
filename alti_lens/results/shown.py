"""The ways out of a result. Each hands over to the module that does the work."""


class Shown:
    pass
