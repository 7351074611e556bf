import { element, svg } from "./dom.js";
import { kindName, size } from "./format.js";

const MODEL_COLOURS = 6;
const PLACES = { vram: "VRAM", ram: "RAM", cached: "File cache", disk: "Disk" };

export function modelColour(id) {
  return `spillway-model-${id % MODEL_COLOURS}`;
}

export function swatch(colour) {
  return element("span", { class: `spillway-swatch ${colour}` });
}

function legend(className, shares) {
  const item = ({ colour, label, bytes }) =>
    element("li", {}, swatch(colour), element("span", { title: label }, label), element("b", {}, size(bytes)));
  return element("ul", { class: className }, ...shares.map(item));
}

/** One device's memory, or the RAM. */
export function poolBar({ pool, models }) {
  const isAmbiguous = (model) => models.some((other) => other !== model && other.name === model.name);
  const label = (model) => (isAmbiguous(model) ? `${kindName(model.kind)}: ${model.name}` : model.name);
  const shares = [
    ...models
      .map((model) => ({ colour: modelColour(model.id), label: label(model), bytes: pool.model_bytes[model.id] }))
      .filter((share) => share.bytes),
    { colour: "spillway-comfyui", label: "ComfyUI's other use", bytes: pool.comfyui_bytes },
    // A card's driver does not say whose its own overhead is, so ComfyUI's CUDA context is among these.
    { colour: "spillway-others", label: "Other programs", bytes: pool.others_bytes },
    { colour: "spillway-free", label: "Free", bytes: pool.free_bytes },
  ];
  const segment = ({ colour, label, bytes }) =>
    element("span", { class: colour, style: `flex-grow: ${bytes}`, title: `${label}: ${size(bytes)}` });
  return [
    element("h3", {}, element("span", {}, pool.name), element("span", {}, size(pool.total_bytes))),
    element("div", { class: "spillway-bar" }, ...shares.filter((share) => share.bytes).map(segment)),
    legend("spillway-legend", shares),
  ];
}

/** A model's layers in running order, each as wide as its weight is large. */
export function layerStrip(layers) {
  const total = layers.reduce((sum, [, bytes]) => sum + bytes, 0);
  const byPlace = { vram: 0, ram: 0, cached: 0, disk: 0 };
  let before = 0;
  const stripes = layers.map(([name, bytes, place]) => {
    const box = { x: `${(100 * before) / total}%`, width: `${(100 * bytes) / total}%`, height: "100%" };
    before += bytes;
    byPlace[place] += bytes;
    const tooltip = svg("title", {}, `${name}: ${size(bytes)}, ${PLACES[place]}`);
    return svg("rect", { ...box, class: `spillway-${place}` }, tooltip);
  });
  const shares = Object.entries(PLACES).map(([place, label]) => ({
    colour: `spillway-${place}`,
    label,
    bytes: byPlace[place],
  }));
  return [
    element("h4", {}, "Layers, in running order"),
    svg("svg", { class: "spillway-strip", role: "img", "aria-label": "Where each layer lives" }, ...stripes),
    legend("spillway-legend spillway-inline", shares),
  ];
}
