// OpenAI's Node SDK, configured by OPENAI_BASE_URL and OPENAI_API_KEY. Prints what it got.
const { OpenAI, toFile } = require("openai");
const { OpenAIRealtimeWS } = require("openai/realtime/ws");

async function main() {
  const [client, got] = [new OpenAI(), {}];
  const spoken = await client.audio.speech.create({ model: "demo", voice: "alloy", input: "Good morning to you.", seed: 1 });
  const file = await toFile(Buffer.from(await spoken.arrayBuffer()), "a.mp3");
  got.heard = (await client.audio.transcriptions.create({ model: "demo", file })).text;

  const request = { model: "talking", seed: 3, messages: [{ role: "user", content: "hi" }] };
  const stream = client.chat.completions.stream({ ...request, modalities: ["text", "audio"], audio: { voice: "alloy", format: "pcm16" } });
  const { audio } = (await stream.finalChatCompletion()).choices[0].message;
  [got.text, got.bytes] = [audio.transcript, Buffer.from(audio.data, "base64").length];

  const drawn = await client.images.generate({ model: "z-image", prompt: "a cup", seed: 1 });
  const image = await toFile(Buffer.from((got.image = drawn.data[0].b64_json), "base64"), "a.png");
  got.edited = (await client.images.edit({ model: "z-image", prompt: "tea", image })).size;

  let job = await client.videos.create({ model: "wan2.2", prompt: "waves", num_inference_steps: 1 });
  while (job.status === "queued" || job.status === "in_progress") job = await client.videos.retrieve(job.id);
  got.video = Buffer.from(await (await client.videos.downloadContent(job.id)).arrayBuffer()).toString("latin1", 4, 8);

  // From an http: address this SDK would make a wss: one.
  const line = new OpenAIRealtimeWS({ model: "mirror" }, new OpenAI({ baseURL: client.baseURL.replace("http", "ws") }));
  line.on("session.created", () => line.send({ type: "response.create", response: { instructions: "hello" } }));
  got.realtime = (await line.emitted("response.output_text.done")).text;
  line.close();
  console.log(JSON.stringify(got));
}

main();
