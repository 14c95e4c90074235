def summary(r):
    return r.headline()
