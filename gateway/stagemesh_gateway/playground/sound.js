// Speech that plays as it streams, and the microphone.

const RATE = 24000;
const CUSHION = 0.08; // seconds to wait after running dry, so that the next piece is likely to be there
let context, playing;

export const silence = () => playing?.stop();

export class Player {
  #pieces = [];
  #until = 0;

  // Make it during a click or a key press: only then does a browser allow sound.
  constructor() {
    silence();
    context ??= new AudioContext({ sampleRate: RATE });
    context.resume();
    this.outlet = context.createGain();
    this.outlet.connect(context.destination);
    playing = this;
  }

  get heard() {
    return this.#pieces.length > 0;
  }

  add(bytes) {
    if (!bytes.length) return;
    this.#pieces.push(bytes);
    const samples = Float32Array.from(new Int16Array(bytes.buffer), (sample) => sample / 32768);
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(samples, 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.connect(this.outlet);
    if (this.#until < context.currentTime) this.#until = Math.ceil((context.currentTime + CUSHION) * RATE) / RATE;
    source.start(this.#until);
    this.#until += buffer.duration;
  }

  stop() {
    this.outlet.disconnect();
  }

  // All that it was given, as a WAV file.
  file() {
    const size = this.#pieces.reduce((sum, piece) => sum + piece.length, 0);
    const format = [Uint32Array.of(16), Uint16Array.of(1, 1), Uint32Array.of(RATE, 2 * RATE), Uint16Array.of(2, 16)];
    const header = ["RIFF", Uint32Array.of(36 + size), "WAVEfmt ", ...format, "data", Uint32Array.of(size)];
    return new Blob([...header, ...this.#pieces], { type: "audio/wav" });
  }
}

// Starts to record. Returns a function that stops, and gives the recording.
export async function record() {
  if (!navigator.mediaDevices) throw new Error("A browser allows the microphone only on localhost or over HTTPS.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true });
  const recorder = new MediaRecorder(stream);
  const recorded = new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
  silence();
  recorder.start();
  return () => {
    recorder.stop();
    stream.getTracks().forEach((track) => track.stop());
    return recorded;
  };
}

document.addEventListener("play", silence, true);
