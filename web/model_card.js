import { layerStrip, modelColour, swatch } from "./bars.js";
import { budgetChart } from "./chart.js";
import { button, element, Part } from "./dom.js";
import { kindName, rate, size, time } from "./format.js";

const UNKNOWN = "–";
const NO_VERDICT = "No verdict yet. It needs a second step of the same size, with this tab open.";
const MEMORIES = { vram: "VRAM", ram: "RAM" };

function facts(pairs) {
  const fact = ([label, value]) => element("div", {}, element("dt", {}, label), element("dd", {}, value));
  return element("dl", {}, ...pairs.map(fact));
}

function settingsOf(model) {
  const budget = model.budget_bytes >= model.weight_bytes ? "all fits" : size(model.budget_bytes);
  return [
    ["vram", model.budget_is_auto ? `auto${model.budget_bytes ? `: ${budget}` : ""}` : size(model.budget_bytes)],
    ["keep_free", model.keep_free],
    ["ram", model.ram],
    ["Priority", model.priority],
    ["Weights", model.encoding],
    ["Size", size(model.weight_bytes)],
    ["VRAM held", size(model.held_bytes)],
    ["RAM held", size(model.locked_ram_bytes + model.private_ram_bytes)],
  ];
}

function runOf(model) {
  const isTimed = model.step_seconds !== null;
  return [
    ["Step", isTimed ? time(model.step_seconds) : UNKNOWN],
    ["Waiting a step", model.steps ? time(model.waiting_seconds_per_step) : UNKNOWN],
    ["Streamed a step", model.steps ? size(model.streamed_bytes_per_step) : UNKNOWN],
    ["Link", model.link_bytes_per_second ? rate(model.link_bytes_per_second) : UNKNOWN],
  ];
}

export class ModelCard {
  #state = element("span", { class: "spillway-muted" });
  #settings = new Part("spillway-settings", (pairs) => [facts(pairs)]);
  #layers = new Part("spillway-layers", layerStrip);
  #run = new Part("spillway-run", ({ title, pairs }) => [element("h4", {}, title), facts(pairs)]);
  #verdict = new Part("spillway-verdict", (text) => [text]);
  #chart = new Part("spillway-forecast", (outlook) => (outlook ? budgetChart(outlook) : []));
  #pending = new Part("spillway-muted", (text) => [text]);

  constructor(model, free) {
    const buttons = Object.entries(MEMORIES).map(([memory, name]) =>
      button(`Free ${name}`, `Give back this model's ${name}. It loads again when it next runs.`, () => free(memory)),
    );
    this.#pending.root.setAttribute("role", "status");
    this.root = element(
      "section",
      { class: "spillway-card" },
      element("h3", {}, swatch(modelColour(model.id)), element("span", { class: "spillway-name" }, model.name)),
      this.#state,
      ...[this.#settings, this.#layers, this.#run, this.#verdict, this.#chart].map((part) => part.root),
      element("div", { class: "spillway-buttons" }, ...buttons),
      this.#pending.root,
    );
  }

  show(model) {
    const freeing = model.freeing.map((memory) => MEMORIES[memory]).join(" and ");
    this.#state.textContent = `${kindName(model.kind)} on ${model.device}${model.running ? ", running" : ""}`;
    this.#settings.show(settingsOf(model));
    this.#layers.show(model.layers);
    this.#run.show({ title: model.running ? "This run" : "Last run", pairs: runOf(model) });
    this.#verdict.show(model.outlook ? `Its step is bound by ${model.outlook.limit}.` : NO_VERDICT);
    this.#chart.show(model.outlook);
    this.#pending.show(freeing && `Frees its ${freeing} when this ${model.running ? "run" : "step"} ends.`);
  }
}
