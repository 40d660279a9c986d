"""Where pickles of the first release look for this class."""

from raggedmm._bridge.tuning import Tuning

__all__ = ["Tuning"]
