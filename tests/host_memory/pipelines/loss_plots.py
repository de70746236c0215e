import matplotlib.pyplot as plt
import numpy as np

EPOCHS = 4

plt.switch_backend("agg")


def make_loader():
    return range(20)


def step(index):
    if index % 10 == 0:
        figure = plt.figure()
        figure.figimage(np.random.rand(100, 100))
        figure.canvas.draw()
