"""Questions about a model that several layers ask."""

from observatory.compat.torch import is_compiled as is_compiled
