"""The base of the plugins that know what transformers' models and Trainer need memory for."""

from observatory.memory.plugin import MemoryPlugin


class TransformersMemory(MemoryPlugin):
    title = "Recovering memory in transformers' models"
