from distopt.strategy import Place, Strategy, resolve


def resolved(source, world_size=1, per_node=None):
    per_node = per_node or world_size
    places = [Place(rank, rank % per_node, rank // per_node) for rank in range(world_size)]
    return resolve(Strategy(source), places, world_size)


def settings(source):
    return resolved(source).settings[0]
