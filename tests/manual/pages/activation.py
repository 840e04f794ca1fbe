def prepare(request):
    """The page makes all the files that it names."""
