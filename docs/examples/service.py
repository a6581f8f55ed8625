"""A web service that learns which of two layouts to show, from whether visitors click.

gunicorn --workers 4 service:app
"""

from flask import Flask, request
from gymnasium.spaces import Box, Discrete

import tfdist


def usual_layout(observation):
    return 0


app = Flask(__name__)
agent = tfdist.Agent.local(
    observation_space=Box(0, 1, (1,)), action_space=Discrete(2), fallback=usual_layout, directory="runs/layouts"
)


@app.post("/act")
def act():
    decision = agent.act(request.json["observation"])
    return {"id": decision.id, "action": decision.action}


@app.post("/reward")
def reward():
    return {"accepted": agent.reward(request.json["id"], request.json["reward"])}
