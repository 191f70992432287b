from distopt.strategy import Strategy, resolve_world


def resolved(source, world_size=1, per_node=None):
    return resolve_world(Strategy(source), world_size, per_node)


def settings(source):
    return resolved(source).settings[0]
