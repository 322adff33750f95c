"""What the tests of `new` expect of a finished command."""


def succeeded(done):
    assert done.code == 0, done
    return done


def refused(done, cause):
    assert done.code == 2 and cause in done.stderr and "Traceback" not in done.stderr, done
    return done
