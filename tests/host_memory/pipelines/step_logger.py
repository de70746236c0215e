import io
import logging

EPOCHS = 3


def get_logger():
    logger = logging.getLogger("train")
    logger.addHandler(logging.StreamHandler(io.StringIO()))
    return logger


def make_loader():
    return range(100)


def step(batch):
    get_logger().warning("step %d", batch)
