"""A policy from a table with text, times and gaps takes raw values wherever it is used."""

import json
import shutil
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from in_process import code_in
from logs import SHOP_COLUMNS, best_offers, shop_log
from processes import wait_until

import tfdist
from tfdist.cli import main
from tfdist.core.encoding import TableRow, TimeFeature

QUICK = {"model": {"hidden": [32]}, "xla": False, "progress": False, "inference": "tensorflow"}
IN_PROCESS = {"workers": 0, **QUICK}
RESUMED = {"workers": 0, "inference": "tensorflow", "xla": False, "progress": False}
BC = {"name": "bc", "batch_steps": 16}
IQL = {"name": "iql", "learning_rate": {"start": 0.02, "end": 0}}
APRIL = shop_log(1, 1500, "2024-04-01")
NOON = {"device": "phone", "basket (€)": 20, "time": "2024-04-02 12:00"}


@pytest.fixture(scope="module")
def shop(tf, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    shop_log(0).to_csv(folder / "march.csv")
    data = {"path": folder / "march.csv", "columns": SHOP_COLUMNS}
    tfdist.train(data=data, algorithm=IQL, steps=8192, directory=folder / "run", **IN_PROCESS)
    return SimpleNamespace(run=folder / "run", data=data, policy=tfdist.load_policy(folder / "run"))


def test_the_summary_says_how_to_score_the_policy(shop):
    assert "tfdist evaluate --data" in (shop.run / "logs/chief.log").read_text()


def test_the_policy_learns_from_each_kind_of_column(shop):
    assert np.mean(shop.policy.act_batch(APRIL) == best_offers(APRIL)) > 0.9


@pytest.mark.parametrize(
    ("change", "offer"),
    [
        ({}, "free shipping"),
        ({"device": "Télé ", "unread": object()}, "none"),
        ({"basket (€)": None}, "gift"),
        ({"basket (€)": pd.NA}, "gift"),
        ({"time": datetime(2024, 4, 2, 3)}, "coupon"),
        ({"time": "2024-04-02T12:00:00+09:00"}, "coupon"),
        ({"time": np.datetime64("2024-04-02T03:00")}, "coupon"),
        ({"time": 1_712_026_800_000}, "coupon"),
    ],
)
def test_one_raw_row_gives_the_name_of_an_action(change, offer, shop):
    assert shop.policy.act(NOON | change) == offer


def test_the_docs_example_acts_on_a_raw_row(shop, tmp_path, monkeypatch):
    shutil.copytree(shop.run, tmp_path / "runs/offers")
    monkeypatch.chdir(tmp_path)
    names = {"tfdist": tfdist}
    exec(code_in("docs/stored-data.md", "offer = policy.act").replace('"basket"', '"basket (€)"'), names)
    assert names["offer"] == "gift"


def test_each_form_of_a_batch_gives_the_same_actions(shop):
    table = APRIL[:20]
    expected = [shop.policy.act(row) for _, row in table.iterrows()]
    for batch in (table, table.to_dict("records"), table.to_dict("list")):
        assert shop.policy.act_batch(batch).tolist() == expected
    chances = shop.policy.probabilities(table).max(1)
    np.testing.assert_allclose(np.exp(shop.policy.log_prob(table, expected)), chances, rtol=1e-4)


@pytest.mark.parametrize(
    ("observation", "said"),
    [
        ([1, 2, 3], "a mapping with the keys device"),
        ({"device": "phone"}, "has no 'basket_"),
        (NOON | {"basket (€)": "lots"}, "basket.*expected a plain number"),
        (NOON | {"time": 20240402}, "since 1970"),
    ],
)
def test_a_bad_row_is_refused_by_column(observation, said, shop):
    with pytest.raises(tfdist.ConfigError, match=said):
        shop.policy.act(observation)


def test_a_file_whose_names_come_in_another_order_is_scored_truly(shop, tmp_path, capsys):
    APRIL.sort_values(["offer", "Device"], ascending=False).to_json(
        tmp_path / "april.jsonl", orient="records", lines=True, date_format="iso"
    )
    assert main(["evaluate", str(shop.run), "--data", str(tmp_path / "april.jsonl"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    truth = -np.mean(shop.policy.act_batch(APRIL) != best_offers(APRIL))
    assert found["low"] < truth < found["high"] < found["low"] + 0.15
    assert 0.6 < found["gain_low"] < truth + 0.75 < found["gain_high"]


def test_a_score_counts_the_categories_that_are_new(shop, capsys):
    april = APRIL.replace({"Device": {"télé": "watch"}})
    april.loc[:9, "offer"] = "upgrade"
    assert tfdist.evaluate(shop.run, data=april).decisions == len(april)
    assert f'"other": {(april["Device"] == "watch").sum()} in device' in capsys.readouterr().err


def test_a_shuffled_part_of_the_training_file_is_not_scored(shop):
    with pytest.raises(tfdist.ConfigError, match="has learned from"):
        tfdist.evaluate(shop.run, data=shop_log(0).sample(600, random_state=0))


def exported_actions(path, inputs):
    if path.suffix == ".onnx":
        import onnxruntime

        return onnxruntime.InferenceSession(path).run(["action", "probabilities"], inputs)
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        inputs |= {"device": np.char.encode(inputs["device"].astype(str))}
        outputs = Interpreter(str(path)).get_signature_runner()(**inputs)
    else:
        import tensorflow as tf

        outputs = tf.saved_model.load(path).signatures["serving_default"](
            **{k: tf.constant(v) for k, v in inputs.items()}
        )
    return [name.decode() for name in np.asarray(outputs["action"])], outputs["probabilities"]


@pytest.mark.parametrize("name", ["policy.onnx", "policy.tflite", "saved"])
def test_an_export_agrees_with_the_policy_on_raw_values(name, shop, tmp_path):
    table = pd.concat([shop_log(2, 100), APRIL[:100]], ignore_index=True)
    table.loc[:3, "Device"] = ["watch", "", "NA", "PHONE"]
    table.loc[4, "time"] = pd.NaT
    inputs = {
        "device": table["Device"].to_numpy(object),
        "basket": table["Basket (€)"].to_numpy(np.float32),
        "time": table["time"].to_numpy().astype("datetime64[s]").astype(np.int64),
    }
    actions, chances = exported_actions(tfdist.export(shop.run, tmp_path / name), inputs)
    assert list(actions) == shop.policy.act_batch(table).tolist()
    np.testing.assert_allclose(chances, shop.policy.probabilities(table), atol=1e-4)


def test_a_run_keeps_its_encoding_when_its_data_changes(shop, tmp_path):
    data = {"path": APRIL.query("Device != 'desktop'"), "columns": SHOP_COLUMNS}
    warm = tfdist.train(data=data, algorithm=BC, warm_start=shop.run, steps=16, directory=tmp_path, **IN_PROCESS)
    resumed = tfdist.train(tmp_path, data=data | {"path": APRIL.query("Device != 'phone'")}, steps=32, **RESUMED)
    assert resumed.steps == 32
    for result in (resumed, warm):
        assert result.policy.observation_space.features == shop.policy.observation_space.features


@pytest.mark.parametrize("algorithm", ["iql", "dqn"])
def test_a_warm_start_reads_its_log_by_the_columns_of_its_run(algorithm, shop, capsys):
    assert main(["check", f"data={shop.data['path']}", f"warm_start={shop.run}", f"algorithm={algorithm}"]) == 0
    said = capsys.readouterr().out
    assert "action from offer; cost from loss; probability from p" in said
    assert "with masks" not in said


def test_a_column_that_is_observed_cannot_be_the_cost(shop):
    data = shop.data | {"columns": SHOP_COLUMNS | {"observation": ["Device", "loss"]}}
    with pytest.raises(tfdist.ConfigError, match="loss is both the observation and the cost"):
        tfdist.check(data=data, algorithm="bc", **IN_PROCESS)


def test_check_says_what_was_read(shop, capsys):
    assert main(["check", str(shop.run / "config.yaml")]) == 0
    for said in (capsys.readouterr().out, (shop.run / "logs/chief.log").read_text()):
        assert "Data: 3,000 decisions that stand alone." in said
        assert "Columns left out: (no name), note" in said


def test_a_service_goes_from_the_run_to_a_score_on_its_own_record(shop, tmp_path):
    rows, best = APRIL.to_dict("records"), best_offers(APRIL)
    settings = {"warm_start": shop.run, "directory": tmp_path / "live", "record": tmp_path / "record"}
    given, losses = [], []

    def serve():
        for position in np.random.default_rng(len(losses)).integers(len(rows), size=200):
            decision = agent.act(rows[position])
            losses.append(float(decision.action != best[position]))
            agent.reward(decision.id, -losses[-1])
        return agent.stats()["promoted_version"] is not None

    def old_rule(row):
        given.append(row)
        return "coupon"

    with tfdist.Agent.local(fallback=old_rule, **settings, **QUICK) as agent:
        assert agent.act(NOON | {"device": "watch"}).action in shop.policy.action_space.names
        wait_until(lambda: agent.stats()["candidate_version"] is not None, agent.stats)
        wait_until(serve, agent.stats)
        serve(), serve()
        assert agent.stats()["unseen_categories"] == 1
    assert given[-1] in rows
    found = tfdist.evaluate(tmp_path / "live", data=tmp_path / "record")
    truth = -np.mean(tfdist.load_policy(tmp_path / "live").act_batch(APRIL) != best)
    assert found.low - 0.02 < truth < found.high + 0.02 < found.low + 0.15
    assert found.gain_low > 0
    assert found.logged_mean == pytest.approx(-np.mean(losses), abs=0.01)


def test_the_command_that_scores_takes_the_order_of_day_and_month(shop, tmp_path, capsys):
    APRIL.query("time < '2024-04-12'").to_csv(tmp_path / "april.csv", date_format="%d/%m/%Y %H:%M")
    words = ["evaluate", str(shop.run), "--data", str(tmp_path / "april.csv")]
    assert main(words) == 2
    assert "data.date_order=day_first" in capsys.readouterr().err
    assert main([*words, "data.date_order=day_first"]) == 0


def test_an_onnx_export_encodes_times_before_1970_as_the_policy_does(tf):
    import onnxruntime

    from tfdist.tools.export_onnx import to_onnx
    from tfdist.tools.export_table import TableInputs

    space = TableRow(
        [TimeFeature("born", -(10**9), 10**9, (86_400,), has_weekdays=True, has_gaps=False, day_first=None)]
    )
    table = TableInputs(space, has_strings=False)
    seconds = {"born": np.arange(-(10**9), 10**9, 10**8 + 7)}
    model = to_onnx(lambda **given: table.encode(given), table.specs, seconds, {}, {})
    categories, numbers = onnxruntime.InferenceSession(model).run(["categories", "numbers"], seconds)
    expected = space.encode_batch(seconds)
    np.testing.assert_array_equal(categories, expected["categories"])
    np.testing.assert_allclose(numbers, expected["numbers"], atol=1e-5)


@pytest.fixture(scope="module")
def plain(tf, tmp_path_factory):
    """A run on a table that is all numbers, so that its spaces do not name its features, and later rows."""
    generator = np.random.default_rng(0)
    table = pd.DataFrame({"observation_cue": generator.normal(size=1000), "observation_noise": generator.random(1000)})
    table = table.assign(action=generator.integers(2, size=1000), probability=0.5)
    table["reward"] = 1 * (table["action"] == (table["observation_cue"] > 0))
    run = tmp_path_factory.mktemp("plain")
    tfdist.train(data=table[:500], algorithm=BC, steps=16, directory=run, **IN_PROCESS)
    return SimpleNamespace(run=run, later=table[500:], reversed=table[500:].iloc[:, ::-1])


def test_plain_features_are_scored_by_their_names(plain):
    assert tfdist.evaluate(plain.run, data=plain.reversed) == tfdist.evaluate(plain.run, data=plain.later)
    with pytest.raises(tfdist.ConfigError, match="takes observation_cue, observation_noise"):
        tfdist.evaluate(plain.run, data=plain.later.rename(columns={"observation_cue": "observation_age"}))


@pytest.mark.parametrize("resumes", [True, False], ids=["resumed", "warm start"])
def test_a_run_goes_on_learning_from_plain_features_by_their_names(resumes, plain, tmp_path):
    if resumes:
        tfdist.train(shutil.copytree(plain.run, tmp_path / "run"), data=plain.reversed, steps=32, **RESUMED)
    else:
        settings = {"algorithm": BC, "steps": 16, "directory": tmp_path / "run", **IN_PROCESS}
        tfdist.train(data=plain.reversed, warm_start=plain.run, **settings)
    used = (tmp_path / "run/logs/chief.log").read_text().rpartition("Columns used: ")[2]
    assert used.startswith("observation from observation_cue, observation_noise")
