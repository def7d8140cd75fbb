// Calls to the gateway. Addresses are relative, so the page also works under a proxy's prefix.

const KEY = "stagemesh-key";

export const setKey = (key) => sessionStorage.setItem(KEY, key.trim().replace(/^Bearer\s+/i, ""));
export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

export async function call(route, body, signal, method = body ? "POST" : "GET") {
  const key = String.fromCharCode(...new TextEncoder().encode(sessionStorage.getItem(KEY) ?? ""));
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const content = !body || body instanceof FormData ? body : JSON.stringify(body);
  const reply = await fetch(`v1/${route}`, { method, headers, body: content, signal }).catch((problem) => {
    throw signal?.aborted ? problem : new Error("The gateway does not answer.");
  });
  if (reply.ok) return reply;
  const { error } = await reply.json().catch(() => ({}));
  throw Object.assign(new Error(error?.message ?? `The server answered ${reply.status}.`), { status: reply.status });
}

export const ask = async (...request) => (await call(...request)).json();

export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.filter((one) => one.startsWith("data: {"))) {
      const event = JSON.parse(line.slice(6));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

export const dataUrl = (blob) =>
  new Promise((resolve, reject) => {
    const reader = Object.assign(new FileReader(), { onload: () => resolve(reader.result), onerror: reject });
    reader.readAsDataURL(blob.slice()); // with no type: a recorder's can hold a comma, which would end the header
  });

export const fromBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
export const voicesOf = async (model) => (await ask(`audio/voices?model=${encodeURIComponent(model.id)}`)).voices;
