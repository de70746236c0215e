"""Keeps every call of an autograd Function passing through one place where the observer can stand."""

from types import ClassMethodDescriptorType

from torch.autograd import Function


def keep_interceptable() -> None:
    """Call this before the user's code is loaded, since that may store `Recompute.apply`.

    From torch 2.14, `Function.apply` is the C++ method itself. Before, it handed over to its base class.
    """
    if isinstance(vars(Function).get("apply"), ClassMethodDescriptorType):
        Function.apply = classmethod(  # type: ignore[assignment,method-assign]
            lambda cls, *args, **kwargs: super(Function, cls).apply(*args, **kwargs)
        )
