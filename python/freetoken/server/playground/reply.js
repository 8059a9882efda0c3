// One reply on the page. Whatever the model or the user wrote enters the document as text, never as markup.

const SOURCES = {
  target: "the model itself",
  model: "draft model or copy",
  lookup: "lookup in this chat",
  replies: "lookup in earlier replies",
};

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

export class Reply {
  content = "";
  tokens = [];
  timings = null;
  #ended = false;
  #counts = new Map();
  #node = document.querySelector("#reply").content.firstElementChild.cloneNode(true);

  constructor(parent, title = "") {
    this.#part("h2").textContent = title;
    parent.append(this.#node);
  }

  add({ delta, speculation_trace: trace, finish_reason: ending }) {
    this.content += delta.content ?? "";
    if (!trace) return;
    for (const { text, source, reasoning } of trace.tokens) {
      const token = element("span", reasoning ? "thought" : "", text);
      token.dataset.source = source;
      token.title = SOURCES[source] ?? source;
      this.#part(".text").append(token);
      this.tokens.push(text);
      this.#counts.set(source, (this.#counts.get(source) ?? 0) + 1);
    }
    this.timings = trace.timings;
    this.#ended = Boolean(ending);
    this.#showFigures(ending);
    this.#showLegend();
  }

  /** It will get no more, although it had not ended. */
  breakOff() {
    if (this.timings && !this.#ended) this.#part(".figures").append(" · interrupted");
  }

  #part(selector) {
    return this.#node.querySelector(selector);
  }

  #showFigures(ending) {
    const { predicted_per_second: rate, predicted_n: tokens, draft_n: drafted, draft_n_accepted: accepted } = this.timings;
    const share = Math.round((100 * accepted) / drafted);
    const figures = [`${tokens} tokens`, drafted ? `${accepted} of ${drafted} drafts accepted (${share}%)` : "no drafts"];
    if (ending === "length") figures.push("cut off at its limit");
    this.#part(".figures").replaceChildren(element("b", "", `${rate.toFixed(1)} tok/s`), ` · ${figures.join(" · ")}`);
  }

  #showLegend() {
    const entries = [...this.#counts].map(([source, count]) => {
      const entry = element("li", "", `${SOURCES[source] ?? source}: ${count}`);
      entry.dataset.source = source;
      return entry;
    });
    this.#part(".legend").replaceChildren(...entries);
  }
}

/** What two whole replies to one seed show. */
export function verdict(off, on) {
  const longer = off.tokens.length > on.tokens.length ? off : on;
  const first = longer.tokens.findIndex((_, index) => off.tokens[index] !== on.tokens[index]);
  if (first >= 0 || off.content !== on.content) {
    return element("p", "verdict bad", first >= 0 ? `The texts differ, from token ${first + 1}.` : "The texts differ.");
  }
  if (!on.timings.draft_n) return element("p", "verdict", "The texts match, but no drafts were made, so this shows nothing.");
  const ratio = on.timings.predicted_per_second / off.timings.predicted_per_second;
  return element("p", "verdict good", `The texts match, token for token. Speculation ran at ${ratio.toFixed(2)}× the speed.`);
}
