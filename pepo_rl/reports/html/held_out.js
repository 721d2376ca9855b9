// Each evaluation set's score, and its problems before and after training.

const PROBLEMS_AT_ONCE = 10;
const solved = (side) => side?.successes > 0;
const FILTERS = {
  all: () => true,
  failing: (sides) => !sides.some(solved),
  gained: (sides) => !solved(sides[0]) && solved(sides.at(-1)),
  lost: (sides) => solved(sides[0]) && !solved(sides.at(-1)),
};
const heldOut = { sets: [], set: null, problems: [], limit: PROBLEMS_AT_ONCE };

function showHeadlines(run) {
  const card = ({ name, scores, parts, caveats }) => {
    const rewarded = run.mean_rewards.includes(name);
    const [first, last] = [scores[0], scores.at(-1)];
    const value = ({ accuracy, standard_error: error }) => {
      const margin = error === undefined ? "" : ` ± ${rewarded ? error.toFixed(3) : (100 * error).toFixed(1)}`;
      return html("span", {}, rewarded ? accuracy.toFixed(3) : percent(accuracy), html("small", {}, margin));
    };
    const facts = [
      last.problems && `${counted(last.problems, "problem")}, ${counted(last.samples ?? 1, "response")} to each.`,
      last.standard_error !== undefined && "± is one standard error, over problems.",
      last.truncated !== undefined && `Cut off at the length limit: ${scores.map((s) => percent(s.truncated ?? 0)).join(" → ")}.`,
    ];
    const caveat =
      first.truncated - last.truncated > 0.1 &&
      "▲ Many more responses were cut off at first, so some of the change is from learning to stop in time.";
    const steps = run.evaluation ? "" : `, step ${scores.map(({ step }) => step).join(" → ")}`;
    return html(
      "div",
      { class: "headline" },
      html("h3", {}, `${rewarded ? "Mean score" : "Accuracy"} on ${name}${steps}`),
      html("p", { class: "score" }, ...scores.flatMap((score, at) => [at > 0 && " → ", value(score)])),
      ...parts.map(([part, means]) => html("p", {}, `Part ${part}: ${means.map((mean) => mean.toFixed(3)).join(" → ")}`)),
      html("p", { class: "note" }, facts.filter(Boolean).join(" ")),
      ...caveats.map((text) => html("p", { class: "warning" }, `▲ ${text}`)),
      caveat && html("p", { class: "warning" }, caveat),
    );
  };
  byId("headlines").replaceChildren(...run.headlines.map(card));
}

function showHeldOut(index) {
  heldOut.sets = embeddedLines.filter((entry) => entry.run === index && entry.set !== undefined);
  byId("held-out-browser").hidden = !heldOut.sets.length;
  byId("set").replaceChildren(...heldOut.sets.map((entry, at) => new Option(entry.set, at)));
  byId("set-choice").hidden = heldOut.sets.length < 2;
  showSet();
}

async function showSet() {
  const set = (heldOut.set = heldOut.sets[byId("set").value]);
  heldOut.problems = [];
  byId("compared").setAttribute("aria-busy", Boolean(set));
  if (!set) return void (byId("held-out-note").textContent = "This page has no graded samples of this run.");
  byId("filter").disabled = set.graded; // its scores do not tell right from wrong
  if (set.graded) byId("filter").value = "all";
  const problems = await unpacked(set.packed);
  if (set !== heldOut.set) return; // another was chosen meanwhile
  heldOut.problems = problems;
  showMatches(PROBLEMS_AT_ONCE);
  byId("compared").setAttribute("aria-busy", false);
}

function showMatches(limit) {
  const { set, problems } = heldOut;
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const matches = problems.filter(({ id, question, answer, sides }) => {
    const text = [id, question, answer, ...sides.map((side) => side?.response)].join("\n").toLowerCase();
    return FILTERS[byId("filter").value](sides) && words.every((word) => text.includes(word));
  });
  heldOut.limit = limit;
  byId("held-out-note").textContent = set.damage
    ? `The graded samples cannot be read: ${set.damage}`
    : `${matches.length.toLocaleString("en")} of ${counted(problems.length, "problem")}.` +
      (problems.length < set.total ? ` The page has room for no more of the set's ${set.total}; all are in eval/.` : "");
  byId("compared").replaceChildren(...matches.slice(0, limit).map((problem) => comparison(problem, set.steps)));
  byId("more").hidden = matches.length <= limit;
}

function comparison({ id, question, answer, sides }, steps) {
  const column = (side, at) => {
    const when = steps[at] ? `After step ${steps[at]}` : "Before training";
    if (!side) return html("div", {}, html("h4", {}, when), html("p", { class: "note" }, "It was not in the set then."));
    const facts = [
      answer && `expected ${answer}`,
      side.samples > 1 && `the first of ${side.samples} responses${heldOut.set.graded ? "" : `, of which ${side.successes} succeeded`}`,
      side.finish_reason === "length" && "cut off at the length limit",
      STATUSES[side.status],
    ];
    return html(
      "div",
      {},
      html("h4", {}, html("b", {}, when), verdictBadge(side.success, side.status === "unscored" ? "no score" : `score ${number(side.score)}`), ...spans(facts)),
      html("div", { class: "text", tabindex: 0 }, side.response),
    );
  };
  const title = html("p", { class: "question" }, html("span", { class: "note" }, `${id} `), question);
  return html("div", { class: "comparison" }, title, html("div", { class: "pair" }, ...sides.map(column)));
}

byId("set").addEventListener("change", showSet);
byId("search").addEventListener("input", () => showMatches(PROBLEMS_AT_ONCE));
byId("filter").addEventListener("change", () => showMatches(PROBLEMS_AT_ONCE));
byId("more").addEventListener("click", () => showMatches(heldOut.limit + 2 * PROBLEMS_AT_ONCE));
