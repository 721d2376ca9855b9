// Fills the page from its overview.

const VERDICTS = { fine: "✓ Fine", warning: "▲ Warning", unknown: "Not judged" };

const overview = JSON.parse(byId("overview").textContent);
const { runs } = overview;
const isSweep = runs.length > 1;

const duration = (seconds) => (seconds < 0.005 ? "under 0.01 s" : `${seconds.toFixed(seconds < 10 ? 2 : 1)} s`);
const progress = (run) => (run.evaluation ? "evaluation" : `${run.steps} of ${run.settings["run.steps"]}`);

function showHeader() {
  const [run] = runs;
  const finished = runs.filter(({ status }) => status === "finished").length;
  const facts = isSweep
    ? [`${counted(runs.length, "run")}, ${finished} finished`]
    : [run.settings.method, run.settings["model.path"], `seed ${run.settings.seed}`];
  document.title = `${overview.name} · pepo report`;
  byId("name").textContent = overview.name;
  byId("summary").textContent = [...facts, `as of ${overview.made}`].filter(Boolean).join(" · ");
}

function showResults() {
  const [header, ...rows] = overview.table;
  byId("table").hidden = !header;
  if (header) byId("table").append(table(header, rows, (column) => column >= overview.table_keys));
  byId("table-legend").textContent = header ? overview.table_legend : "There is no final score yet.";
  const leftOut = byId("left-out");
  leftOut.hidden = !overview.left_out.length || (!isSweep && runs[0].status === "running" && overview.left_out.length === 1);
  leftOut.open = overview.left_out.length <= 5;
  leftOut.firstChild.textContent = `Left out of the final scores: ${counted(overview.left_out.length, "run")}`;
  leftOut.lastChild.append(...overview.left_out.map(([name, reason]) => html("li", {}, `${name}: ${reason}`)));
}

function showRuns() {
  const sets = [...new Set(runs.flatMap((run) => run.headlines.map(({ name }) => name)))];
  const rows = runs.map((run, index) => {
    const link = html("a", { href: "#health" }, run.name);
    link.addEventListener("click", () => chooseRun(index));
    const change = (name) => {
      const points = run.headlines.find((headline) => headline.name === name)?.scores ?? [];
      const step = points.at(-1)?.step;
      const stale = points.length && !run.evaluation && step !== run.steps;
      const rewarded = run.mean_rewards.includes(name);
      const values = points.map(({ accuracy: value }) => (rewarded ? value.toFixed(3) : percent(value)));
      return (rewarded ? "mean score " : "") + values.join(" → ") + (stale ? ` at step ${step}` : "");
    };
    const warnings = run.findings.filter(({ level }) => level === "warning").map(({ title }) => title);
    const health = warnings.length ? html("span", { class: "warning" }, `▲ ${warnings.join(", ")}`) : run.steps ? "none" : "";
    const status = html("span", run.status === "failed" ? { class: "warning" } : {}, run.status);
    return [link, status, progress(run), health, ...sets.map(change)];
  });
  const header = ["run", "status", "steps", "warnings", ...sets];
  byId("runs").append(table(header, rows, (column) => column === 2 || column > 3));
}

function showCurves() {
  const labels = overview.groups.map(([label]) => label);
  const boxes = labels.map(() => html("input", { type: "checkbox", checked: "" }));
  const draw = () => {
    tip.hide();
    const drawn = (chart) => drawChart(chart, labels, lastStepOf(overview.charts, chart.axis), (i) => boxes[i].checked);
    byId("charts").replaceChildren(...overview.charts.map(drawn));
  };
  const entry = ([label, seeds], i) => html("label", {}, boxes[i], " ", swatch(i), `${label} (${counted(seeds, "seed")})`);
  byId("legend").append(...overview.groups.map(entry));
  byId("legend").hidden = !isSweep;
  byId("legend").addEventListener("change", draw);
  const averaged = overview.charts.some((chart) => chart.lines.flat().some(([first, last]) => first < last));
  const notes = [
    overview.groups.some(([, seeds]) => seeds > 1) &&
      "A line is the mean over the seeds that have reached a step, and its band is ± their sample standard deviation.",
    averaged && "On long curves a point is the mean of several steps.",
    overview.charts.length ? "Point at a chart for its values, or Tab to it and use the arrow keys." : "There is nothing to draw yet.",
  ];
  byId("curves-note").textContent = notes.filter(Boolean).join(" ");
  draw();
}

function showHealth(run) {
  const note = run.error
    ? html("span", { class: "warning" }, `▲ This run failed: ${run.error}`)
    : run.evaluation ? "This is an evaluation, so it has no training to judge."
    : run.steps ? "" : "No step has ended yet.";
  byId("health-note").replaceChildren(note);
  const card = ({ title, level, text }) =>
    html(
      "div",
      { class: `finding ${level}` },
      html("h3", {}, title, " ", html("span", { class: "verdict" }, VERDICTS[level])),
      html("p", {}, text),
    );
  byId("findings").replaceChildren(...run.findings.map(card));
}

function showTiming({ timing }) {
  byId("timing").hidden = !timing;
  if (!timing) return;
  const rows = timing.stages.map(([name, seconds]) => {
    const share = seconds / (timing.step_seconds || 1);
    const bar = html("div", { class: "bar" });
    bar.style.width = percent(Math.min(share, 1));
    return [name, duration(seconds), percent(share), bar];
  });
  const names = timing.chart.lines.map((_, index) => timing.stages[index][0]);
  byId("timing-note").textContent =
    `A step takes ${duration(timing.step_seconds)} on average. These are the loop's waits, so generation that ` +
    "overlaps training is not counted. Nor are evaluations and checkpoints.";
  byId("stages").replaceChildren(table(["stage", "mean", "share", ""], rows, (column) => column === 1 || column === 2));
  const legend = html("div", { class: "legend" }, ...names.map((name, i) => html("span", {}, swatch(i), name)));
  byId("stage-chart").replaceChildren(drawChart(timing.chart, names, lastStepOf([timing.chart])), legend);
}

function showRun(index, wanted) {
  const run = runs[index];
  tip.hide();
  byId("run").value = index;
  for (const label of document.querySelectorAll(".of-run")) label.textContent = isSweep ? `of ${run.name}` : "";
  showHeadlines(run);
  showHeldOut(index);
  showHealth(run);
  showTiming(run);
  browse(run, index, wanted);
  byId("settings-table").replaceChildren(table(["key", "value"], Object.entries(run.settings)));
}

function chooseRun(index) {
  showRun(index, new URLSearchParams({ colour: byId("colouring").querySelector(":checked").value }));
  remember();
}

function followAddress() {
  const wanted = address.read();
  const named = runs.findIndex((run) => run.name === wanted.get("run"));
  byId("step").value = "";
  showRun(named >= 0 ? named : (sampled.find((entry) => entry.packed)?.run ?? 0), wanted);
}

showHeader();
showResults();
showRuns();
showCurves();
byId("run-choice").hidden = !isSweep;
byId("run").append(...runs.map((run, index) => new Option(run.name, index)));
byId("run").addEventListener("change", () => chooseRun(Number(byId("run").value)));
addEventListener("popstate", followAddress);
followAddress();
if (address.read().has("step")) byId("rollouts").scrollIntoView();
