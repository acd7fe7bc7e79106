"""The built-in layer classes. Options, defaults, parameter names and maths are those of RETURNN's latest behaviour."""

from gradcheckpoint.network.layers import attention, basic, normalization, recurrent, windows

__all__ = ["attention", "basic", "normalization", "recurrent", "windows"]
