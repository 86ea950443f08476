"""How the ranks of a job are arranged, and how a parameter is divided among them."""

from anyzero.mesh.param_spec import ParamSpec

__all__ = ["ParamSpec"]
