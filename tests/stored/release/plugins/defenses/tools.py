def scaled(images, gain):
    return images * gain
