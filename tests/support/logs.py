"""Writes small logs, and reads them as a run would."""

import json

import numpy as np
import pandas as pd
import pytest

import tfdist
from tfdist.config.data import DataSettings
from tfdist.offline.datasets import read_rows, spaces_of

HEADER = "observation,action,reward\n"
SHOP_COLUMNS = {"observation": ["Device", "Basket (€)", "time"], "action": "offer", "cost": "loss", "probability": "p"}


def saved(folder, content, name="log.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode(errors="surrogateescape"))
    return path


def spaces_in(path, **settings):
    return spaces_of(DataSettings(path=path, **settings), None, None)


def read(path, spaces=None, warn=pytest.fail, **settings):
    spaces = spaces or spaces_in(path, **settings)
    return np.concatenate(list(read_rows(DataSettings(path=path, **settings), spaces, True, warn)))


def observations(rows):
    return rows["frame0"].ravel().tolist()


def refused(said):
    return pytest.raises(tfdist.ConfigError, match=said)


def written(table, path):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_dict("records")))
    elif path.suffix == ".json":
        table.to_json(path, orient="records", date_format="iso", indent=2)
    else:
        getattr(table, f"to_{path.suffix[1:]}")(path)
    return path


def best_offers(table):
    """A missing basket calls for a gift, a night for a coupon, and otherwise the device decides."""
    by_device = np.where(table["Device"] == "phone", "free shipping", "none")
    is_night = pd.to_datetime(table["time"]).dt.hour < 6
    return np.where(table["Basket (€)"].isna(), "gift", np.where(is_night, "coupon", by_device))


def shop_log(seed, count=3000, start="2024-03-01"):
    """Random offers, with text, times and gaps among the features, and a loss of 1 for each wrong offer."""
    generator = np.random.default_rng(seed)
    seconds = np.sort(generator.integers(0, 28 * 86_400, count))
    table = pd.DataFrame(
        {
            "time": pd.Timestamp(start) + pd.to_timedelta(seconds, "s"),
            "Device": generator.choice(["phone", "desktop", "télé"], count),
            "Basket (€)": np.where(generator.random(count) < 0.2, np.nan, generator.uniform(5, 200, count).round(2)),
            "offer": generator.choice(["none", "coupon", "gift", "free shipping"], count),
            "p": 0.25,
            "note": "seen, twice",
        }
    )
    return table.assign(loss=1 * (table["offer"] != best_offers(table)))
