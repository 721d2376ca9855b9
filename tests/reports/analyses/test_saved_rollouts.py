"""Position, difficulty and the heat map, on made-up entropies."""

import re
import tracemalloc

import matplotlib
import numpy as np
import pytest
from scipy.stats import sem

from pepo_launch.cli import main
from pepo_rl.config.schema import CreditConfig
from pepo_rl.reports.analyses import difficulty, heat_map, position, style
from pepo_rl.reports.analyses.saved import read_steps
from tests.tiny import tiny_tokenizer

# A missing glyph, for one, is only a warning.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

OFFSETS = {0: 0.4, 1: 0.4, 2: 0.2, 6: 0.2, 7: 0.0, 8: 0.0}  # by passes


@pytest.fixture
def planted(made_up):
    """H falls from 0.8 to 0 along a response, over noise of mean 0.2 and an offset by difficulty."""
    random = np.random.default_rng(0)

    def response(passes):
        length = random.integers(1500, 2500)
        return np.linspace(0.8, 0, length) + random.exponential(0.2, length) + OFFSETS[passes]

    return made_up(*([[(response(n), i < n) for i in range(8)] for n in OFFSETS] for _ in range(2)))


def column(rows, name, **where):
    return np.array([float(row[name] or "nan") for row in rows if where.items() <= row.items()])


def windows_of(values, window):
    padded = np.pad(np.asarray(values, float), window // 2, "reflect")
    return np.array([padded[t : t + window] for t in range(len(values))])


def plain_e(entropies, window, tau=1.0):
    return np.exp(np.asarray(entropies, float) / tau) / np.exp(windows_of(entropies, window) / tau).sum(1)


def test_a_planted_trend_is_found_in_H_and_in_neither_local_measure(planted, analyze):
    rows = analyze("position", planted.path)
    middles = np.linspace(0.01, 0.99, 50)
    trend = np.mean([100 * (0.4 - 0.8 * middles) / (0.6 + offset) for offset in OFFSETS.values()], axis=0)
    assert trend[0] > 50
    np.testing.assert_allclose(column(rows, "deviation_percent", measure="H"), trend, atol=1.5)
    for measure in ("windowed", "e"):
        for window in ("31", "51", "101"):
            flat = column(rows, "deviation_percent", measure=measure, window=window)
            np.testing.assert_allclose(flat[1:-1], np.zeros(48), atol=1.5)
            assert abs(flat[[0, -1]]).max() < 3  # mirroring turns a slope's end into a slight peak or dip


def test_a_planted_offset_is_found_in_H_and_not_in_e(planted, analyze):
    rows = analyze("difficulty", planted.path)
    parts = ["hard (0–1 of 8 pass)", "medium (2–6 of 8 pass)", "easy (7–8 of 8 pass)"]
    assert [(row["part"], row["prompts"]) for row in rows[:3]] == [(part, "4") for part in parts]
    np.testing.assert_allclose(column(rows[:3], "mean_H"), [1.0, 0.8, 0.6], atol=0.005)
    np.testing.assert_allclose(column(rows[:3], "mean_e"), 1 / 101, rtol=0.001)
    by_H = column(rows, "top_by_H_percent")
    assert by_H[0] > 2 * by_H[1] > 4 * by_H[2] and by_H[3] > 50 and by_H[-1] < 5
    np.testing.assert_allclose(column(rows, "top_by_e_percent"), np.full(13, 20), atol=1.5)


def test_position_is_that_of_plain_loops_at_any_length(made_up):
    random = np.random.default_rng(1)
    prompts = [
        [random.exponential(1, n).astype(np.float32) for n in pair] for pair in [(1, 7), (50, 33), (2, 130)]
    ]
    folder = made_up(*([[(h, 0) for h in prompt]] for prompt in prompts))
    found = position.measure(read_steps(folder, [1, 2, 3]), CreditConfig(window=5, tau=0.5))
    for key, rule in {
        ("H", None): lambda h: h.astype(float),
        ("windowed", 31): lambda h: h / windows_of(h, 31).mean(1),
        ("e", 5): lambda h: plain_e(h, 5, 0.5),
        ("e", 101): lambda h: plain_e(h, 101, 0.5),
    }.items():
        stretches = [
            [np.repeat(v / v.mean(), 50).reshape(50, -1).mean(1) for v in map(rule, p)] for p in prompts
        ]
        by_prompt = 100 * (np.mean(stretches, axis=1) - 1)
        own = [(s.deviation_percent, s.standard_error) for s in found if (s.measure, s.window) == key]
        np.testing.assert_allclose(own, np.transpose([by_prompt.mean(0), sem(by_prompt)]), atol=1e-4)


def test_the_top_fifth_is_taken_within_each_step_and_an_empty_bin_stays_empty(made_up, analyze):
    ramp = np.arange(10.0)
    first = [[(ramp + 10, 0.2)] * 2, [(ramp, 0.7)] * 2]
    folder = made_up(first, [[(ramp + 100, 0.7)] * 2])
    rows = analyze("difficulty", folder.path, "credit.success_threshold=0.5")
    np.testing.assert_allclose(column(rows[:3], "top_by_H_percent"), [40, np.nan, 10])
    np.testing.assert_allclose(column(rows[:3], "mean_H_error"), [np.nan, np.nan, 50])
    assert [row["tokens"] for row in rows[:3]] == ["20", "0", "40"]


def test_a_response_with_no_entropy_is_flat(made_up):
    folder = made_up([[(np.zeros(200), 1)]])
    found = position.measure(read_steps(folder, [1]), CreditConfig())
    np.testing.assert_allclose([stretch.deviation_percent for stretch in found], 0, atol=1e-9)


@pytest.mark.parametrize("analysis", [position, difficulty])
def test_memory_does_not_grow_with_the_steps(made_up, analysis):
    folder = made_up([[(np.random.default_rng(0).random(20000), 0)] * 2] * 2)

    def peak(steps):
        tracemalloc.start()
        try:
            analysis.measure(read_steps(folder, [1] * steps), CreditConfig())
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(8) < 1.1 * peak(2)


def test_the_heat_map_keeps_a_models_text_as_text(made_up, analyze, tmp_path):
    text = "=1+1 $\\frac{a}{$ \x1b[2J\x00\u202e 中文 é 🧪\n\n\t" + "x" * 9
    tokenizer = tiny_tokenizer()
    ids = [*tokenizer.encode(text, add_special_tokens=False), 270]
    entropies = np.random.default_rng(0).exponential(1, len(ids)).astype(np.float32)
    folder = made_up([[(np.ones(250), 0), (entropies, 1, ids)]])
    tokenizer.save_pretrained(folder.path / "tokenizer")
    with matplotlib.rc_context({"text.usetex": True}):
        rows = analyze("heatmap", folder.path, "credit.window=9")
    shown = "'=1'+1 $\\frac{a}{$ \\x1b[2J\\x00\\u202e 中文 é 🧪\\n\\n\\t" + "x" * 9 + "<id 270>"
    assert "".join(row["text"] for row in rows) == shown
    e = plain_e(entropies, 9)
    np.testing.assert_allclose(column(rows, "H_over_mean"), entropies / entropies.mean(), rtol=1e-5)
    np.testing.assert_allclose(column(rows, "e_over_mean"), e / e.mean(), rtol=1e-5)


def test_a_long_response_fills_pages_and_each_panel_has_its_own_colours():
    texts = [" word", "y" * 200, "\n"] * 14
    tokens = [heat_map.Token(i, 0, text, 1, 1, 4.0, 0.0) for i, text in enumerate(texts)]
    with style.paper_look():
        pages = list(heat_map.draw(heat_map.Response("", "", tokens), 101))
    assert len(pages) == 2
    for side in (0, 1):
        drawn = [text for page in pages for text in page.axes[side].texts]
        assert "".join(text.get_text() for text in drawn) == "".join(texts).replace("\n", "↵")
        assert max(text.get_position()[0] + len(text.get_text()) for text in drawn) == 60
        red, _, blue, _ = pages[0].axes[side].collections[0].get_facecolor()[0]
        assert (red > blue) == (side == 0)


@pytest.mark.parametrize(
    "words, message",
    [
        ("position", "needs a run's folder"),
        ("position RUN/rollouts", "is not a run folder"),
        ("position RUN RUN", "reads one run"),
        ("position RUN seed=1", "seed would change nothing"),
        ("position RUN credit.window=4", "credit.window must be"),
        ("position RUN --steps 7:9", "has 3 saved, from 1 to 3"),
        ("position RUN --steps 1-2", "FIRST:LAST"),
        ("position RUN --steps 2", "step-000002.parquet is damaged"),
        ("position RUN --steps 3", "step-000003.parquet cannot be read"),
        ("position RUN --steps 1 --out RUN/run.json", "cannot write in"),
        ("position model.path=RUN/absent --out RUN/run.json", "cannot write in"),
        ("position RUN --sample 0", "--sample does not apply"),
        ("difficulty RUN --steps 1", "these prompts have one each"),
        ("heatmap RUN --steps 1 --problem other", r"one that would is --problem '\$p_0"),
        ("intervention", "needs one CHECKPOINT"),
        ("curves RUN seed=1", "no settings"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(made_up, capsys, words, message):
    folder = made_up([[([1.0], 1)]], [[([np.nan], 1)]])
    folder.rollouts_file(3).write_text("cut short")
    tiny_tokenizer().save_pretrained(folder.path / "tokenizer")
    assert main(["analyze", *words.replace("RUN", str(folder.path)).split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert not (folder.path / "analysis").exists()


def test_a_saved_window_that_cannot_be_used_is_named(made_up, capsys):
    folder = made_up([[([1.0, 2.0], 1)]])
    folder.config_file.write_text(folder.config_file.read_text().replace("window: 101", "window: 30"))
    assert main(["analyze", "position", str(folder.path)]) == 2
    assert f"{folder.config_file} is damaged: credit.window must be" in capsys.readouterr().err
