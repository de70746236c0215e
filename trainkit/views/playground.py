"""The path by which copies of lesson 3 import the playground."""

from trainkit.lessons.playground import Playground as Playground
