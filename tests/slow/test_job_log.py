"""From a service's raw log to a promoted policy behind gunicorn, as docs/stored-data.md describes, on the defaults.

A dealer offers each diamond at one of four prices per carat. It sells if that is no more than its price in plotnine's
table. So the revenue per carat of any policy is known exactly. The old rule always asks the best single price.
"""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from processes import Command, free_address, install_beside, status_of
from traffic import answers, request

import tfdist
from tfdist.cli import main

PER_CARAT = {"clearance": 1800, "standard": 2800, "premium": 4200, "collector": 6500}
USUAL = "standard"
EXPLORATION = 0.2
FEATURES = ["carat", "cut", "color", "clarity", "depth", "listed_at"]
CONFIG = """
data:
  path: march.csv
  columns:
    observation: [carat, cut, color, clarity, depth, listed_at]
    action: price_list
    reward: revenue
algorithm: iql
directory: runs/iql
"""
SERVICE = """
from flask import Flask, request

import tfdist


def old_rule(stone):
    return "standard"


app = Flask(__name__)
agent = tfdist.Agent.local(
    algorithm="dqn",
    warm_start="runs/iql",
    data="march.csv",
    fallback=old_rule,
    directory="runs/live",
)


@app.post("/act")
def act():
    decision = agent.act(request.json)
    return {"id": decision.id, "action": decision.action}


@app.post("/reward")
def reward():
    return {"accepted": agent.reward(request.json["id"], request.json["reward"])}
"""


def revenue(stones, price_lists):
    asked = np.vectorize(PER_CARAT.get)(price_lists)
    return np.where(asked * stones.carat <= stones.price, asked, 0.0)


def months_of_stones(path, random):
    """Returns the stones of March, April and May. A tenth of them have no depth."""
    stones = pd.read_csv(path).sample(45_000, random_state=random, ignore_index=True)
    stones["depth"] = stones.depth.mask(random.random(len(stones)) < 0.1)
    times = pd.date_range("2024-03-01", "2024-05-31", periods=len(stones))
    stones["listed_at"] = times.strftime("%Y-%m-%dT%H:%M:%SZ")
    return [month for _, month in stones.groupby(times.month)]


def write_log(stones, path, random):
    taken = np.where(random.random(len(stones)) < EXPLORATION, random.choice(list(PER_CARAT), len(stones)), USUAL)
    log = stones[FEATURES].assign(
        request_id=[random.bytes(8).hex() for _ in taken],
        price_list=taken,
        propensity=EXPLORATION / len(PER_CARAT) + (1 - EXPLORATION) * (taken == USUAL),
        revenue=[f"${amount:,.2f}" for amount in revenue(stones, taken)],
    )
    log.to_csv(path, index=False)


def offer(stones, address):
    """Asks the service about each stone, and then pays the rewards. Returns what each stone earned."""
    bodies = json.loads(stones[FEATURES].to_json(orient="records"))
    decisions = [request(address, "/act", body)[1] for body in bodies]
    earned = revenue(stones, [decision["action"] for decision in decisions])
    for decision, reward in zip(decisions, earned, strict=True):
        assert request(address, "/reward", {"id": decision["id"], "reward": reward}) == (200, {"accepted": True})
    return earned


@pytest.mark.timeout(600)
def test_a_raw_log_becomes_a_promoted_policy_that_earns_more(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    install_beside(tmp_path, "plotnine")
    random = np.random.default_rng(0)
    march, april, may = months_of_stones("side/plotnine/data/diamonds.csv", random)
    write_log(march, "march.csv", random)
    write_log(april, "april.csv", random)
    (tmp_path / "prices.yaml").write_text(CONFIG)
    (tmp_path / "service.py").write_text(SERVICE)

    assert main(["check", "prices.yaml"]) == 0
    assert "Columns left out: request_id" in capsys.readouterr().out
    assert main(["train", "prices.yaml"]) == 0

    score = tfdist.evaluate("runs/iql", data="april.csv")
    truth = revenue(april, tfdist.load_policy("runs/iql").act_batch(april[FEATURES])).mean()
    print(f"{score}; in truth {truth:.0f}, and the old rule {revenue(april, USUAL).mean():.0f}", flush=True)
    assert truth > 1.25 * revenue(april, USUAL).mean()
    assert score.estimate == pytest.approx(truth, rel=0.08)
    assert score.gain_low > 0

    address = free_address().replace("localhost", "127.0.0.1")
    gunicorn = [sys.executable, "-m", "gunicorn", "--workers", 3, "--bind", address, "service:app"]
    with Command(gunicorn, tmp_path) as service:
        service.until(lambda: answers(address), "it listened")
        assert offer(may[:100], address).tolist() == revenue(may[:100], USUAL).tolist()
        service.until(lambda: status_of("runs/live").get("candidates"), "the warm start was on trial")
        for sent in range(100, 10_000, 100):
            if status_of("runs/live")["promotions"]:
                break
            offer(may[sent : sent + 100], address)
        earned, usual = offer(may[-800:], address).mean(), revenue(may[-800:], USUAL).mean()
        print(f"Promoted within {sent} decisions. It then earned {earned:.0f}, and the old rule {usual:.0f}.")
        assert status_of("runs/live")["promoted_version"] is not None
        assert earned > 1.15 * usual
        service.process.terminate()
        assert service.wait() == 0
        service.leaves_nothing()
