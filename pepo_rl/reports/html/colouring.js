// The three ways to colour tokens. Orange is more and blue is less, which no common colour blindness confuses.

// As pepo_rl.proximal_entropy. Working it out here keeps a column out of the page, and torch out of its making.
function proximalEntropy(entropies, at, { window, tau }) {
  const period = Math.max(2 * (entropies.length - 1), 1);
  const half = (window - 1) / 2;
  let sum = 0;
  for (let place = at - half; place <= at + half; place++) {
    const phase = Math.abs(place) % period;
    sum += Math.exp((entropies[Math.min(phase, period - phase)] - entropies[at]) / tau);
  }
  return 1 / sum;
}

// `measure` puts a token on a scale whose 0 is uncoloured, and `spelt` names a place on that scale.
const COLOURINGS = {
  entropy: {
    measure: (response, at) => response.entropies[at],
    spelt: (value) => number(value, 2),
    stops: [0, 0.25, 0.5, 0.75, 1],
    meaning: () => "Entropy H, in nats: how unsure the model was when it chose the token.",
  },
  proximal: {
    measure: (response, at, credit) =>
      Math.log(Math.max(credit.window * proximalEntropy(response.entropies, at, credit), 1e-9)),
    spelt: (value) => `${number(Math.exp(value), 2)}×`,
    stops: [-1, -0.5, 0, 0.5, 1],
    meaning: ({ window, tau }) =>
      `Proximal entropy e: the token's share of exp(H/τ) among the ${window} tokens around it (τ = ${tau}), ` +
      "shown as a multiple of an even share. Orange tokens were less certain than their neighbours.",
  },
  advantage: {
    // A square root, so that a rule's few large weights do not bleach all other tokens.
    measure: (response, at) => Math.sign(response.advantages[at]) * Math.sqrt(Math.abs(response.advantages[at])),
    spelt: (value) => signed(value * Math.abs(value), 2),
    stops: [-1, -0.5, 0, 0.5, 1],
    meaning: () =>
      "Final advantage Â, after the credit rule: training makes orange tokens more likely and blue ones less, " +
      "and gives uncoloured ones no credit.",
  },
};

const darkMode = matchMedia("screen and (prefers-color-scheme: dark)");

// From −1 to 1, with the page's own colour at 0. Text stays readable at both ends.
function shade(strength) {
  const [less, paper, more] = darkMode.matches
    ? [[25, 95, 165], [22, 25, 29], [160, 80, 0]]
    : [[86, 160, 228], [255, 255, 255], [243, 140, 30]];
  const [end, share] = [strength < 0 ? less : more, Math.min(Math.abs(strength), 1)];
  return `rgb(${end.map((channel, at) => Math.round(paper[at] + (channel - paper[at]) * share))})`;
}

// For each response, a token's colour by its place; and the key. One scale ends at their 99th percentile.
function colours(responses, { measure, spelt, stops }, credit) {
  const values = responses.map((response) => response.tokens.map((_, at) => measure(response, at, credit)));
  const sizes = new Float64Array([].concat(...values)).map(Math.abs).filter((size) => size > 1e-9).sort();
  const reach = sizes[Math.floor(0.99 * sizes.length)];
  const beyond = (stop) => (sizes.at(-1) > reach && { "-1": "≤", 1: "≥" }[stop]) || "";
  return {
    tokens: values.map((own) => (at) => shade(reach ? own[at] / reach : 0)),
    key: reach ? stops.map((stop) => [beyond(stop) + spelt(stop * reach), shade(stop)]) : [[`all ${spelt(0)}`, shade(0)]],
  };
}
