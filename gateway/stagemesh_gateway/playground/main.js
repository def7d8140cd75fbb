// Finds out what is served, offers only that, and keeps the picture of the mesh up to date.

import { ask, hasKey, pause, setKey } from "./api.js";
import * as chat from "./chat.js";
import { $, element, setOptions } from "./dom.js";
import { drawGraph, drawTimeline } from "./mesh.js";
import * as studio from "./studio.js";

const TASKS = {
  chat: "Chat",
  speech: "Speech",
  image: "Images",
  video: "Video",
  sound: "Sound",
  transcription: "Transcribe",
  completion: "Complete",
};
const [picker, unlock] = [$("#model"), $("#unlock")];
let [cards, task, mesh] = [[], location.hash.slice(1), null];

// An image model answers a chat too, and a chat model completes, but each has a better tab.
function does(card, name) {
  if (name === "chat" && !card.output_modalities.includes("text")) return false;
  return card.tasks.includes(name) && !(name === "completion" && card.tasks.includes("chat"));
}

function notify(text) {
  Object.assign($("#notice"), { textContent: text, hidden: !text });
}

function render() {
  const tasks = Object.keys(TASKS).filter((name) => cards.some((card) => does(card, name)));
  const shown = tasks.includes(task) ? task : tasks[0];
  const tab = (name) => {
    const onclick = () => {
      history.replaceState(null, "", `#${(task = name)}`);
      render();
      $("nav [aria-selected=true]").focus();
    };
    return element("button", { role: "tab", ariaSelected: String(name === shown), onclick }, TASKS[name]);
  };
  $("nav").replaceChildren(...tasks.map(tab));
  setOptions(picker, cards.filter((card) => does(card, shown)).map((card) => card.id));
  const card = cards.find((one) => one.id === picker.value);
  picker.hidden = $("aside").hidden = !card;
  $("#chat").hidden = shown !== "chat";
  $("#studio").hidden = !card || shown === "chat";
  if (card && mesh) drawGraph(card, mesh);
  if (card) (shown === "chat" ? chat : studio).show(card, shown).catch((problem) => notify(problem.message));
}

async function refresh() {
  mesh = await ask("mesh");
  // The list changes only with the stages, so it is not asked for each time.
  const stages = [...new Set([...Object.keys(mesh.queues), ...mesh.workers.map((one) => one.fingerprint)])].sort().join();
  if (stages !== refresh.stages) {
    [cards, refresh.stages] = [(await ask("models")).data, stages];
    render();
  }
  notify(cards.length ? "" : "No model is ready yet. This page will notice when one is.");
  const card = cards.find((one) => one.id === picker.value);
  if (card) drawGraph(card, mesh);
  drawTimeline(await ask("mesh/timeline"));
}

async function askForKey() {
  notify("");
  [cards, refresh.stages] = [[], null];
  render();
  $(".error", unlock).textContent = hasKey() ? "That key is not the server's." : "";
  unlock.hidden = false;
  unlock.elements.key.focus();
  await new Promise((resolve) => (unlock.onsubmit = (event) => resolve(event.preventDefault())));
  setKey(unlock.elements.key.value);
  unlock.reset();
  unlock.hidden = true;
}

picker.onchange = render;
for (;;) {
  try {
    if (!document.hidden) await refresh();
    await pause($("[name=stop]:not([hidden])") || mesh?.workers.some((one) => one.active) ? 300 : 1000);
  } catch (problem) {
    if (problem.status !== 401) notify(problem.message);
    await (problem.status === 401 ? askForKey() : pause(1000));
  }
}
