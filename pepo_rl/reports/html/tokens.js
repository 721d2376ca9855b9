// One response's tokens: their elements, their colours, and the numbers of the one pointed at.

// A cell is the tokens that one element stands for: one, or all those that a split character takes.
function cellsOf(tokens) {
  const cells = [];
  let members = [];
  tokens.forEach((text, at) => {
    members.push(at);
    if (text || at === tokens.length - 1) {
      cells.push(members);
      members = [];
    }
  });
  return cells;
}

function tokenElement(text) {
  const element = document.createElement("span");
  element.className = "token";
  if (!text.includes("\n")) element.textContent = text;
  else filled(element, {}, text.split(/(\n)/).map((part) => (part === "\n" ? html("span", { class: "line-end" }, part) : part)));
  return element;
}

function tokenNumbers(response, members, credit) {
  const text = JSON.stringify(response.tokens[members.at(-1)]);
  const split = members.length > 1;
  const place = split ? `Tokens ${members[0] + 1}–${members.at(-1) + 1}` : `Token ${members[0] + 1}`;
  const proximal = (at) => {
    const share = proximalEntropy(response.entropies, at, credit);
    return split ? number(share) : `${number(share)} (${number(share * credit.window, 2)}×)`;
  };
  const rows = [
    ["Entropy H", (at) => response.entropies[at].toFixed(4)],
    ["Proximal entropy e", proximal],
    ["Final advantage Â", (at) => signed(response.advantages[at], 4)],
    ["Logprob", (at) => response.logprobs[at].toFixed(3).replace("-", "−")],
    ["Probability", (at) => `${number(100 * Math.exp(response.logprobs[at]), 2)}%`],
  ];
  return [
    html("p", {}, html("b", {}, `${place} of ${response.tokens.length.toLocaleString("en")} `), html("code", {}, text)),
    table(null, rows.map(([name, spelt]) => [name, ...members.map(spelt)]), (column) => column > 0),
  ];
}

// A `deferred` response is plain text until it comes into view, as an element for each token is slow to make.
function drawTokens(response, label, credit, deferred) {
  const cells = cellsOf(response.tokens);
  const box = html("div", { class: "text plain", role: "group", "aria-label": label, "aria-describedby": "keys" });
  const inserted = (at) => response.inserted?.[at] ?? ""; // by a tool or the environment, before a later turn
  let elements = [];
  let colourOf = () => "transparent";

  const paint = (colouring) => {
    colourOf = colouring;
    elements.forEach(({ style }, at) => {
      const members = cells[at];
      const stripe = (token, n) => `${colourOf(token)} 0 ${(100 * (n + 1)) / members.length}%`;
      if (members.length === 1) style.backgroundColor = colourOf(members[0]);
      else style.backgroundImage = `linear-gradient(to right, ${members.map(stripe)})`;
    });
  };
  const watcher = new IntersectionObserver((entries) => entries.some((e) => e.isIntersecting) && expand());
  const expand = () => {
    if (elements.length) return;
    watcher.disconnect();
    elements = cells.map((members) => tokenElement(response.tokens[members.at(-1)]));
    paint(colourOf);
    box.classList.remove("plain");
    box.replaceChildren();
    elements.forEach((element, at) => {
      const before = inserted(cells[at][0]);
      if (before) box.append(html("span", { class: "not-sampled", title: "Not sampled, so not trained on" }, before));
      box.append(element);
    });
  };
  if (deferred) {
    box.textContent = response.tokens.map((text, at) => inserted(at) + text).join("");
    watcher.observe(box);
  } else expand();

  const under = (event) => {
    const element = event.target.closest(".token");
    return element ? elements.indexOf(element) : undefined;
  };
  explorable(box, cells.length, under, (at, byKey) => {
    expand();
    const element = elements[at];
    if (byKey) element.scrollIntoView({ block: "nearest" });
    const place = () => element.getClientRects()[0] ?? box.getBoundingClientRect();
    tip.show(place, () => element.classList.remove("pointed"), ...tokenNumbers(response, cells[at], credit));
    element.classList.add("pointed");
  });
  return { box, paint };
}
