from torchvision.transforms.v2.functional import gaussian_blur


def blur(images, sigma=1.5):
    return gaussian_blur(images, 9, sigma)
