"""The function that is copied into each rewritten file, which so needs no module of ours.

It has no annotations and keeps to Python 3.5, like the oldest trees that it may go into.
"""

NAME = "_without_module"

SOURCE = '''\
def _without_module(name, error):
    """Warn once that an optional module is unusable, and return a stand-in that does nothing."""
    import sys
    import types

    warned = vars(sys).setdefault("_unusable_optional_modules", set())
    if name not in warned:
        warned.add(name)
        cause = (str(error).strip().splitlines() or [""])[0]
        sys.stderr.write("warning: going on without %s (%s: %s)\\n" % (name, type(error).__name__, cause))

    class Nothing:
        def __getattr__(self, attribute):
            if attribute.startswith("__"):
                raise AttributeError(attribute)
            return StandIn

        def __call__(self, *arguments, **options):
            if isinstance(self, type) and self is not StandIn:
                return type.__call__(self, *arguments, **options)
            decorates = len(arguments) == 1 and isinstance(arguments[0], types.FunctionType)
            return arguments[0] if decorates else type.__call__(StandIn)

        __getitem__ = __enter__ = lambda self, *arguments: self
        __init__ = __setitem__ = __exit__ = lambda self, *arguments, **options: None
        __iter__ = lambda self: iter(())
        __bool__ = lambda self: False

    # A class, and an exception, so that it also serves as a base, in isinstance and after except.
    StandIn = type("Meta", (Nothing, type), {})(name, (Nothing, Exception), {})
    return StandIn
'''
