// The conversation: text, files and the microphone in; text, speech and images out.

import { call, dataUrl, events, fromBase64, voicesOf } from "./api.js";
import { $, element, onSubmit, preview, seconds, setOptions } from "./dom.js";
import { Player, record, silence } from "./sound.js";

const log = $("#chat .log");
const form = $("#chat form");
const fields = form.elements;
let model, finishRecording;
let [history, attached] = [[], []];

export async function show(card) {
  if (model && model.id !== card.id) forget();
  model = card;
  const media = card.input_modalities.filter((kind) => kind !== "text");
  const speaks = card.output_modalities.includes("audio");
  fields.record.hidden = !media.includes("audio");
  fields.files.accept = media.map((kind) => `${kind}/*`).join(",");
  $("[data-field=files]").hidden = !media.length;
  $("[data-field=speak]").hidden = fields.voice.hidden = !speaks;
  log.dataset.hint = `Ask ${card.id} something${fields.record.hidden ? "" : ", in writing or aloud"}.`;
  setOptions(fields.voice, speaks ? await voicesOf(card) : []);
}

function forget() {
  fields.stop.click();
  silence();
  history = [];
  attach([]);
  log.replaceChildren();
}

function attach(files) {
  attached = files;
  const chip = (file) => {
    const onclick = () => attach(attached.filter((other) => other !== file));
    return element("button", { type: "button", title: "Remove", onclick }, `${file.name} ×`);
  };
  $("#chat .attached").replaceChildren(...files.map(chip));
}

// A browser calls any WebM file a video, even one that holds only sound.
function kindOf(file) {
  const kind = file.type.split("/")[0];
  const usable = model.input_modalities.includes(kind) && kind !== "text";
  return usable ? kind : ["audio", "image"].find((other) => model.input_modalities.includes(other));
}

function addTurn(role, ...children) {
  const turn = log.appendChild(element("div", { className: `turn ${role}` }, ...children));
  turn.scrollIntoView({ block: "nearest" });
  return turn;
}

async function readAnswer(reply, turn, player, began) {
  const words = $(".words", turn);
  let [first, tokens] = [0, 0];
  for await (const event of events(reply)) {
    const { content, audio } = event.choices[0]?.delta ?? {};
    const sound = event.modality === "audio" ? content : audio?.data; // the first is vLLM-Omni's form
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
    tokens = event.usage?.completion_tokens ?? tokens;
    if (sound) player.add(fromBase64(sound));
    if (Array.isArray(content)) turn.append(element("img", { src: content[0].image_url.url, alt: "The model's image" }));
    else if (event.modality !== "audio") words.append(audio?.transcript ?? content ?? "");
    if (player ? sound : content) first ||= performance.now() - began;
    if (following) log.scrollTop = log.scrollHeight;
  }
  return `first ${player ? "sound" : "word"} after ${seconds(first / 1000)} · ${tokens} tokens`;
}

onSubmit(form, async (signal) => {
  if (finishRecording) await toggleRecording();
  const [text, files, turns] = [fields.text.value.trim(), attached, history];
  if (!text && !files.length) return;
  const player = !fields.voice.hidden && fields.speak.checked ? new Player() : silence();
  const part = async (file) => ({ type: `${kindOf(file)}_url`, [`${kindOf(file)}_url`]: { url: await dataUrl(file) } });
  const question = { role: "user", content: [...(await Promise.all(files.map(part))), ...(text ? [{ type: "text", text }] : [])] };
  const asked = addTurn("user", ...files.map((file) => preview(file, kindOf(file))), element("p", { className: "words" }, text));
  const turn = addTurn("assistant pending", element("p", { className: "words" }));
  const request = {
    model: model.id,
    messages: [...turns, question],
    modalities: ["text", player && "audio", "image"].filter((kind) => model.output_modalities.includes(kind)),
    audio: player && { voice: fields.voice.value || undefined, format: "pcm16" },
    stream: true,
    stream_options: { include_usage: true },
  };
  fields.text.value = "";
  attach([]);
  signal.onabort = silence;
  const [began, note] = [performance.now(), element("small", {}, "stopped")];
  try {
    note.textContent = await readAnswer(await call("chat/completions", request, signal), turn, player, began);
  } catch (problem) {
    if (turn.textContent || turns !== history) throw problem;
    asked.remove(); // nothing came of it, so the question goes back to be changed
    turn.remove();
    fields.text.value ||= text;
    attach([...files, ...attached]);
    throw problem;
  } finally {
    if (turn.isConnected) turns.push(question, { role: "assistant", content: turn.textContent });
    turn.classList.remove("pending");
    turn.append(...(player?.heard ? [preview(player.file())] : []), note);
    turn.scrollIntoView({ block: "nearest" });
  }
});

async function toggleRecording() {
  const finish = finishRecording;
  finishRecording = finish ? null : await record();
  fields.record.textContent = finish ? "Record" : "Send recording";
  fields.record.classList.toggle("recording", !finish);
  if (finish) attach([...attached, new File([await finish()], "recording", { type: "audio/webm" })]);
}

fields.record.onclick = () => {
  if (finishRecording) return form.requestSubmit();
  fields.stop.click();
  toggleRecording().catch((problem) => ($(".error", form).textContent = `No microphone: ${problem.message}`));
};
fields.files.onchange = () => {
  attach([...attached, ...fields.files.files]);
  fields.files.value = "";
};
fields.forget.onclick = forget;
