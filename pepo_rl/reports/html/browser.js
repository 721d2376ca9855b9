// The rollout browser. A problem stays compressed until it is chosen.

const STATUSES = {
  no_answer: "no answer found",
  timeout: "the verifier timed out",
  error: "the verifier failed",
  unscored: "the reward returned None, so it is left out",
};
const TOKENS_DRAWN_AT_ONCE = 4000;

const embeddedLines = byId("problems").textContent.split("\n").filter(Boolean).map((line) => JSON.parse(line));
const sampled = embeddedLines.filter((entry) => entry.set === undefined);
const browsing = { run: null, ofRun: [], ofStep: [], problem: null, repaint: () => {} };

// `wanted` holds the address's choices. Where one is absent, the choice stays near the last one.
function browse(run, index, wanted) {
  const own = sampled.filter((entry) => entry.run === index);
  const problems = own.filter((entry) => entry.packed);
  const steps = [...new Set(problems.map((problem) => problem.step))].sort((a, b) => a - b);
  Object.assign(browsing, { run, ofRun: problems, problem: null });
  const notes = own.filter((entry) => entry.note).map(({ note }) => html("span", { class: "warning" }, ` ${note}`));
  byId("sampled").replaceChildren(whatIsShown(run, problems, steps), ...notes);
  byId("browser").hidden = !steps.length;
  if (!steps.length) return;
  const before = wanted.get("step") ?? byId("step").value;
  byId("step").replaceChildren(...steps.map((step) => new Option(step)));
  byId("step").value = steps.map(String).includes(before) ? before : steps.at(-1);
  const colouring = [...byId("colouring").elements].find(({ value }) => value === wanted.get("colour"));
  (colouring ?? byId("colouring").elements[0]).checked = true;
  showStep(wanted.get("problem"));
}

function whatIsShown(run, problems, steps) {
  if (run.evaluation && !run.saved_steps) return "An evaluation saves no token's entropy. Its graded samples are in its folder eval/.";
  if (!run.saved_steps) return "This run has saved no rollouts. The setting run.save_rollouts_every decides that.";
  const where = "All are in the run's folder rollouts/.";
  if (!steps.length) return `None of this run's rollouts is shown. A report of this run alone has more room. ${where}`;
  const saved = [...new Map(problems.map((p) => [p.step, p.problems])).values()].reduce((a, b) => a + b);
  if (steps.length === run.saved_steps && problems.length === saved && problems.every((p) => p.shown === p.responses)) {
    return `Every saved rollout is here: ${counted(saved, "problem")} in ${counted(steps.length, "step")}.`;
  }
  return (
    `To keep the page small, this is a sample: ${steps.length} of ${counted(run.saved_steps, "saved step")}, and ` +
    `${problems.length.toLocaleString("en")} of their ${counted(saved, "problem")}. The rest is left out. ` +
    `Problems with a signal are favoured, so judge rates by the curves, which count everything. ${where}`
  );
}

function showStep(wanted) {
  const step = Number(byId("step").value);
  const before = browsing.problem;
  const problems = browsing.ofRun.filter((problem) => problem.step === step).sort((a, b) => a.group - b.group);
  const mixed = problems.some((problem) => problem.source !== problems[0].source);
  const label = (p) =>
    `${p.group + 1}: ${p.responses > 1 ? "mean reward" : "reward"} ${p.reward === null ? "none" : number(p.reward, 2)}${p.signal ? "" : ", no signal"}` +
    ` · ${mixed ? `${p.source} · ` : ""}${p.id}`;
  browsing.ofStep = problems;
  byId("problem").replaceChildren(...problems.map((problem, at) => new Option(label(problem), at)));
  const same = problems.findIndex((p) => (wanted ? `${p.group + 1}` === wanted : p.id === before?.id && p.source === before.source));
  byId("problem").value = same >= 0 ? same : Math.max(problems.findIndex((problem) => problem.signal), 0);
  showProblem();
}

async function unpacked(packed) {
  const letters = atob(packed);
  const bytes = new Uint8Array(letters.length).map((_, at) => letters.charCodeAt(at));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
}

async function showProblem() {
  const problem = (browsing.problem = browsing.ofStep[byId("problem").value]);
  for (const name of ["step", "problem"]) {
    const { selectedIndex, length } = byId(name);
    byId(`${name}-back`).setAttribute("aria-disabled", selectedIndex === 0);
    byId(`${name}-on`).setAttribute("aria-disabled", selectedIndex === length - 1);
  }
  byId("responses").setAttribute("aria-busy", true);
  const { prompt, answer, responses } = await unpacked(problem.packed);
  if (problem !== browsing.problem) return; // another was chosen meanwhile

  const { settings } = browsing.run;
  const credit = { window: Number(settings["credit.window"]) || 101, tau: Number(settings["credit.tau"]) || 1 };
  const threshold = Number.parseFloat(settings["credit.success_threshold"]); // NaN where it is not set
  let tokens = 0;
  const views = responses.map((response) => {
    const deferred = tokens > TOKENS_DRAWN_AT_ONCE;
    tokens += response.tokens.length;
    return drawTokens(response, `Response ${response.sample + 1}`, credit, deferred);
  });
  const articles = responses.map((response, at) => {
    const text = response.text && html("p", { class: "text", tabindex: 0 }, response.text);
    return html("article", { "data-response": response.sample + 1 }, heading(response, threshold, answer), text, views[at].box);
  });
  browsing.repaint = () => {
    const colouring = COLOURINGS[byId("colouring").querySelector(":checked").value];
    const { tokens: shades, key } = colours(responses, colouring, credit);
    views.forEach((view, at) => view.paint(shades[at]));
    byId("scale").replaceChildren(...key.map(([text]) => html("span", {}, text)));
    key.forEach(([, colour], at) => (byId("scale").children[at].style.backgroundColor = colour));
    byId("meaning").textContent = colouring.meaning(credit);
  };
  tip.hide();
  browsing.repaint();
  byId("prompt").textContent = prompt;
  byId("origin").textContent = `${problem.id}, from ${problem.source}`;
  byId("responses-title").textContent = responsesTitle(problem);
  byId("responses").replaceChildren(...articles);
  markResponse();
  byId("responses").setAttribute("aria-busy", false);
}

function markResponse() {
  const chosen = address.read().get("response");
  for (const article of byId("responses").children) {
    article.classList.toggle("chosen", article.dataset.response === chosen);
    if (article.dataset.response === chosen) article.scrollIntoView({ block: "nearest" });
  }
}

function remember(response = null) {
  const { run, problem } = browsing;
  const colour = byId("colouring").querySelector(":checked").value;
  const place = problem ? { step: problem.step, problem: problem.group + 1 } : { step: null, problem: null };
  address.change({ run: run.name, ...place, response, colour });
}

const verdictBadge = (success, text) =>
  html("span", { class: success ? "reward success" : "reward" }, success === null ? text : `${success ? "✓" : "✗"} ${text}`);

function responsesTitle({ shown, responses, signal }) {
  const count = counted(responses, "response");
  if (shown < responses) return `${shown} of ${count}: those of middling reward are left out`;
  if (responses === 1) return count;
  return signal ? `${count}, the best first` : `${count}, none with an advantage`;
}

function heading(response, threshold, answer) {
  const above = Number.isNaN(threshold) ? response.success_above : threshold;
  const success = response.deciding !== null && response.deciding > above;
  const badge = response.status === "unscored" ? verdictBadge(null, "no score") : verdictBadge(success, `reward ${number(response.reward)}`);
  const facts = [
    answer && `expected ${answer}`,
    response.score !== response.reward && `score ${number(response.score)} before its penalty`,
    ...(response.parts ?? []).map(([name, value]) => `${name} ${number(value)}`),
    `advantage ${signed(response.advantage)}`,
    counted(response.tokens.length, "token"),
    response.inserted && counted(Object.keys(response.inserted).length + 1, "turn"),
    response.tool_errors > 0 && counted(response.tool_errors, "tool error"),
    response.finish_reason === "length" && "cut off at the length limit",
    STATUSES[response.status],
    response.detail && `verifier's note: ${response.detail}`,
  ];
  const name = html("button", { type: "button", title: "Put this response in the address" }, `Response ${response.sample + 1}`);
  name.addEventListener("click", () => {
    remember(response.sample + 1);
    markResponse();
  });
  return html("h4", {}, name, badge, ...spans(facts));
}

for (const [name, show] of [["step", showStep], ["problem", showProblem]]) {
  const select = byId(name);
  const choose = () => {
    show();
    remember();
  };
  select.addEventListener("change", choose);
  for (const [button, stride] of [["back", -1], ["on", 1]]) {
    byId(`${name}-${button}`).addEventListener("click", () => {
      if (!select.options[select.selectedIndex + stride]) return;
      select.selectedIndex += stride;
      choose();
    });
  }
}
byId("colouring").addEventListener("change", () => {
  browsing.repaint();
  remember(address.read().get("response"));
});
darkMode.addEventListener("change", () => browsing.repaint());
