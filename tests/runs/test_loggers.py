import json
import shutil
import struct
import sys
from unittest.mock import MagicMock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pepo_rl.config.schema import Config, LogConfig
from pepo_rl.errors import UserError
from pepo_rl.runs.folder import RunFolder
from pepo_rl.runs.loggers import Loggers, check_loggers
from tests.folders import run_json, score_lines


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for folder in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{folder}_DIR", str(tmp_path / "wandb-home"))
    yield
    if wandb := sys.modules.get("wandb"):
        wandb.teardown()


def tensorboard_points(run, tag):
    events = EventAccumulator(str(run.path / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, pytest.approx(event.value)) for event in events.Scalars(tag)]


def wandb_rows(path):
    """The history in an offline run's file, which is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending, block = path.read_bytes(), 7, b"", 32768
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % block if -at % block < 7 else 0
        if kind in (1, 4):  # a whole record, or its last part
            items, pending = Record.FromString(pending).history.item, b""
            yield {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_each_step_appears_once_after_a_resume(train, workshop):
    words = [
        "log.tensorboard=true",
        f"data.eval={workshop / 'others.jsonl'}",
        "data.eval_limit=4",
        "eval.every=1",
    ]
    train(*words)  # W&B is turned on only at the first resume
    run = train(*words, "log.wandb=tests", "run.steps=2")
    shutil.rmtree(run.checkpoints / "step-000002")  # as if it had been killed before this was whole
    run.run_file.write_text(json.dumps(run_json(run) | {"status": "running"}))
    train(*words, "log.wandb=tests", "run.steps=3")

    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    assert len(files) == 2 and len({file.name for file in files}) == 1  # the name is the run's id
    rows = [row for file in files for row in wandb_rows(file)]
    for tag, expected in [
        ("entropy", [(metrics["step"], metrics["entropy"]) for metrics in run.metrics()]),
        ("eval/others", [(score["step"], score["accuracy"]) for score in score_lines(run)]),
    ]:
        assert [step for step, _ in expected][-3:] == [1, 2, 3]
        assert tensorboard_points(run, tag) == expected
        assert [(row["step"], pytest.approx(row[tag])) for row in rows if tag in row] == expected


def test_loggers_that_cannot_start_stop_no_run(train, capsys):
    run = train()
    (run.path / "tensorboard").write_text("in the way")
    train("log.tensorboard=true", "log.wandb=not/a:project", "run.steps=2")
    error = capsys.readouterr().err
    assert "log.tensorboard failed" in error and "log.wandb failed" in error
    assert len(run.metrics()) == 2


def test_a_logger_that_fails_later_leaves_the_other_working(tmp_path):
    run = RunFolder(tmp_path)
    loggers = Loggers(Config(log=LogConfig(tensorboard=True, wandb="tests")), run, 0)
    loggers.log(1, {"reward": 0.25, "grad_norm": None})
    (tmp_path / "wandb").rename(tmp_path / "moved")
    (tmp_path / "wandb").write_text("in the way")
    for step in (2, 3):
        loggers.log(step, {"reward": step / 4})
    loggers.close()
    assert tensorboard_points(run, "reward") == [(1, 0.25), (2, 0.5), (3, 0.75)]
    [file] = tmp_path.glob("moved/offline-run-*/*.wandb")
    assert 3 not in [row.get("step") for row in wandb_rows(file)]


def test_a_logger_that_is_not_installed_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match=r"pepo-rl\[wandb\]"):
        check_loggers(Config(log=LogConfig(wandb="tests")))


def test_wandb_hears_of_a_failure_and_gets_again_what_was_never_uploaded(train, workshop, monkeypatch):
    import wandb

    online = MagicMock(offline=False, summary={})
    monkeypatch.setattr(wandb, "init", init := MagicMock(return_value=online))
    train("log.wandb=tests", "run.steps=2")
    online.finish.assert_called_once_with(exit_code=0)
    assert init.call_args.kwargs["settings"].finish_timeout > 0
    online.reset_mock()
    online.summary = {"step": 1}
    broken = [f"reward.function={workshop}/rewards.py:broken", "run.allow_changes=true"]
    train("log.wandb=tests", "run.steps=3", *broken, status=1)
    assert [call.args[0]["step"] for call in online.log.call_args_list] == [2]
    online.finish.assert_called_once_with(exit_code=1)
