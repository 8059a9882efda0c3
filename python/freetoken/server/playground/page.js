// The conversation, and the controls around it.

import { Refusal, modelName, streamChat } from "./api.js";
import { Reply, element, verdict } from "./reply.js";

const $ = (selector) => document.querySelector(selector);
const settings = $("#settings"), draft = $("#composer").elements.message;
const key = () => settings.elements.key.value.trim();
const random = (words) => crypto.getRandomValues(new Uint32Array(words)); // randomUUID needs HTTPS

let turns = []; // each { asked, answer, node }
let running = null; // an AbortController

function request(history, asked) {
  const numbers = [...settings.elements].filter((input) => input.type === "number" && input.value);
  const system = settings.elements.system.value;
  return {
    seed: random(1)[0],
    ...Object.fromEntries(numbers.map((input) => [input.name, input.valueAsNumber])),
    messages: [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      ...history.flatMap((turn) => [{ role: "user", content: turn.asked }, { role: "assistant", content: turn.answer }]),
      { role: "user", content: asked },
    ],
  };
}

/** Keeps the end in view, unless the reader has scrolled away from it. */
function following(change) {
  const view = $("main"), atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 60;
  change();
  if (atEnd) view.scrollTop = view.scrollHeight;
}

async function fill(reply, fields) {
  for await (const choice of streamChat(fields, key(), running.signal)) following(() => reply.add(choice));
}

/** A salt of its own keeps each run from reusing the other's prompt, or drafting from its reply. */
async function compare([off, on], fields, node) {
  await fill(off, { ...fields, speculation: false, cache_salt: random(4).join("-") });
  await fill(on, { ...fields, speculation: true, cache_salt: random(4).join("-") });
  following(() => node.append(verdict(off, on)));
}

/** With nothing typed, a comparison takes the last message again. */
async function ask(comparing) {
  const again = comparing && !draft.value.trim() ? turns.at(-1) : undefined;
  const asked = again?.asked ?? draft.value, history = turns.filter((turn) => turn !== again);
  if (running || !asked.trim()) return draft.focus();
  if (!settings.checkValidity()) return openSettings().reportValidity();

  const fields = request(history, asked), node = element("section", "turn"), row = element("div", "replies");
  const titles = comparing ? ["off", "on"].map((state) => `Speculation ${state} · seed ${fields.seed}`) : [""];
  const replies = titles.map((title) => new Reply(row, title));
  node.append(Object.assign(element("p", "asked", asked), { dir: "auto" }), row);
  $("#turns").append(node);
  draft.value = "";
  if (matchMedia("(pointer: fine)").matches) draft.focus(); // on a phone, the keyboard would hide the reply
  setRunning(new AbortController());
  node.scrollIntoView({ block: "end" });
  let worthKeeping = true;
  try {
    await (comparing ? compare(replies, fields, node) : fill(replies[0], fields));
  } catch (error) {
    if (error.name !== "AbortError") report(error);
    for (const reply of replies) reply.breakOff();
    worthKeeping = !again && replies[0].tokens.length; // a fragment must not replace a whole answer
  }
  if (node.isConnected && worthKeeping) {
    again?.node.remove();
    turns = [...history, { asked, answer: replies[0].content, node }];
  } else if (node.isConnected) { // the message goes back to where it was typed
    node.remove();
    draft.value = [again ? "" : asked, draft.value].filter(Boolean).join("\n");
  }
  setRunning(null);
  if (!$("#model").textContent && $("#problem").hidden) showModel();
}

function setRunning(controller) {
  running = controller;
  $("#send").disabled = $("#compare").disabled = Boolean(running);
  $("#stop").disabled = !running;
  $("#turns").ariaBusy = Boolean(running);
  if (running) $("#problem").hidden = true;
}

function openSettings() {
  $("#panel").open = true;
  return settings;
}

function report(error) {
  const cause = error instanceof Refusal ? error.message : "the server cannot be reached";
  const textContent = error.status === 401 && !key() ? "This server needs its API key." : `Error: ${cause}`;
  Object.assign($("#problem"), { textContent, hidden: false });
  if (error.status === 401) openSettings().elements.key.focus();
}

async function showModel() {
  try {
    $("#model").title = await modelName(key());
    $("#model").textContent = $("#model").title.split("/").filter(Boolean).at(-1);
    $("#problem").hidden = true;
  } catch (error) {
    report(error);
  }
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  ask(event.submitter === $("#compare"));
};
draft.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ask(false);
};
$("#stop").onclick = () => running?.abort();
$("#clear").onclick = () => {
  running?.abort();
  turns = [];
  $("#turns").replaceChildren();
  $("#problem").hidden = true;
};
for (const example of document.querySelectorAll("[data-prompt]")) {
  example.onclick = () => Object.assign(draft, { value: example.dataset.prompt }).focus();
}
settings.onsubmit = (event) => event.preventDefault();
settings.elements.key.onchange = showModel;

$("#panel").open = matchMedia("(width >= 56rem)").matches;
showModel();
