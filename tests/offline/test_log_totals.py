"""A spreadsheet's totals and subtotals are left out, and rows that only look like them are kept."""

import pytest
from logs import HEADER, observations, read, saved, spaces_in

from tfdist.config.data import DataSettings
from tfdist.offline.datasets import count_decisions

DAYS = "day,observation,action,reward\nMon,1,0,4\nTue,2,1,8\n"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        (DAYS + "Total,3,1,12\n", 2),
        (DAYS + "Total,,,12\n", 2),
        (DAYS + "Total,12\n", 2),
        (DAYS + "Week 1 Total,3,1,12\nWed,1,0,5\nThu,1,1,5\nWeek 2 Total,2,1,10\nGrand Total,5,2,22\n", 4),
        (HEADER + "1,1,3\n" * 12 + "12,12,36\n", 12),
        ("brand,observation,action,reward\nShell,1,0,1\nTotal,2,1,0\nEsso,1,0,1\nTotal,2,1,1\n", 4),
    ],
    ids=["label", "no action", "short", "subtotals", "no label", "a brand"],
)
def test_only_a_row_that_adds_up_others_is_left_out(text, count, tmp_path):
    path = saved(tmp_path, text)
    assert len(read(path)) == count_decisions(DataSettings(path=path)) == count
    assert spaces_in(path).action.space.n <= 2


@pytest.mark.parametrize("name", ["average", "sum", "mean", "total", "Total care"])
def test_an_action_that_is_named_like_a_total_is_kept(name, tmp_path):
    path = saved(tmp_path, HEADER + f"1,basic,1\n2,{name},0\n3,basic,1\n4,{name},1\n")
    assert observations(read(path)) == [1, 2, 3, 4]


@pytest.mark.parametrize("label", ["email Total", "Subtotal", "Sub-total:"])
@pytest.mark.parametrize("rewards", [(0, 0, 0), (0, 5, 5), (2, 4, 3)], ids=["a sum of 0", "one paid row", "an average"])
def test_subtotals_by_action_are_left_out_whatever_they_hold(label, rewards, tmp_path):
    emails = "1,email,{}\n2,email,{}\n3,{label},{}\n".format(*rewards, label=label)
    path = saved(tmp_path, HEADER + emails + "3,sms,1\n4,sms,1\n7,sms Total,2\n10,Grand Total,9\n")
    assert observations(read(path)) == [1, 2, 3, 4]
    assert spaces_in(path).action.space.names == ("email", "sms")


@pytest.mark.parametrize("width", [1, 12])
def test_subtotals_by_action_are_left_out_of_a_table_without_rewards(width, tmp_path):
    header = "".join(f"observation_{i}," for i in range(width)) + "action\n"
    actions = ["email", "email Total", "sms", "sms Total", "Grand Total"]
    path = saved(tmp_path, header + "".join("1," * width + f"{action}\n" for action in actions))
    assert spaces_in(path).action.space.names == ("email", "sms")
    assert count_decisions(DataSettings(path=path)) == 2


@pytest.mark.parametrize(
    "text",
    [
        DAYS + "Average,1.5,0.5,6\nTotal,3,1,12\n",
        "action,observation,reward\nred,1,4\nblue,2,8\nAverage,1.5,6\nTotal,3,12\n",
    ],
    ids=["numbers", "names"],
)
def test_several_rows_that_sum_up_a_table_are_left_out(text, tmp_path):
    assert observations(read(saved(tmp_path, text))) == [1, 2]


@pytest.mark.parametrize("statistic", ["Count", "Average", "Max", "Min", "StdDev", "Varp", "Product", "Sum", "Result"])
@pytest.mark.parametrize("ending", ["", "4,Grand {0},4\n"], ids=["alone", "with a grand one"])
def test_subtotals_of_any_statistic_are_left_out(statistic, ending, tmp_path):
    text = "1,email,5\n2,email,0\n2,email {0},2\n3,sms,1\n4,sms,7\n2,sms {0},2\n" + ending
    path = saved(tmp_path, HEADER + text.format(statistic))
    assert observations(read(path)) == [1, 2, 3, 4]
    assert spaces_in(path).action.space.names == ("email", "sms")


@pytest.mark.parametrize(
    "text",
    [
        "Mon,1,a,5\nMon,2,b,0\nMon Count,,,2\nTue,3,a,1\nTue Count,,,1\n",
        "Mon,1,a,5\nMon,2,a,0\n,2,a Count,2\n,2,a Max,5\n,3,a Total,5\n,1,a Min,0\nTue,3,b,1\n,1,b Count,1\n",
        "Grand Count,3,,3\n,2,a Count,2\nMon,1,a,5\nMon,2,a,0\n,1,b Count,1\nTue,3,b,1\n",
        "Mon,1,a,5\n,1,a Count,1\nMon,2,b,0\n,1,b Count,1\nTue,3,a,1\n,1,a Count,1\nGrand Count,3,,3\n",
        "Mon,1,Pro Max,5\nMon,2,Pro Max,0\n,2,Pro Max Max,5\nTue,3,Pro,1\nGrand Max,3,,5\n",
    ],
    ids=["by another column", "several", "above their rows", "nested", "of an action with such a name"],
)
def test_subtotals_are_left_out_wherever_they_stand(text, tmp_path):
    assert observations(read(saved(tmp_path, f"day,{HEADER}{text}"))) == [1, 2, 3]


@pytest.mark.parametrize(
    "actions",
    [["Pro", "Pro Max"] * 2, ["Pro", "Pro", "Pro Max", "Pro Max"], ["Pro", "Air", "Pro Max"], ["last", "word count"]],
)
def test_an_action_that_ends_in_the_name_of_a_statistic_is_kept(actions, tmp_path):
    assert len(read(saved(tmp_path, HEADER + "".join(f"1,{action},1\n" for action in actions)))) == len(actions)


def test_a_category_that_ends_in_the_statistic_of_the_subtotals_is_kept(tmp_path):
    text = "Pro Max,1,a,5\nAir,2,a,0\n,2,a Max,5\nPro Max,3,b,1\n,3,b Max,1\n,3,Grand Max,5\n"
    assert observations(read(saved(tmp_path, f"phone,{HEADER}{text}"))) == [1, 2, 3]
