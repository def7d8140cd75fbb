// The picture of a model's stages, and the timeline of the last request.

import { $, element, seconds } from "./dom.js";

const [WIDTH, NODE, ROW, GAP] = [320, 50, 74, 10];
const MOST_DOTS = 6;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Each stage is one row below the lowest that it reads.
function layOut(stages) {
  const [rows, boxes] = [[], new Map()];
  for (const [name, inputs] of Object.entries(stages)) {
    const depth = 1 + rows.findLastIndex((row) => row.some((other) => inputs.includes(other)));
    (rows[depth] ??= []).push(name);
  }
  rows.forEach((row, depth) => {
    const width = Math.min(240, (WIDTH - 2 - GAP * (row.length - 1)) / row.length);
    const left = (WIDTH - row.length * (width + GAP) + GAP) / 2;
    row.forEach((name, i) => boxes.set(name, { x: left + i * (width + GAP), y: 1 + depth * ROW, width }));
  });
  return [boxes, rows.length * ROW - ROW + NODE + 2];
}

export function drawGraph(model, { workers, queues }) {
  const [boxes, height] = layOut(model.stages);
  const [edges, nodes] = [[], []];
  for (const [name, { x, y, width }] of boxes) {
    const replicas = workers.filter((one) => one.pipeline === model.id && one.stages.includes(name));
    const load = (one) => one.slots[name] - one.free_slots[name];
    const active = replicas.reduce((sum, one) => sum + load(one), 0);
    const waiting = queues[`${model.id}/${name}`]?.waiting ?? 0;
    const dots = replicas.slice(0, MOST_DOTS).map((one, i) => {
      const title = shape("title", {}, `${one.host}:${one.pid}, ${one.states[name]}`);
      return shape("circle", { cx: x + width - 16 - 12 * i, cy: y + 17, r: 4, class: load(one) ? "busy" : one.states[name] }, title);
    });
    const count = width > 200 ? `${replicas.length} replica${replicas.length === 1 ? "" : "s"} · ` : "";
    const state = [active && "busy", waiting && "queue", !replicas.length && "absent"].filter(Boolean).join(" ");
    nodes.push(
      shape(
        "g",
        { class: state, "data-stage": name },
        shape("rect", { x, y, width, height: NODE, rx: 10 }),
        shape("text", { x: x + 12, y: y + 21 }, name),
        shape("text", { x: x + 12, y: y + 39, class: "detail" }, `${count}${active} running · ${waiting} queued`),
        ...dots,
      ),
    );
    for (const from of model.stages[name].map((source) => boxes.get(source)).filter(Boolean)) {
      const [x0, y0, x1] = [from.x + from.width / 2, from.y + NODE, x + width / 2];
      edges.push(shape("path", { d: `M${x0} ${y0}C${x0} ${y0 + 16} ${x1} ${y - 16} ${x1} ${y}`, class: active ? "busy" : "" }));
    }
  }
  $("#graph").setAttribute("viewBox", `0 0 ${WIDTH} ${height}`);
  $("#graph").replaceChildren(...edges, ...nodes);
}

export function drawTimeline({ stays, now }) {
  const start = Math.min(...stays.map((stay) => stay.queued));
  const span = Math.max(...stays.map((stay) => stay.ended ?? now)) - start;
  const bar = (className, from, to) => {
    const node = element("i", { className, title: `${className} for ${seconds(to - from)}` });
    Object.assign(node.style, { left: `${(100 * (from - start)) / span}%`, width: `${(100 * (to - from)) / span}%` });
    return node;
  };
  const row = ({ stage, queued, began, first_output, ended, outcome }) => {
    const end = ended ?? Math.max(now, began);
    const bars = [bar("queued", queued, began), bar("working", began, first_output ?? end)];
    if (first_output) bars.push(bar("streaming", first_output, end));
    const label = element("small", {}, outcome && outcome !== "done" ? outcome : seconds(end - began));
    return [element("span", {}, stage), element("div", { className: "track" }, ...bars), label];
  };
  $("#took").textContent = stays.length ? `${stays[0].model} · ${seconds(span)}` : "";
  $("#timeline").replaceChildren(...stays.flatMap(row));
}
