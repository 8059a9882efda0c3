// The conversation and its controls.

import { ApiError, fetchModelName, streamChat } from "./api.js";
import { ReplyView, createElement, renderComparison } from "./reply.js";

const AUTOSCROLL_MARGIN_PX = 60;

const $ = (selector) => document.querySelector(selector);
const settingsForm = $("#settings");
const messageInput = $("#composer").elements.message;
const errorBanner = $("#error");

let turns = []; // each is { userText, assistantText, element }
let abortController = null; // set while a request is running

function apiKey() {
  return settingsForm.elements.key.value.trim();
}

/** crypto.randomUUID would be simpler, but it is available only over HTTPS and on localhost. */
function randomUint32s(count) {
  return crypto.getRandomValues(new Uint32Array(count));
}

function buildRequest(history, userText) {
  // A comparison needs the same seed for both runs, so the page picks one unless the form has it.
  const fields = { seed: randomUint32s(1)[0] };
  for (const input of settingsForm.elements) {
    if (input.type === "number" && input.value) fields[input.name] = input.valueAsNumber;
  }

  const messages = [];
  const systemPrompt = settingsForm.elements.system.value;
  if (systemPrompt.trim()) messages.push({ role: "system", content: systemPrompt });
  for (const turn of history) {
    messages.push({ role: "user", content: turn.userText });
    messages.push({ role: "assistant", content: turn.assistantText });
  }
  messages.push({ role: "user", content: userText });
  return { ...fields, messages };
}

/** Runs `update`, and keeps the end of the conversation in view unless the user has scrolled away from it. */
function withAutoscroll(update) {
  const view = $("main");
  const wasAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < AUTOSCROLL_MARGIN_PX;
  update();
  if (wasAtEnd) view.scrollTop = view.scrollHeight;
}

async function streamReply(reply, fields) {
  for await (const choice of streamChat(fields, apiKey(), abortController.signal)) {
    withAutoscroll(() => reply.append(choice));
  }
}

async function runComparison([baseline, speculative], fields, turnElement) {
  // Each run has its own cache salt, so that it cannot reuse the other's prompt or draft from the other's reply.
  await streamReply(baseline, { ...fields, speculation: false, cache_salt: randomUint32s(4).join("-") });
  await streamReply(speculative, { ...fields, speculation: true, cache_salt: randomUint32s(4).join("-") });
  withAutoscroll(() => turnElement.append(renderComparison(baseline, speculative)));
}

/** Adds the user's message to the page, with an empty reply for each title. */
function appendTurn(userText, replyTitles) {
  const userMessage = createElement("p", "user-message", userText);
  userMessage.dir = "auto";
  const replyRow = createElement("div", "replies");
  const replies = replyTitles.map((title) => new ReplyView(replyRow, title));
  const element = createElement("section", "turn");
  element.append(userMessage, replyRow);
  $("#turns").append(element);
  return { element, replies };
}

async function sendMessage({ compare }) {
  // With nothing typed, Compare repeats the last turn and replaces it.
  const repeatedTurn = compare && !messageInput.value.trim() ? turns.at(-1) : undefined;
  const userText = repeatedTurn ? repeatedTurn.userText : messageInput.value;
  if (abortController || !userText.trim()) {
    messageInput.focus();
    return;
  }
  if (!settingsForm.checkValidity()) {
    $("#panel").open = true;
    settingsForm.reportValidity();
    return;
  }

  const history = turns.filter((turn) => turn !== repeatedTurn);
  const fields = buildRequest(history, userText);
  const titles = compare ? [`Speculation off · seed ${fields.seed}`, `Speculation on · seed ${fields.seed}`] : [""];
  const { element, replies } = appendTurn(userText, titles);
  messageInput.value = "";
  if (matchMedia("(pointer: fine)").matches) messageInput.focus(); // on a phone, the keyboard would hide the reply
  setRunning(true);
  element.scrollIntoView({ block: "end" });

  let keepTurn = true;
  try {
    if (compare) {
      await runComparison(replies, fields, element);
    } else {
      await streamReply(replies[0], fields);
    }
  } catch (error) {
    if (error.name !== "AbortError") showError(error);
    for (const reply of replies) reply.markInterrupted();
    // A partial reply is kept, unless it would replace a complete one.
    keepTurn = !repeatedTurn && replies[0].tokens.length > 0;
  }

  // The element is no longer in the page if the user pressed "New chat" meanwhile.
  if (element.isConnected) {
    if (keepTurn) {
      repeatedTurn?.element.remove();
      turns = [...history, { userText, assistantText: replies[0].content, element }];
    } else {
      element.remove();
      if (!repeatedTurn) restoreInput(userText);
    }
  }
  setRunning(false);
  if (!$("#model").textContent && errorBanner.hidden) showModelName();
}

/** Puts a message that got no reply back in the input, ahead of anything typed since. */
function restoreInput(userText) {
  messageInput.value = messageInput.value ? `${userText}\n${messageInput.value}` : userText;
}

function setRunning(running) {
  abortController = running ? new AbortController() : null;
  $("#send").disabled = running;
  $("#compare").disabled = running;
  $("#stop").disabled = !running;
  $("#turns").ariaBusy = running;
  if (running) errorBanner.hidden = true;
}

function showError(error) {
  if (error.status === 401 && !apiKey()) {
    errorBanner.textContent = "This server needs its API key.";
  } else if (error instanceof ApiError) {
    errorBanner.textContent = `Error: ${error.message}`;
  } else {
    errorBanner.textContent = "Error: the server cannot be reached";
  }
  errorBanner.hidden = false;
  if (error.status === 401) {
    $("#panel").open = true;
    settingsForm.elements.key.focus();
  }
}

async function showModelName() {
  try {
    const name = await fetchModelName(apiKey());
    const pathComponents = name.split("/").filter(Boolean);
    $("#model").title = name;
    $("#model").textContent = pathComponents.at(-1);
    errorBanner.hidden = true;
  } catch (error) {
    showError(error);
  }
}

$("#composer").onsubmit = (event) => {
  event.preventDefault();
  sendMessage({ compare: event.submitter === $("#compare") });
};
messageInput.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  sendMessage({ compare: false });
};
$("#stop").onclick = () => abortController?.abort();
$("#clear").onclick = () => {
  abortController?.abort();
  turns = [];
  $("#turns").replaceChildren();
  errorBanner.hidden = true;
};
for (const example of document.querySelectorAll("[data-prompt]")) {
  example.onclick = () => {
    messageInput.value = example.dataset.prompt;
    messageInput.focus();
  };
}
settingsForm.onsubmit = (event) => event.preventDefault();
settingsForm.elements.key.onchange = showModelName;

$("#panel").open = matchMedia("(width >= 56rem)").matches;
showModelName();
