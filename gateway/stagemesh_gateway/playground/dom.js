// Elements are built from nodes and never from markup, so whatever a model or a server says stays text.

export const $ = (selector, within = document) => within.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function setOptions(select, values) {
  if ([...select.options].map((option) => option.value).join("\n") === values.join("\n")) return;
  const chosen = select.value;
  select.replaceChildren(...values.map((value) => new Option(value || "none", value, false, value === chosen)));
}

export function preview(blob, kind = blob.type.split("/")[0]) {
  const src = URL.createObjectURL(blob);
  return kind === "image" ? element("img", { src, alt: "" }) : element(kind, { src, controls: true });
}

export const seconds = (value) => (value < 1 ? `${Math.round(value * 1000)} ms` : `${value.toFixed(1)} s`);

// Runs one job at a time from a form, with its Stop button and its line for errors. Enter submits it.
export function onSubmit(form, job) {
  const { go, stop } = form.elements;
  const error = $(".error", form);
  $("textarea", form).onkeydown = (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (go.hidden) return;
    const control = new AbortController();
    stop.onclick = () => control.abort();
    [go.hidden, stop.hidden, error.textContent] = [true, false, ""];
    try {
      await job(control.signal);
    } catch (problem) {
      if (!control.signal.aborted) error.textContent = problem.message;
    } finally {
      [go.hidden, stop.hidden] = [false, true];
    }
  };
}
