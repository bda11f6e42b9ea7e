import patchbench


def shipped(defense="none"):
    return patchbench.load(defense)
