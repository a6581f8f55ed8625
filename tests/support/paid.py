"""An env that needs a key, and is careless with it."""

import os

import toys

KEY = "made-up-key-7f3a91"


def make(api_key, db=None, **others):
    os.write(1, f"signing in with {api_key}\n".encode())
    if api_key != KEY or (db and "host" not in db):
        raise ConnectionError(f"https://example.invalid/?key={api_key} has refused")
    env = toys.Match()
    env.password = None
    return env
