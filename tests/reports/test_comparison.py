import csv
import io
import json
import re
from functools import cache
from html import unescape
from pathlib import Path

import pytest
import yaml
from markdown_it import MarkdownIt
from scipy import stats

from pepo_launch.cli import main
from pepo_launch.settings.compose import load_config
from pepo_rl.config.secrets import stored
from pepo_rl.evaluation.published import BENCHMARKS, UNTRAINED, papers_scores
from tests.folders import score_line

PAPER = json.loads(Path(__file__).with_name("paper_results.json").read_text())["rows"]


@cache
def composed(words):
    return load_config(words.split())


@pytest.fixture
def save(tmp_path):
    """Writes the files of a run that ended with these scores, in percent."""

    def run(words, seed, scores, status="finished", data="d", name=None, **data_settings):
        folder = tmp_path / (name or f"run-{len(list(tmp_path.iterdir())):02}")
        (folder / "eval").mkdir(parents=True)
        settings = stored(composed(words)) | {"seed": seed}
        settings["data"] |= data_settings
        settings["run"]["dir"] = str(folder)
        fingerprints = {
            "data": data,
            "model": settings["model"]["path"],
            "credit": settings["credit"]["name"],
        }
        scores = scores if isinstance(scores, dict) else {"set": scores}
        sets = {"eval": {name: {"fingerprint": name} for name in scores}}
        (folder / "run.json").write_text(
            json.dumps({"format": 1, "status": status, "fingerprints": fingerprints, "data": sets})
        )
        (folder / "config.yaml").write_text(yaml.safe_dump(settings))
        lines = [
            score_line(step, name, share * value / 100)
            for step, share in ((0, 0.5), (settings["run"]["steps"], 1))
            for name, value in scores.items()
        ]
        (folder / "eval" / "scores.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return folder

    return run


def edit_facts(folder, **facts):
    (folder / "run.json").write_text(json.dumps(json.loads((folder / "run.json").read_text()) | facts))


@pytest.fixture
def report(tmp_path, capsys):
    def command(*words, form="json"):
        assert main(["report", str(tmp_path), "--format", form, *words]) == 0
        text = capsys.readouterr().out
        return json.loads(text) if form == "json" else text

    return command


def test_the_papers_runs_give_its_printed_cells(save, report):
    for row in PAPER:
        for seed, scores in enumerate(row["runs"]):
            save(f"model.path={row['model']} method={row['method']}", seed, scores)
    made = report()
    assert made["keys"] == ["model.path", "method"]
    rows = {tuple(row["settings"].values()): row for row in made["rows"]}
    for row in PAPER:
        scores = {name.lower(): cell for name, cell in rows[row["model"], row["method"]]["scores"].items()}
        assert scores == {name: pytest.approx(cell, abs=0.02) for name, cell in row["printed"].items()}
        quoted = {name.lower(): v for name, v in papers_scores("paper", row["model"], row["method"]).items()}
        assert quoted == {name: cell["mean"] for name, cell in row["printed"].items()}

    assert {key: row["baseline"] for key, row in rows.items() if row["baseline"]} == {
        ("Qwen3-1.7B", "pepo"): "method=grpo",
        ("Qwen3-1.7B", "top_proximal"): "method=grpo",
        ("Qwen3-4B", "pespo"): "method=spo",
    }
    grpo, pepo = ([sum(run.values()) / 4 for run in PAPER[i]["runs"]] for i in (0, 2))
    low, high = stats.ttest_ind(pepo, grpo, equal_var=False).confidence_interval()
    expected = {"mean": (low + high) / 2, "low": low, "high": high}
    assert rows["Qwen3-1.7B", "pepo"]["differences"]["Mean"] == pytest.approx(expected)
    assert (
        "21.74 ± 1.06 | 22.43 ± 0.67" in (text := report(form="md")) and f"({low:+.2f}, {high:+.2f})" in text
    )
    assert r"21.74 $\pm$ 1.06 & " in report(form="latex")
    table = list(csv.DictReader(io.StringIO(report(form="csv"))))
    assert float(table[1]["Mean_difference_low"]) == pytest.approx(low, abs=1e-5)


@pytest.mark.parametrize("model", ["Qwen3-1.7B", "Qwen3-4B", "Llama-3.2-3B-Instruct"])
def test_the_quoted_untrained_scores_give_their_quoted_mean(model):
    scores = papers_scores("paper", model, UNTRAINED)
    assert sum(scores[name] for name in BENCHMARKS) / 4 == pytest.approx(scores["Mean"], abs=0.02)


def test_unfinished_damaged_and_repeated_runs_are_marked_and_not_mixed_in(save, report):
    save("", 0, 10)
    save("", 1, 20)
    save("", 1, 90, name="twin")
    save("", 2, 90, status="running", name="live")
    (save("", 3, 90, name="torn") / "config.yaml").write_text("[")
    made = report()
    assert [row["scores"]["set"]["mean"] for row in made["rows"]] == [15]
    assert {Path(run["path"]).name for run in made["left_out"]} == {"twin", "live", "torn"}
    assert all("not finished: running" in report(form=form) for form in ("md", "csv", "latex"))


@pytest.mark.parametrize(
    "words, data, key",
    [
        ("learner.lr=1e-3", "d", "learner.lr"),
        ("advantage=rloo", "d", "advantage.name"),
        ("run.steps=7", "d", "run.steps"),
        ("eval.temperature=0.5", "d", "eval.temperature"),
        ("", "edited", "data.fingerprint"),
    ],
)
def test_a_second_difference_is_shown_and_prevents_the_comparison(save, report, words, data, key):
    save("method=grpo", 0, 10)
    save(words, 0, 20, data=data)
    made = report()
    assert made["keys"] == ["method", key]
    assert not any(row["baseline"] for row in made["rows"])


def test_a_run_whose_settings_changed_on_the_way_is_not_one_more_seed(save, report):
    save("", 0, 10)
    edit_facts(save("", 1, 20), changes=[{"after_step": 3, "name": "learner.lr", "was": 0.1, "now": 1e-5}])
    assert len(report()["rows"]) == 2 and "run.changes" in report()["keys"]


def test_runs_scored_on_a_file_that_changed_are_not_seeds_of_one_row(save, report):
    for seed, problems in enumerate(["old", "old", "new"]):
        edit_facts(save("", seed, 10), data={"eval": {"set": {"fingerprint": problems}}})
    made = report()
    assert made["keys"] == ["method", "data.eval.fingerprint"]
    assert sorted(row["seeds"] for row in made["rows"]) == [[0, 1], [2]]


def test_seeds_with_other_sets_are_never_averaged(save, tmp_path, capsys):
    for seed, scores in enumerate([{"a": 10}, {"a": 10, "b": 90}]):
        edit_facts(save("", seed, scores), data={})
    assert main(["report", str(tmp_path)]) == 2
    assert "the same settings, but other sets" in capsys.readouterr().err


def test_a_source_written_as_a_dict_is_a_difference_like_any_other(save, report):
    save("method=grpo", 0, 10, train="a.jsonl")
    save("", 0, 20, train={"path": "b.jsonl"})
    made = report()
    assert made["keys"] == ["method", "data.train"]
    assert not any(row["baseline"] for row in made["rows"])


def test_a_rules_argument_that_one_run_lacks_prevents_the_comparison(save, report):
    custom = "credit=custom credit.function=a.py:f"
    save(f"{custom} learner.lr=0.1", 0, 10)
    save(f"{custom} credit.args.x=1", 0, 20)
    made = report("--baseline", "learner.lr=0.1")
    assert made["keys"] == ["method", "credit.args.x", "credit.function", "credit.name", "learner.lr"]
    assert not any(row["baseline"] for row in made["rows"])


def test_a_run_from_before_a_key_existed_is_a_seed_of_those_with_its_default(save, report):
    save("", 0, 10)
    older = save("", 1, 20) / "config.yaml"
    settings = yaml.safe_load(older.read_text())
    del settings["loss"]["dual_clip"]
    older.write_text(yaml.safe_dump(settings))
    assert [row["seeds"] for row in report()["rows"]] == [[0, 1]]


@pytest.mark.parametrize(
    "file, old, new, reason",
    [
        ("config.yaml", "method: pepo", "", "config.yaml is damaged: it has no method"),
        ("config.yaml", "seed: 1", "seed: one", "config.yaml is damaged: its seed is 'one'"),
        ("run.json", '"status"', '"state"', "run.json is damaged: it has no status"),
        ("eval/scores.jsonl", "0.4}", '"0.4"}', "scores.jsonl is damaged: its accuracy is '0.4'"),
        ("eval/scores.jsonl", "0.4}", "NaN}", "scores.jsonl is damaged: its accuracy is nan"),
        ("eval/scores.jsonl", "0.4}\n", "", "scores.jsonl has no score of b at the last step"),
        ("metrics.jsonl", "0.5", '"0,5"', "metrics.jsonl is damaged: its reward is '0,5'"),
        ("metrics.jsonl", '{"step": 1, "reward": 0.5}', "[1]", "metrics.jsonl is damaged"),
    ],
)
def test_a_damaged_file_is_named_and_its_run_counts_nowhere(save, report, file, old, new, reason):
    save("", 0, {"a": 10, "b": 20})
    damaged = save("", 1, {"a": 30, "b": 40})
    (damaged / "metrics.jsonl").write_text('{"step": 1, "reward": 0.5}\n')
    (damaged / file).write_text((damaged / file).read_text().replace(old, new))
    made = report()
    assert [row["seeds"] for row in made["rows"]] == [[0]]
    assert reason in made["left_out"][0]["reason"]


def test_a_setting_that_changes_no_result_splits_only_runs_of_one_seed(save, report):
    save("learner.zero_stage=1", 0, 10)
    save("learner.zero_stage=2", 1, 20)
    assert report()["keys"] == ["method"]
    save("learner.zero_stage=2", 0, 30)
    assert [row["scores"]["set"]["mean"] for row in report()["rows"]] == [10, 25]


def test_baselines(save, report, tmp_path, capsys):
    custom = "credit=custom credit.function=a.py:f credit.args.x=1"
    for words, score in [("method=grpo", 10), ("credit.window=51", 12), ("", 15), (custom, 19)]:
        save(words, 0, score)

    def gaps(*words):
        return sorted(row["differences"]["set"]["mean"] for row in report(*words)["rows"] if row["baseline"])

    assert gaps() == pytest.approx([2, 5, 9])
    assert gaps("--baseline", "credit.window=101") == pytest.approx([-3])
    assert main(["report", str(tmp_path), "--baseline", "spo"]) == 2
    assert main(["report", str(tmp_path / "absent")]) == 2
    assert re.search("no finished run has method=spo.*absent is not a folder", capsys.readouterr().err, re.S)


def test_text_from_users_stays_text(save, report):
    texts = [
        "=1+1;@A1",
        r"a|b *c* _d_ `e` <img src=x> [f](g) &amp; \input{h} 5% $i$ #~^",
        "two\nlines \x1b[31m",
    ]
    for text in texts:
        save("", 0, 10, instruction=text)
    save("", 0, 10, status="failed", name="<b>\nx")
    shown = {*texts[:2], r"two\nlines \x1b[31m"}
    outputs = {form: report(form=form) for form in ("md", "csv", "latex")}
    assert not any("\x1b" in text for text in outputs.values())

    page = MarkdownIt().enable(["table", "strikethrough"]).render(outputs["md"])
    assert {unescape(cell) for cell in re.findall("<td>([^<]*)</td>", page)} >= shown and "<b>" not in page
    assert "'=1+1;'@A1" in [row["data.instruction"] for row in csv.DictReader(io.StringIO(outputs["csv"]))]
    body, comments = outputs["latex"].split("\\end{tabular}\n")
    assert r"\textbackslash{}input\{h\} 5\% \$i\$ \#\textasciitilde{}\textasciicircum{}" in body
    assert {len(re.findall(r"(?<!\\)&", line)) for line in body.splitlines() if line.endswith(r"\\")} == {3}
    assert all(line.startswith("%") for line in comments.splitlines())
    assert {row["settings"]["data.instruction"] for row in report()["rows"]} == set(texts)


def test_a_rule_that_replaces_the_methods_own_is_named_even_in_a_lone_row(save, report):
    save("credit=custom credit.function=my.py:rule", 0, 50)
    assert re.search(r"\| pepo +\| my.py:rule +\| custom +\|", report(form="md"))


@pytest.mark.parametrize("name", ["tool set", "environment", "loss"])
def test_runs_made_with_other_files_are_not_seeds_of_one_row(save, report, name):
    for seed in range(2):
        edit_facts(save("method=pepo", seed, 10), fingerprints={name: f"version {seed}"})
    assert report()["keys"] == ["method", f"{name}.fingerprint"]


@pytest.mark.parametrize(
    "word", ["rollout.stop=[x]", "credit.success_threshold=0.5", "rollout.tool_timeout=1"]
)
def test_evaluations_of_an_untrained_model_differ_by_all_but_the_keys_of_training(save, report, word):
    for seed, words in enumerate(["", "learner.lr=1 rollout.group_size=2 method=grpo", word]):
        folder = save(f"run.steps=1 {words}", seed, 10)
        edit_facts(folder, evaluation_of={"model": "m", "steps": 0}, fingerprints={})
    assert sorted(row["seeds"] for row in report()["rows"]) == [[0, 1], [2]]
