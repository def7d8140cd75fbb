// One form for every task that has a single result: speech, images, video, sound and transcripts.

import { ask, call, dataUrl, events, fromBase64, pause, voicesOf } from "./api.js";
import { $, element, onSubmit, preview, seconds, setOptions } from "./dom.js";
import { Player, silence } from "./sound.js";

const form = $("#studio form");
const controls = [...form.querySelectorAll("label > [name]")];
const PROMPTS = {
  speech: "What should be said?",
  image: "Describe an image",
  video: "Describe a video",
  sound: "Describe a sound or some music",
  completion: "Write a beginning",
};
let model, task;

function offered() {
  const { canvas, parameters, loras } = model;
  if (task === "transcription") return ["file"];
  if (task === "completion") return ["seed"];
  const honoured = (...names) => names.filter((name) => parameters.includes(name));
  if (task === "speech") return ["seed", ...honoured("voice", "instructions", "ref_audio", "ref_text")];
  const shape = { image: ["width", "height"], video: ["width", "height", "num_frames"], sound: ["audio_length"] }[task];
  const guided = canvas.guided === false ? [] : ["guidance_scale"];
  const more = [canvas.images?.[1] && "image", loras.length && "lora"];
  return ["seed", ...honoured(...shape, ...guided, "num_inference_steps", "negative_prompt"), ...more];
}

export async function show(card, chosen) {
  if (model?.id !== card.id || task !== chosen) {
    form.reset();
    $(".error", form).textContent = "";
  }
  [model, task] = [card, chosen];
  const [names, { prompt, voice, lora, go }] = [offered(), form.elements];
  for (const control of controls) {
    control.parentElement.hidden = !names.includes(control.name);
    if (control.name !== "seed") control.placeholder = (task !== "speech" && card.canvas?.defaults[control.name]) || "";
  }
  Object.assign(prompt, { hidden: !PROMPTS[task], placeholder: PROMPTS[task] });
  go.textContent = task === "transcription" ? "Transcribe" : "Generate";
  setOptions(lora, ["", ...(card.loras ?? [])]);
  setOptions(voice, names.includes("voice") ? await voicesOf(card) : []);
  voice.parentElement.hidden = !voice.length;
}

async function filledIn() {
  const body = { model: model.id };
  for (const { name, type, value, files, parentElement } of controls) {
    if (parentElement.hidden || value === "") continue;
    if (name === "file") body.file = files[0];
    else if (files) body[name] = await Promise.all([...files].map(dataUrl));
    else body[name] = type === "number" ? Number(value) : value;
  }
  if (body.ref_audio) delete body.voice;
  return task === "transcription" ? body : { seed: Math.floor(Math.random() * 2 ** 31), ...body };
}

// Each returns a file or a text. On the way it may move `bar`, and `draft` an element.
const MAKERS = {
  async speech({ body, prompt, signal, player }) {
    signal.onabort = silence;
    const request = { ...body, input: prompt, response_format: "pcm", stream_format: "sse" };
    for await (const event of events(await call("audio/speech", request, signal))) player.add(fromBase64(event.audio ?? ""));
    return player.file();
  },
  async image({ body, prompt, signal, bar, draft, card }) {
    const partial_images = card.parameters.includes("partial_images") ? 2 : 0;
    const reply = await call(body.image ? "images/edits" : "images/generations", { ...body, prompt, stream: true, partial_images }, signal);
    for await (const event of events(reply)) {
      const file = new Blob([fromBase64(event.b64_json)], { type: "image/png" });
      if (event.type.endsWith("completed")) return file;
      bar.value = (event.partial_image_index + 1) / (partial_images + 1);
      draft(preview(file));
    }
  },
  async video({ body: { image, ...body }, prompt, signal, bar }) {
    let job = await ask("videos", { ...body, prompt, input_reference: image });
    try {
      while (job.status === "queued" || job.status === "in_progress") {
        await pause(250);
        job = await ask(`videos/${job.id}`, null, signal);
        if (job.status !== "queued") bar.value = job.progress / 100;
      }
      return await (await call(`videos/${job.id}/content`, null, signal)).blob();
    } finally {
      if (signal.aborted) await call(`videos/${job.id}`, null, undefined, "DELETE");
    }
  },
  sound: async ({ body, prompt, signal }) => (await call("audio/generate", { ...body, input: prompt }, signal)).blob(),
  async completion({ body, prompt, signal }) {
    return (await ask("completions", { ...body, prompt, max_tokens: 128 }, signal)).choices[0].text;
  },
  async transcription({ body, signal }) {
    const data = new FormData();
    for (const [name, value] of Object.entries(body)) data.append(name, value);
    return (await ask("audio/transcriptions", data, signal)).text || "(silence)";
  },
};

onSubmit(form, async (signal) => {
  const [card, chosen, player] = [model, task, task === "speech" ? new Player() : null];
  const [prompt, body, began] = [form.elements.prompt.value, await filledIn(), performance.now()];
  const [stage, bar, note] = [element("div"), element("progress"), element("small")];
  const figure = element("figure", { className: "card" }, stage, bar, element("figcaption", {}, body.file?.name ?? prompt, note));
  const draft = (node) => stage.replaceChildren(node);
  $("#studio .results").prepend(figure);
  try {
    const result = await MAKERS[chosen]({ body, prompt, signal, bar, draft, player, card });
    note.append(seconds((performance.now() - began) / 1000), "seed" in body ? ` · seed ${body.seed}` : "");
    if (typeof result === "string") return draft(element("p", { className: "words" }, result));
    draft(preview(result));
    const download = `${chosen}-${body.seed}.${result.type.split("/")[1]}`;
    note.append(" · ", element("a", { href: stage.firstChild.src, download }, "save"));
  } catch (problem) {
    figure.remove();
    throw problem;
  } finally {
    bar.remove();
  }
});
