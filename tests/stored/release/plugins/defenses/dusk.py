from defenses.tools import scaled


def dusk(images, gain=0.9):
    return scaled(images, gain)
